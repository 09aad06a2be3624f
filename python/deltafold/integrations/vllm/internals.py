"""What all the layers need of vLLM's private parts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot

from deltafold.integrations.vllm.families import Family
from deltafold.integrations.vllm.manager import PageManager


def obstacle(config: VllmConfig, family: Family) -> str | None:
    if any(name in op_registry_oot for name in family.layers):
        return "another plug-in replaces the layer"
    if not isinstance(config.additional_config, dict):
        return "additional_config is not a dict, so compiled graphs cannot be told from vLLM's"
    return None


@contextmanager
def building_with(family: Family, config: VllmConfig, description: str) -> Iterator[None]:
    """Models built within get the family's layers. Others in the process keep the stock ones."""
    # The compile cache's key holds this dict, but not the layers' classes.
    config.additional_config = {**config.additional_config, "deltafold": description}
    for name, layer in family.layers.items():
        PluggableLayer.register_oot(layer, name=name)
    try:
        yield
    finally:
        for name in family.layers:
            del op_registry_oot[name]


def for_pages(cache_config: Any) -> Any:
    """A layer's KVCacheLayerConfig, with our manager and without a page for each draft token."""
    manager = cache_config.manager_config
    params = replace(manager.params, num_speculative_blocks=0)
    manager = replace(manager, manager_cls=PageManager, params=params)
    return replace(cache_config, manager_config=manager)
