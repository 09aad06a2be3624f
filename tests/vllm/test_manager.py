"""Two of vLLM's schedulers serve the same seeded requests, one with its own manager of blocks."""

import random
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import pytest

from checkpoints import seeded
from serving import NGRAM, start

STEPS = 1500


def scheduler_with(core, manager_class, overlaps):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    from deltafold.integrations.vllm.manager import PageManager

    def swapped(group):
        if group.manager_cls is not PageManager:
            return group
        return replace(
            group, manager_config=replace(group.manager_config, manager_cls=manager_class)
        )

    model, cache = core.scheduler, core.scheduler.kv_cache_config
    groups = [swapped(group) for group in cache.kv_cache_groups]
    return (AsyncScheduler if overlaps else Scheduler)(
        vllm_config=core.vllm_config,
        # So few blocks make it preempt and evict.
        kv_cache_config=replace(cache, kv_cache_groups=groups, num_blocks=24),
        structured_output_manager=core.structured_output_manager,
        block_size=model.block_size,
        hash_block_size=model.kv_cache_manager.block_pool.hash_block_size,
    )


def serve(core, scheduler, overlaps):
    """Yields all that each step decides about blocks."""
    from vllm import SamplingParams
    from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
    from vllm.v1.request import Request, RequestStatus

    draw, cache, in_flight = random.Random(0), scheduler.kv_cache_manager, []
    block = min(core.vllm_config.cache_config.block_size, 100)
    texts = [[draw.randrange(500) for _ in range(4 * block)] for _ in range(3)]
    for step in range(STEPS):
        if len(scheduler.requests) < 6 and draw.random() < 0.2:
            prompt = draw.choice(texts)[: draw.randrange(1, 4 * block)]
            sampling = SamplingParams(max_tokens=draw.randrange(1, 3 * block), ignore_eos=True)
            hasher = core.request_block_hasher
            scheduler.add_request(Request(str(step), prompt, sampling, None, block_hasher=hasher))
        if scheduler.running and draw.random() < 0.01:
            name = draw.choice(scheduler.running).request_id
            scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

        plan = scheduler.schedule()
        said = {}
        for name in sorted(plan.num_scheduled_tokens):
            drafts = len(plan.scheduled_spec_decode_tokens.get(name, ()))
            tokens = 0 if scheduler.requests[name].is_prefill_chunk else draw.randint(1, 1 + drafts)
            said[name] = [7] * tokens
        in_flight.append((plan, said))
        yield {
            "tokens": plan.num_scheduled_tokens,
            "tables": {name: cache.get_block_ids(name) for name in scheduler.requests},
            "new": plan.scheduled_cached_reqs.new_block_ids,
            "hits": [request.num_computed_tokens for request in plan.scheduled_new_reqs],
            "copies": plan.kv_cache_block_copies,
            "checkpoints": plan.mamba_prefill_checkpoints,
            "preempted": plan.preempted_req_ids,
            "pool": [(each.ref_cnt, each.block_hash) for each in cache.block_pool.blocks],
        }

        if len(in_flight) > overlaps:
            plan, said = in_flight.pop(0)
            output = ModelRunnerOutput([*said], [*said.values()])
            scheduler.update_from_output(plan, output)
            for name in said.keys() & scheduler.requests.keys():
                # Later prompts continue what was said, and so hit the states of decoding.
                texts.append([*scheduler.requests[name].all_token_ids, *texts[0]])
            texts[3:] = sorted(texts[3:])[-3:]
            if core.use_spec_decode and not overlaps:
                scheduler.update_draft_token_ids(DraftTokenIds([*said], [[7] * 3 for _ in said]))


@pytest.mark.parametrize(
    "settings",
    [{"speculative_config": NGRAM, "prefix_match_unit": 16}, {}, {"enable_prefix_caching": False}],
    ids=["drafts", "plain", "uncached"],
)
def test_the_short_cuts_change_no_decision(tmp_path, settings):
    from vllm.v1.core.single_type_kv_cache_manager import MambaManager

    from deltafold.integrations.vllm.manager import PageManager

    llm = start(seeded("qwen3_5", tmp_path), max_num_batched_tokens=160, **settings)
    core = llm.llm_engine.engine_core.engine_core
    caches = core.vllm_config.cache_config.enable_prefix_caching
    long_ways = ["remove_skipped_blocks", "get_num_blocks_to_allocate", "allocate_new_blocks"]
    long_ways += ["cache_blocks"] if caches else []
    for overlaps in range(3):  # The steps that are scheduled ahead of the one that runs.
        steps, calls = {}, {MambaManager: Counter(), PageManager: Counter()}
        for kind, counts in calls.items():

            def counted(name, method, counts=counts):
                return lambda *given, **named: counts.update([name]) or method(*given, **named)

            methods = {name: counted(name, getattr(MambaManager, name)) for name in long_ways}
            with patch.multiple(MambaManager, **methods):
                steps[kind] = list(serve(core, scheduler_with(core, kind, overlaps), overlaps))

        for ours, stock in zip(steps[PageManager], steps[MambaManager], strict=True):
            assert ours == stock
        assert all(
            0 < calls[PageManager][name] < calls[MambaManager][name] / 2 for name in long_ways
        )
        if caches:
            assert any(step["preempted"] for step in steps[PageManager])
            assert any(any(step["hits"]) for step in steps[PageManager])
