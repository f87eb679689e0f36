"""What the server and the grammar helper agree on. It stands apart so that the helper imports little."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fitserve.chat.formats.reply import Reply
from fitserve.chat.formats.schemas import Schema
from fitserve.chat.schemas.places import Place
from fitserve.core.sizes import MIB

# Half of what the server's threads have, so that what passes in the helper is safe there.
STACK_BYTES = 4 * MIB
LEAST_STATES, MOST_STATES = 4_096, 250_000
ANY_ARGUMENTS: Schema = {"type": "object", "additionalProperties": True}


@dataclass(frozen=True)
class Held:
    """What the server needs of one schema, beside the grammar."""

    # The canonical schema as JSON, if a reply that breaks it is a failure.
    document: str | None = None
    # Whether the grammar alone might let such a reply through.
    is_checked: bool = False
    places: Sequence[Place] = ()
    # A tool's rewritten schema, where the parser takes types from it.
    parameters: Schema | None = None


# By the name of the tool. None is the answer.
Schemas = Mapping[str | None, Held]


@dataclass(frozen=True)
class Building:
    reply: Reply
    # The field that its output format came from.
    param: str


@dataclass(frozen=True)
class Tried:
    grammar: str
    # By how many bytes building it made the helper grow.
    growth: int
    # How many to allow; none for a lexer that cannot grow far.
    lexer_states: int
    schemas: Schemas
    schemas_bytes: int
    # The processor time that llguidance took, and will take again in the server.
    seconds: float


@dataclass(frozen=True)
class Judging:
    document: str
    text: str


@dataclass(frozen=True)
class Verdict:
    breach: str | None
    growth: int
