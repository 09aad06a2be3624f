"""The weights of one Gated DeltaNet layer."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from deltafold import _native
from deltafold._runtime import runtime_for

Gate = Literal["sigmoid", "silu"]
HeadOrder = Literal["grouped", "tiled"]

_GATES = {"sigmoid": _native.DF_GATE_SIGMOID, "silu": _native.DF_GATE_SILU}
_HEAD_ORDERS = {"grouped": _native.DF_HEADS_GROUPED, "tiled": _native.DF_HEADS_TILED}
_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def choose(name: str, value: str, choices: Mapping[str, int]) -> int:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return choices[value]


def require_tensor(name: str, tensor: object, *ranks: int) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor)}")
    if tensor.ndim not in ranks:
        raise ValueError(f"{name} must have {ranks[0]} dimensions, not shape {list(tensor.shape)}")
    return tensor


def fixed_alias(tensor: Tensor) -> Tensor:
    """A parameter, which torch.compile's CUDA graphs use in place. Other tensors they copy."""
    return torch.nn.Parameter(tensor.detach(), requires_grad=False)


def weight_alias(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Checks a weight once, for `read_weight` in native/call.c.

    The alias shares the weight's memory, but keeps its own shape, type and device if the caller
    later converts the original in place, as Module.to does. Only a strided weight is copied.
    """
    require_tensor(name, tensor, len(shape))
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    if tensor.dtype not in _FLOAT_TYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, not {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other weights are on {device}")
    return fixed_alias(tensor.detach().contiguous())


class GdnShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    head_order: HeadOrder = "grouped"

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_width + self.value_width

    def native(self) -> tuple[int, ...]:
        return (*self[:4], choose("head_order", self.head_order, _HEAD_ORDERS))


class GdnWeights:
    """One layer's weights and conventions. It shares memory with the tensors given.

    Args:
        conv_weight: [C, 4] or Conv1d's [C, 1, 4], oldest tap first.
        A_log: [Hv]; or None, with `negative_exp_A_log` as GGUF stores it.
        dt_bias: [Hv].
        norm_weight: [V], the multiplier; or the multiplier minus 1, with `norm_adds_one`.
        key_heads: Hk. The other sizes follow from the tensors.
        gate: "sigmoid" (Qwen3.8-Flash-Next) or "silu" (Qwen3.5, Qwen3-Next).
        head_order: value head h reads key head h // (Hv / Hk) if "grouped", h % Hk if "tiled".
    """

    def __init__(
        self,
        conv_weight: Tensor,
        A_log: Tensor | None,
        dt_bias: Tensor,
        norm_weight: Tensor,
        key_heads: int,
        gate: Gate,
        *,
        head_order: HeadOrder = "grouped",
        negative_exp_A_log: Tensor | None = None,
        norm_adds_one: bool = False,
        norm_eps: float = 1e-6,
    ) -> None:
        if (A_log is None) == (negative_exp_A_log is None):
            raise ValueError("give exactly one of A_log and negative_exp_A_log")
        if not norm_eps >= torch.finfo(torch.float32).tiny:
            raise ValueError(f"norm_eps must be positive in float32, not {norm_eps}")
        channels = len(require_tensor("conv_weight", conv_weight, 2, 3))
        heads = len(require_tensor("dt_bias", dt_bias, 1))
        value_size = len(require_tensor("norm_weight", norm_weight, 1))
        qk_width = channels - heads * value_size
        if key_heads < 1 or qk_width < 1 or qk_width % (2 * key_heads):
            raise ValueError(
                f"conv_weight has {channels} channels, which is not 2 * key_heads * K + Hv * V "
                f"with key_heads = {key_heads}, Hv = {heads} and V = {value_size}"
            )
        self.shape = GdnShape(key_heads, heads, qk_width // (2 * key_heads), value_size, head_order)
        _native.check_shape(self.shape.native())

        self.device = conv_weight.device
        runtime_for(self.device)  # now, because the first call may be under graph capture
        self.gate, self.norm_adds_one, self.norm_eps = gate, norm_adds_one, norm_eps
        conv_shape = (channels, 4) if conv_weight.ndim == 2 else (channels, 1, 4)
        given = {
            "conv_weight": (conv_weight, conv_shape),
            "A_log": (A_log, (heads,)),
            "negative_exp_A_log": (negative_exp_A_log, (heads,)),
            "dt_bias": (dt_bias, (heads,)),
            "norm_weight": (norm_weight, (value_size,)),
        }
        self._aliases = {
            name: weight_alias(name, tensor, shape, self.device)
            for name, (tensor, shape) in given.items()
            if tensor is not None
        }
        # What `read_weights` in native/gdn_arguments.c reads.
        self._native = (
            self.shape.native(),
            *(self._aliases.get(name) for name in given),
            norm_adds_one,
            norm_eps,
            choose("gate", gate, _GATES),
            tuple(tensor for tensor, _ in given.values() if tensor is not None),
        )

    def tensors(self) -> dict[str, Tensor]:
        """The weights, by the names of their arguments."""
        return {name: alias.detach() for name, alias in self._aliases.items()}

    def new_state(self, slots: int = 1) -> Tensor:
        """A pool of fresh states, [slots, Hv, V, K]."""
        size = (slots, self.shape.value_heads, self.shape.value_size, self.shape.key_size)
        return torch.zeros(size, dtype=torch.float32, device=self.device)

    def new_history(self, slots: int = 1, dtype: torch.dtype = torch.float32) -> Tensor:
        """A pool of fresh histories, [slots, 3, C]. float32 serves any activation type."""
        return torch.zeros(slots, 3, self.shape.channels, dtype=dtype, device=self.device)
