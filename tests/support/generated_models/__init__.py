"""GGUF files with seeded random weights, for tests and benchmarks that cannot download a model."""

from tests.support.generated_models.shapes import REAL, TINY, DeltaNet, Latent, Shape
from tests.support.generated_models.vocabulary import CHAT_TEMPLATE, MARKER_IDS
from tests.support.generated_models.weights import TypeMix
from tests.support.generated_models.writer import tiny_model, write_model

__all__ = [
    "CHAT_TEMPLATE",
    "MARKER_IDS",
    "REAL",
    "TINY",
    "DeltaNet",
    "Latent",
    "Shape",
    "TypeMix",
    "tiny_model",
    "write_model",
]
