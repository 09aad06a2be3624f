"""Measures that run where vLLM's model does, which may be another process than its scheduler's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

import engine_measures as measures


class Extension:
    """vLLM mixes this into its worker, and `collective_rpc` then finds the methods by name."""

    vllm_config: Any
    get_model: Callable[[], torch.nn.Module]

    def seed_weights(self) -> None:
        with torch.inference_mode():
            measures.seed_weights(self.get_model())

    def state_bytes(self) -> int:
        """What vLLM reserves for one request's GDN layers, padding and draft pages included."""
        config = self.vllm_config
        layers = config.compilation_config.static_forward_context.values()
        caches = (layer.get_kv_cache_config(config) for layer in layers if hasattr(layer, "A_log"))
        return sum(cache.max_memory_usage_bytes(config) for cache in caches)

    def begin_measure(self, name: str, *arguments: object) -> None:
        self._measuring = ExitStack()
        self._read_measure = self._measuring.enter_context(getattr(measures, name)(*arguments))

    def end_measure(self) -> None:
        self._measuring.close()

    def read_measure(self) -> Any:
        return self._read_measure()


@contextmanager
def in_worker(llm: Any, name: str, *arguments: object) -> Iterator[Callable[[], Any]]:
    """Enters that context manager of `engine_measures` in the worker."""
    llm.collective_rpc("begin_measure", args=(name, *arguments))
    yield lambda: llm.collective_rpc("read_measure")[0]
    llm.collective_rpc("end_measure")
