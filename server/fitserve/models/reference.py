"""What `--model` names."""

from fitserve.core.options import ModelOptions
from fitserve.models.source import Source


def open_source(options: ModelOptions) -> Source:
    """Find the model. No native code runs, and only a repository seen for the first time needs the network."""
    raise NotImplementedError
