"""The safetensors file that StateCache saves: plain states, and which model they belong to."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from deltafold._weights import GdnWeights

FORMAT_VERSION = "1"


def _fingerprint(weights: Sequence[GdnWeights]) -> str:
    """Tells models of one shape apart. Rounding makes a model's f32 and bf16 forms agree."""
    digest = hashlib.sha256()
    for layer in weights:
        rounded = {name: t.to("cpu", torch.bfloat16) for name, t in layer.tensors().items()}
        digest.update(save({name: tensor.flatten().clone() for name, tensor in rounded.items()}))
    return digest.hexdigest()


def metadata(weights: Sequence[GdnWeights]) -> dict[str, str]:
    fields = {
        "format": "deltafold state",
        "format_version": FORMAT_VERSION,
        "layers": len(weights),
        **weights[0].shape._asdict(),
        "weights_sha256": _fingerprint(weights),
    }
    return {name: str(value) for name, value in fields.items()}


def _sizes(weights: Sequence[GdnWeights], slots: int) -> list[tuple[int, ...]]:
    shape, layers = weights[0].shape, len(weights)
    return [
        (slots, layers, shape.value_heads, shape.value_size, shape.key_size),
        (slots, layers, 3, shape.channels),
    ]


def allocate(
    weights: Sequence[GdnWeights], slots: int, device: torch.device | str = "cpu"
) -> list[Tensor]:
    """Room for states [slots, layers, Hv, V, K] and histories [slots, layers, 3, C]."""
    return [
        torch.empty(size, dtype=torch.float32, device=device) for size in _sizes(weights, slots)
    ]


def write(
    path: str | os.PathLike[str], weights: Sequence[GdnWeights], states: Tensor, histories: Tensor
) -> None:
    """Replaces `path` in one step, so that a crash leaves the old file or the new one."""
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        draft = Path(folder, "state.safetensors")
        save_file({"states": states, "histories": histories}, draft, metadata(weights))
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)


def read(path: str | os.PathLike[str], weights: Sequence[GdnWeights]) -> list[Tensor]:
    """The file's states and histories, once everything about them has been checked."""
    try:
        with safe_open(path, framework="pt") as file:
            found = file.metadata() or {}
            for name, expected in metadata(weights).items():
                if found.get(name) != expected:
                    raise ValueError(
                        f"{path} is not a state of this model: "
                        f"its {name} is {found.get(name)!r}, not {expected!r}"
                    )
            tensors = [file.get_tensor("states"), file.get_tensor("histories")]
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error
    slots = len(tensors[0]) if tensors[0].ndim else 0
    for tensor, size in zip(tensors, _sizes(weights, slots), strict=True):
        if tensor.shape != size or tensor.dtype != torch.float32:
            raise ValueError(f"{path} is damaged: its tensors do not have the recorded shape")
    return tensors
