"""Checks an adapter's GGUF against its base, before llama.cpp refuses it late or aborts on it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fitserve.core.adapters import Adapter
from fitserve.core.errors import ModelError
from fitserve.core.files import file_fingerprint, file_stamp
from fitserve.core.model_info import AdapterInfo
from fitserve.core.plan import Overrides
from fitserve.llama.gguf_file import StoredTensor, TensorTable, read_table
from fitserve.llama.header import layers_of, require_whole

EMBEDDINGS = "token_embd.weight"
ACTIVATED = "is an activated LoRA, which starts in the middle of a prompt. Only plain LoRA is served"


class Base(NamedTuple):
    # As the user named it.
    label: str
    table: TensorTable


def for_another_base(label: str, base: Base, cause: str) -> ModelError:
    return ModelError(f"The adapter {label} is for another base than {base.label}: {cause}.")


def check_targets(label: str, base: Base, shapes: Mapping[str, tuple[int, int]]) -> None:
    """`shapes` has the rows, and their length, of each matrix that the adapter changes."""
    own = {tensor.name: (tensor.rows, tensor.row_length) for tensor in base.table.tensors}
    for name, shape in shapes.items():
        if name in (EMBEDDINGS, "output.weight") and "output.weight" not in own:
            raise ModelError(
                f"The adapter {label} changes {name}, but llama.cpp can do that only where the output layer "
                f"is a tensor of its own, and in {base.label} it is not. Merge the adapter into the model."
            )
        if name not in own:
            raise for_another_base(label, base, f"the model has no {name}")
        if shape != own[name]:
            theirs, ours = (" x ".join(map(str, each)) for each in (shape, own[name]))
            raise for_another_base(label, base, f"its {name} is {theirs}, and the model's {ours}")


def read_adapter(reference: str, path: Path, base: Base, overrides: Overrides) -> AdapterInfo:
    """Raises `ModelError`."""
    table = read_table([path])
    if (table.metadata.get("general.type"), table.metadata.get("adapter.type")) != ("adapter", "lora"):
        raise ModelError(f"{reference} is no LoRA adapter. A whole model goes after --model.")
    if "adapter.alora.invocation_tokens" in table.metadata:
        raise ModelError(f"The adapter {reference} {ACTIVATED}.")
    if table.architecture != base.table.architecture:
        cause = f"it is for {table.architecture}, and the model is {base.table.architecture}"
        raise for_another_base(reference, base, cause)
    require_whole(table)
    pairs = _pairs(reference, table)
    shapes = {
        name: (down.rows, up.rows) if name == EMBEDDINGS else (up.rows, down.row_length)
        for name, (down, up) in pairs.items()
    }
    check_targets(reference, base, shapes)
    # Under the names of the tensors that they lie beside.
    placed = tuple(replace(half, name=name) for name, pair in pairs.items() for half in pair)
    layers = layers_of(replace(table, tensors=placed), base.table.number("block_count"), overrides)
    size = sum(tensor.size for tensor in placed)
    return AdapterInfo(
        adapter=Adapter(reference, str(path), file_stamp(path), file_fingerprint(path), size),
        layers=layers,
        lookup_size=sum(half.size for half in pairs.get(EMBEDDINGS, ())),
        widest=max((up.rows for name, (_, up) in pairs.items() if name != "output.weight"), default=0),
        changes_output="output.weight" in pairs,
        has_unused_norms=len(placed) < len(table.tensors),
    )


def _pairs(reference: str, table: TensorTable) -> dict[str, tuple[StoredTensor, StoredTensor]]:
    tensors = {tensor.name: tensor for tensor in table.tensors if not tensor.name.endswith("_norm.weight")}
    names = dict.fromkeys(name.removesuffix(".lora_a").removesuffix(".lora_b") for name in tensors)
    for name in names:
        if f"{name}.lora_a" not in tensors or f"{name}.lora_b" not in tensors:
            raise ModelError(f"The adapter {reference} is damaged: {name} is not a pair of LoRA matrices.")
    if not names:
        raise ModelError(f"The adapter {reference} holds no weights.")
    return {name: (tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"]) for name in names}
