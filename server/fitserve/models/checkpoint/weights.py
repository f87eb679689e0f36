"""The precisions at which a checkpoint can be served. Its summary is cached, so that a restart is quick."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fitserve.core.errors import ModelError
from fitserve.models.cache import Entry, read_record, write_record
from fitserve.models.checkpoint.location import Checkpoint
from fitserve.models.conversion import Conversion, scratch_folder
from fitserve.models.disk import replacing, require_space, write_hollow
from fitserve.models.files import Files
from fitserve.models.offers import Offer
from fitserve.models.precision import PRECISIONS, STEPS_DOWN, step_down_reason, unquantized_choices
from fitserve.models.source import Target

if TYPE_CHECKING:
    from fitserve.models.retyping import TensorSource


@dataclass(frozen=True)
class _Summary:
    architecture: str
    # f32, f16 or bf16.
    stored: str
    weight_files: list[str]
    # Of the whole GGUF in f32, whose header lies beside this record.
    size: int


@dataclass(frozen=True)
class CheckpointWeights:
    checkpoint: Checkpoint
    entry: Entry
    _conversions: dict[str, Conversion] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "CheckpointWeights":
        """An earlier release's import is served for as long as it cannot be made again."""
        current, earlier = cls(checkpoint, checkpoint.entry), cls(checkpoint, checkpoint.first_entry)
        if current.entry.has_imports() or not earlier.entry.has_imports():
            return current
        with suppress(ModelError):
            size = max(path.stat().st_size for path in earlier.entry.folder.glob("*.gguf"))
            require_space({current.entry.folder: size}, "Importing it again")
            if checkpoint.files.reachable() and current.weight_files:
                return current
        return earlier

    def automatic(self, target: Target) -> list[tuple[Offer, str]]:
        architecture = self._summary.architecture
        reasons = unquantized_choices(self._summary.stored, architecture, target)
        start = [*reasons][-1]
        reasons |= {step: step_down_reason(step, start, architecture) for step in STEPS_DOWN}
        return [(self.offer(precision), reason) for precision, reason in reasons.items()]

    def offer(self, precision: str) -> Offer:
        return self._conversions.setdefault(precision, Conversion(self, precision))

    def offers(self) -> list[Offer]:
        return [self.offer(precision) for precision in PRECISIONS]

    @property
    def files(self) -> Files:
        return self.checkpoint.files

    @property
    def weight_files(self) -> Sequence[str]:
        return self._summary.weight_files

    def template(self, folder: Path) -> list[Path]:
        size = self._summary.size
        name = f"{Path(self.entry.model).name}.gguf"
        return [write_hollow(folder / name, self._header_path.read_bytes(), size)]

    def tensor_sources(self) -> Callable[[str], "TensorSource"]:
        from fitserve.models.checkpoint.importer import Importer

        self.files.fetch(self.weight_files)
        return Importer(self.checkpoint).tensors.__getitem__

    @property
    def _header_path(self) -> Path:
        return self.entry.folder / "f32.header"

    @cached_property
    def _summary(self) -> _Summary:
        path = self.entry.folder / "checkpoint.json"
        if (record := read_record(path)) and self._header_path.is_file():
            return _Summary(**record)
        from fitserve.models.checkpoint.importer import Importer

        with self._expecting_usual_files(), scratch_folder() as folder:
            importer = Importer(self.checkpoint)
            header, size = importer.header(folder)
        summary = _Summary(importer.architecture, importer.stored, [*self.checkpoint.weight_files], size)
        with self.entry.writing():
            with replacing(self._header_path) as file:
                file.write(header)
            write_record(path, asdict(summary))
        return summary

    @contextmanager
    def _expecting_usual_files(self) -> Iterator[None]:
        """A checkpoint is a dozen JSON files, and any value in them may be missing or of the wrong kind."""
        try:
            yield
        except KeyError as error:
            raise ModelError(f"The config or tokenizer of {self.entry.model} lacks {error}.") from error
        except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError) as error:
            raise ModelError(
                f"The config or tokenizer of {self.entry.model} is malformed: {error}."
            ) from error
