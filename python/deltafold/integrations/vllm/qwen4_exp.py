"""What qwen4_exp has beyond GDN layers: the gated residual, and an n-gram layer with pages.

vLLM has no extension point for either, so their modules change class once the model is built.
"""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.models.qwen4_exp.nvidia.hyperconnection import GatedResidual, GatedSharedMoEOutput
from vllm.models.qwen4_exp.nvidia.ple_layer import Qwen4ExpPLELayer
from vllm.platforms import current_platform
from vllm.v1.attention.backends import short_conv_attn

from deltafold import ResidualWeights, _native, residual
from deltafold.integrations.engines import WeightTracker
from deltafold.integrations.vllm.internals import for_pages

Mixed = tuple[Tensor, Tensor, Tensor | None]  # The streams, the block's input and its inject.


class Residual(GatedResidual):  # type: ignore[misc]
    """Write, norm and mix in one call. It writes in place: the model never reads old streams."""

    tracker: WeightTracker[ResidualWeights]

    def mix(self, hidden_states: Tensor) -> Mixed:
        return self._run(hidden_states)

    def combine_and_mix(self, hidden_states: Tensor, block: Any, inject: Tensor | None) -> Mixed:
        if inject is None:  # A write with weights of 1, which deltafold lacks.
            return self._run(self.combine(hidden_states, block, None))
        if isinstance(block, GatedSharedMoEOutput):
            gated = {"shared": block.shared, "shared_gate": block.shared_gate}
            return self._run(hidden_states, block.routed, inject, **gated)
        return self._run(hidden_states, block, inject)

    def _run(self, hidden_states: Tensor, *write: Tensor, **gated: Tensor) -> Mixed:
        combines = self.use_combine
        down = self.input_mix_weight_down_block_inject if combines else self.input_mix_weight_down
        parameters = (self.hc_norm.weight, down.weight, self.input_mix_weight_up.weight)
        weights = self.tracker.current(self._make_weights, *parameters)
        streams = hidden_states.unflatten(1, (self.hc_count, self.hidden_size))
        return hidden_states, *residual(weights, streams, *write, **gated)

    def _make_weights(self, norm: Tensor, down: Tensor, up: Tensor) -> ResidualWeights:
        rank, streams, eps = self.hc_lowrank, self.hc_count, self.config.rms_norm_eps
        inject = down[rank : rank + streams] if self.use_combine else None
        norm = norm.view(streams, self.hidden_size)
        return ResidualWeights(norm, down[:rank], up, inject, norm_adds_one=True, norm_eps=eps)


class NgramBuilder(short_conv_attn.PleShortConvAttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.num_speculative_blocks = 0


class NgramBackend(short_conv_attn.PleShortConvAttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_builder_cls() -> type[NgramBuilder]:
        return NgramBuilder


class NgramLayer(Qwen4ExpPLELayer):  # type: ignore[misc]
    """It never uses its draft pages, and vLLM needs all layers to reserve as many."""

    def get_attn_backend(self) -> type[NgramBackend]:
        return NgramBackend

    def get_kv_cache_config(self, config: VllmConfig) -> Any:
        return for_pages(super().get_kv_cache_config(config))


def _serves_residual(config: VllmConfig) -> bool:
    text = config.model_config.hf_text_config
    try:
        _native.check_residual_shape(text.hc_count, text.hidden_size, text.hc_lowrank)
    except ValueError:
        return False
    return (
        # Only there has it been timed against vLLM's, which has other kernels for other GPUs.
        current_platform.is_device_capability(90)
        and config.model_config.dtype == torch.bfloat16
        # An adapter may change the matrices, and the mix's bits depend on the number of rows.
        and config.lora_config is None
        and not envs.VLLM_BATCH_INVARIANT
    )


def adapt(model: torch.nn.Module, config: VllmConfig) -> bool:
    """Returns whether deltafold runs the gated residual."""
    serves_residual = _serves_residual(config)
    modules: list[Any] = list(model.modules())
    for module in modules:
        if type(module) is Qwen4ExpPLELayer:
            module.__class__ = NgramLayer
        elif type(module) is GatedResidual and serves_residual:
            module.__class__, module.tracker = Residual, WeightTracker()
    return serves_residual
