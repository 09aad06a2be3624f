"""What every family's layer shares: one call on deltafold's pages between its projections."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase

from deltafold import GdnWeights, PageLayout, Pages
from deltafold.integrations.engines import MAX_CHECKPOINTS, MAX_WINDOW, GdnWeightTracker
from deltafold.integrations.vllm.internals import for_pages
from deltafold.integrations.vllm.metadata import Backend
from deltafold.integrations.vllm.settings import slot_bytes


class PagedCache(tuple[Tensor]):
    """A layer's `kv_cache`. The views live in it, since vLLM frees the memory by dropping it."""

    pages: Pages
    committed: Tensor  # The trailers. Without drafts there are none.


def _bind(layout: PageLayout, memory: Tensor) -> PagedCache:
    cache = PagedCache([memory])
    cache.pages = Pages(layout, memory)
    if layout.max_window > 1:
        cache.committed = memory[:, layout.nbytes :].view(torch.int32)[:, 0]
    return cache


class PagedLayer(MambaBase):  # type: ignore[misc]
    """Comes before a stock layer among a class's bases."""

    kv_cache: PagedCache
    layout: PageLayout

    def attach(self, config: VllmConfig, layout: PageLayout) -> None:
        """Until this call the layer has the stock states, which its constructor asks about."""
        self.vllm_config, self.layout = config, layout
        self.requires_grid_checkpoint_alignment = False
        # The exact path's bits depend neither on the batch nor on how a prompt is split.
        self._exact = True if envs.VLLM_BATCH_INVARIANT else None
        self._tracker = GdnWeightTracker(layout.shape)

    def gdn_weights(self) -> GdnWeights:
        raise NotImplementedError

    def tracked(self, conv_weight: Tensor, norm: Any, **gates: Any) -> GdnWeights:
        return self._tracker.of(self, conv_weight, norm, **gates)

    def get_attn_backend(self) -> type[Backend]:
        return Backend

    def get_state_shape(self) -> Any:
        is_attached = hasattr(self, "layout")
        return ((slot_bytes(self.layout),),) if is_attached else super().get_state_shape()

    def get_state_dtype(self) -> Any:
        return (torch.uint8,) if hasattr(self, "layout") else super().get_state_dtype()

    def get_kv_cache_spec(self, config: VllmConfig) -> Any:
        return replace(MambaBase.get_kv_cache_spec(self, config), block_stride_alignment=128)

    def get_kv_cache_config(self, config: VllmConfig) -> Any:
        return for_pages(super().get_kv_cache_config(config))

    def get_cache_checkpoint_alignment(self) -> int:
        """Keeps checkpoints out of windows, and their number in a step within the limit."""
        alignment = MAX_WINDOW
        tokens = self.vllm_config.scheduler_config.max_num_batched_tokens
        while tokens > alignment * MAX_CHECKPOINTS:
            alignment *= 2
        return alignment

    def get_prefill_chunk_alignment(self) -> int:
        return 1

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        super().bind_kv_cache(kv_cache)
        self.kv_cache = _bind(self.layout, self.kv_cache[0])

    def run_core(self, qkv: Tensor, z: Tensor, a: Tensor, b: Tensor, out: Tensor) -> None:
        weights = self.gdn_weights()
        step = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if step is None:
            pages, batch = self._largest_step(len(qkv), qkv.device)
        else:
            pages, batch = self.kv_cache.pages, step.batch
            if step.drafts is not None and step.drafts.first_layer == self.prefix:
                step.drafts.settle(self.kv_cache.committed, batch)
        pages.run(weights, qkv, z, a, b, exact=self._exact, out=out, **batch)

    def run_core_by_head(self, qkv: Tensor, z: Tensor, a: Tensor, b: Tensor, out: Tensor) -> None:
        """For z [T, H, V], a and out [1, T, H, K], and b [1, T, H]."""
        rows = (qkv.shape[0], self.layout.shape.value_width)
        self.run_core(qkv, z.reshape(rows), a.reshape(rows), b[0], out.view(rows))

    def _largest_step(self, tokens: int, device: torch.device) -> tuple[Pages, dict[str, Any]]:
        """A batch of padding that takes the most workspace, for vLLM's memory profile to count."""
        cache = self.cache_config
        sequences = min(tokens, self.vllm_config.scheduler_config.max_num_seqs)
        padding = torch.full((sequences,), -1, dtype=torch.int32, device=device)
        offsets = torch.arange(sequences + 1, dtype=torch.int32, device=device)
        batch = {"cu_seqlens": offsets, "slots": padding}
        if cache.enable_prefix_caching:
            spacing = cache.prefix_match_unit or cache.block_size
            count = min(sequences, tokens // max(spacing, self.get_cache_checkpoint_alignment()))
            batch["checkpoint_rows"] = offsets[:count]
            batch["checkpoint_slots"] = offsets.new_zeros(count)
        memory = torch.empty(1, self.layout.nbytes, dtype=torch.uint8, device=device)
        return Pages(self.layout, memory), batch
