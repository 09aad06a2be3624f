"""vLLM's manager of recurrent states' blocks, with short cuts for requests that stay in a block.

The scheduler asks each group of layers about each request in every step. At a large batch the GPU
waits for those answers, which are nearly always that there is nothing to do.
"""

from collections.abc import Sequence
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from deltafold.integrations.vllm.streaming import guard_streaming_requests


class PageManager(MambaManager):  # type: ignore[misc]
    """Makes the same decisions as its base class, for groups without draft pages."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # No other code of ours runs in the scheduler's process once the pages are decided on.
        guard_streaming_requests(PageManager)
        self._room: dict[str, int] = {}  # The tokens that a request's blocks hold.
        self._swept_at: dict[str, int] = {}  # The block before which all that can go has gone.

    def remove_skipped_blocks(
        self, request_id: str, processed_computed_tokens: int, num_prompt_tokens: int | None = None
    ) -> None:
        block, offset = divmod(processed_computed_tokens, self.block_size)
        if self._swept_at.get(request_id) == block and offset:
            return
        super().remove_skipped_blocks(request_id, processed_computed_tokens, num_prompt_tokens)
        # At a boundary, the block before it still holds the state.
        if offset and num_prompt_tokens is not None:
            self._swept_at[request_id] = block

    def get_num_blocks_to_allocate(
        self,
        request_id: str,
        num_tokens: int,
        new_computed_blocks: Sequence[Any],
        total_computed_tokens: int,
        num_local_computed_tokens: int,
        num_tokens_main_model: int,
        apply_admission_cap: bool = False,
        prefill_end: int = 0,
        num_prompt_tokens: int | None = None,
        retention_interval: int | None = None,
    ) -> int:
        if (
            num_tokens <= self._room.get(request_id, 0)
            and 0 < prefill_end <= total_computed_tokens
            and not new_computed_blocks
            and request_id not in self._partial_hit_reqs
        ):
            return 0
        count: int = super().get_num_blocks_to_allocate(
            request_id,
            num_tokens,
            new_computed_blocks,
            total_computed_tokens,
            num_local_computed_tokens,
            num_tokens_main_model,
            apply_admission_cap,
            prefill_end,
            num_prompt_tokens,
            retention_interval,
        )
        return count

    def allocate_new_blocks(
        self, request_id: str, num_tokens: int, num_tokens_main_model: int
    ) -> list[Any]:
        if num_tokens <= self._room.get(request_id, 0) and request_id not in self._partial_hit_reqs:
            return []
        new: list[Any] = super().allocate_new_blocks(request_id, num_tokens, num_tokens_main_model)
        self._room[request_id] = len(self.req_to_blocks[request_id]) * self.block_size
        self._swept_at.pop(request_id, None)
        return new

    def cache_blocks(
        self,
        request: Any,
        num_tokens: int,
        retention_interval: int | None = None,
        *,
        replay_boundaries: Sequence[int],
    ) -> None:
        # Past the prompt, only a block that has just filled is left to cache.
        if (
            request.num_computed_tokens > request.num_prompt_tokens
            and num_tokens // self.block_size <= self.num_cached_block.get(request.request_id, 0)
        ):
            return
        super().cache_blocks(
            request, num_tokens, retention_interval, replay_boundaries=replay_boundaries
        )

    def pop_blocks_for_free(self, request_id: str) -> list[Any]:
        self._room.pop(request_id, None)
        self._swept_at.pop(request_id, None)
        blocks: list[Any] = super().pop_blocks_for_free(request_id)
        return blocks
