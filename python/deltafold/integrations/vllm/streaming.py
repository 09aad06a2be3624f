"""Keeps the state of a request with streaming input where its next turn will look for it.

Such a request goes on from before its stop token. Attention can forget whatever ran past that
point, but a recurrent state can only forget drafts, and only in the page that has them.
"""

from functools import cache
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler


@cache
def guard_streaming_requests(manager_class: type) -> None:
    """Adds two rules to vLLM's schedulers, which hold only in those that have such a manager."""
    sits_out, split = Scheduler._needs_no_more_steps, Scheduler._mamba_block_aligned_split

    def block_size(scheduler: Any) -> int:
        groups = scheduler.kv_cache_config.kv_cache_groups
        return next((group.block_size for group in groups if group.manager_cls is manager_class), 0)

    def waits_for_outputs(scheduler: Any, request: Any) -> bool:
        """A step that is scheduled ahead would commit the stop token."""
        if request.resumable and request.num_output_placeholders and block_size(scheduler):
            return True
        return bool(sits_out(scheduler, request))

    def keep_drafts_in_block(scheduler: Any, request: Any, tokens: int, *hits: int) -> int:
        """Drafts in the next block would move the page there, and leave a stale one behind."""
        allowed: int = split(scheduler, request, tokens, *hits)
        if request.resumable and (block := block_size(scheduler)):
            block_end = request.num_tokens + -request.num_tokens % block
            allowed = min(allowed, block_end - request.num_computed_tokens - sum(hits))
        return allowed

    Scheduler._needs_no_more_steps = waits_for_outputs
    Scheduler._mamba_block_aligned_split = keep_drafts_in_block
