"""What vLLM's scheduler costs the host in a decoding step, with its manager of pages and with ours.

No model runs: every request says the same token. Without a GPU, vLLM needs VLLM_TARGET_DEVICE=cpu
and an empty CUDA_VISIBLE_DEVICES.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from deltafold.integrations.vllm.manager import PageManager
from engine_measures import seeded_prompts
from harness import Row, host_timer, medians, parser_for, report
from vllm_host import engine_config

BLOCK, STEPS = 256, 16
MANAGERS = {"vLLM": MambaManager, "deltafold": PageManager}


def scheduler_with(manager: Any, sequences: int, caches: bool) -> Any:
    """Three groups of GDN layers and one of attention, as Qwen3.5 has."""
    config = engine_config(1)
    config.cache_config.enable_prefix_caching = caches
    config.cache_config.block_size = BLOCK
    config.cache_config.num_gpu_blocks = blocks = 16 * sequences
    config.scheduler_config.async_scheduling = True
    page = MambaSpec(block_size=BLOCK, shapes=((1,),), dtypes=(torch.uint8,))
    keys = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.uint8)
    layers = [manager.layer_config(page, enable_prefix_caching=caches)] * 3
    layers.append(FullAttentionManager.layer_config(keys))
    groups = [KVCacheGroup.from_layers({str(index): layer}) for index, layer in enumerate(layers)]
    cache = KVCacheConfig(blocks, [], groups, cache_hit_alignment_tokens=BLOCK)
    return AsyncScheduler(config, cache, StructuredOutputManager(config), BLOCK, BLOCK)


def decode(scheduler: Any, sequences: int, caches: bool) -> Iterator[list[Any]]:
    """Yields each step's new blocks. A step is scheduled before the last one's output is read."""
    hasher = get_request_block_hasher(BLOCK, sha256, 0) if caches else None
    sampling = SamplingParams(max_tokens=2 * BLOCK, ignore_eos=True)
    for index, prompt in enumerate(seeded_prompts(sequences, 8)):
        scheduler.add_request(Request(str(index), prompt, sampling, None, block_hasher=hasher))
    running = scheduler.schedule()
    while len(names := list(running.num_scheduled_tokens)) == sequences:
        following = scheduler.schedule()
        scheduler.update_from_output(running, ModelRunnerOutput(names, [[7] for _ in names]))
        running = following
        yield running.scheduled_cached_reqs.new_block_ids
    raise SystemExit("a step left out some requests")


def measure(sequences: int, caches: bool) -> Row:
    def advance(steps: Iterator[list[Any]], decided: list[Any]) -> None:
        decided.extend(next(steps) for _ in range(STEPS))

    decided: dict[str, list[Any]] = {name: [] for name in MANAGERS}
    timers = {}
    for name, manager in MANAGERS.items():
        steps = decode(scheduler_with(manager, sequences, caches), sequences, caches)
        timers[name] = host_timer(partial(advance, steps, decided[name]), STEPS)
    times = {name: time / 1e3 for name, time in medians(timers, 25).items()}
    if decided["vLLM"] != decided["deltafold"]:
        raise SystemExit("the managers gave out different blocks")
    return {"case": f"{sequences} sequences{', prefix caching' if caches else ''}", **times}


def main() -> None:
    arguments = parser_for(__doc__).parse_args()
    torch.set_num_threads(1)
    init_none_hash(sha256)
    rows = [measure(*case) for case in product((128, 512), (False, True))]
    report("The scheduler's ms a step", "cpu", rows, arguments.json)


if __name__ == "__main__":
    main()
