"""What the server and the grammar helper agree on. It stands apart so that the helper imports little."""

from dataclasses import dataclass

from fitserve.core.sizes import MIB

# Half of what the server's threads have, so that what passes in the helper is safe there.
STACK_BYTES = 4 * MIB


@dataclass(frozen=True)
class Tried:
    grammar: str
    # By how many bytes building it made the helper grow.
    growth: int
