"""Chunked prefill through the binding. `deltafold check --only chunked` has most of the cases."""

import pytest
import torch

import deltafold as df
from helpers import assert_same_bits, clones, int32, rows
from seeded import HEADLINE, gdn_inputs, gdn_pools, gdn_weights, relative_error

SHARD = df.GdnShape(key_heads=2, value_heads=6, key_size=128, value_size=128)
KDA = SHARD._replace(decay="per_channel")
family = pytest.mark.parametrize(
    ("shape", "gates"),
    [(SHARD, {}), (SHARD, {"beta_scale": 2.0}), (KDA, {}), (KDA, {"log_decay_bound": -5.0})],
)


@family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_prompt_is_chunked_unless_exact(cuda, dtype, shape, gates):
    weights = gdn_weights(shape, cuda, dtype, **gates)
    inputs, pools = gdn_inputs(shape, 300, cuda, dtype), gdn_pools(weights, 1, dtype)
    exact = df.gdn(weights, *inputs, *clones(pools), exact=True)
    error = relative_error(df.gdn(weights, *inputs, *pools), exact)
    assert 0 < error < torch.finfo(dtype).eps


@pytest.mark.parametrize("tokens", [100, 135])
def test_a_cache_prefills_like_the_plain_call_after_a_round(cuda, tokens):
    weights = gdn_weights(SHARD, cuda, torch.bfloat16)
    inputs = gdn_inputs(SHARD, 4 + tokens, cuda, torch.bfloat16)
    cache, slots = df.StateCache([weights], slots=2), int32([1], cuda)
    cache.verify(0, *rows(inputs, 0, 4), slots=slots)
    cache.commit(slots, int32([2], cuda))
    y = cache.prefill(0, *rows(inputs, 4, 4 + tokens), slots=slots)

    state, history = weights.new_state(1), weights.new_history(1, torch.bfloat16)
    df.gdn(weights, *rows(inputs, 0, 2), state, history)
    assert_same_bits(y, df.gdn(weights, *rows(inputs, 4, 4 + tokens), state, history))
    cached_state, cached_history = cache.export(0, 1)
    assert_same_bits(cached_state, state[0])
    assert_same_bits(cached_history.float(), history[0].float())


@family
@pytest.mark.parametrize(("state_format", "bound"), [("f32", 0), ("int16", 1e-4), ("int8", 2e-2)])
@pytest.mark.parametrize("tokens", [300, 2500])
def test_pages_prefill_like_the_plain_call(cuda, shape, gates, state_format, bound, tokens):
    """After a window comes a fresh prompt, in a used slot and with a checkpoint inside a chunk."""
    weights = gdn_weights(shape, cuda, torch.bfloat16, **gates)
    inputs = gdn_inputs(shape, 1 + tokens, cuda, torch.bfloat16)
    layout = df.PageLayout(shape, state_format=state_format)
    pages = df.Pages(layout, torch.zeros(3, layout.nbytes, dtype=torch.uint8, device=cuda))
    pages.import_(0, 1, *(pool[0] for pool in gdn_pools(weights)))
    y = pages.run(
        weights,
        *inputs,
        cu_seqlens=int32([0, 1, 1 + tokens], cuda),
        windows=1,
        fresh=torch.tensor([False, True], device=cuda),
        checkpoint_rows=int32([100], cuda),
        checkpoint_slots=int32([2], cuda),
    )
    for slot, length in ((1, tokens), (2, 100)):
        state, history = weights.new_state(1), weights.new_history(1, torch.bfloat16)
        expected = df.gdn(weights, *rows(inputs, 1, 1 + length), state, history)
        assert_same_bits(y[1 : 1 + length], expected)
        paged_state, paged_history = pages.export(0, slot)
        assert relative_error(paged_state, state[0]) <= bound
        assert_same_bits(paged_history, history[0].float())


def test_a_graph_replays_with_other_lengths(cuda):
    weights = gdn_weights(SHARD, cuda, torch.bfloat16)
    inputs = gdn_inputs(SHARD, 600, cuda, torch.bfloat16)
    pools = gdn_pools(weights, 3, torch.bfloat16)
    cu_seqlens = int32([0, 200, 400, 600], cuda)
    df.gdn(weights, *inputs, *pools, cu_seqlens=cu_seqlens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = df.gdn(weights, *inputs, *pools, cu_seqlens=cu_seqlens)
    for bounds in ([0, 3, 70, 590], [0, 513, 513, 600]):
        cu_seqlens.copy_(int32(bounds, cuda))
        expected_pools = clones(pools)
        expected = df.gdn(weights, *inputs, *expected_pools, cu_seqlens=cu_seqlens)
        graph.replay()
        assert_same_bits(y, expected)
        assert_same_bits(pools[0], expected_pools[0])


def test_262144_tokens_pass_2_to_the_31_elements(cuda):
    if torch.cuda.mem_get_info()[0] < 48 << 30:
        pytest.skip("needs 48 GiB of GPU memory")
    tokens, last = 262144, 2048
    weights = gdn_weights(HEADLINE, cuda, torch.bfloat16)
    inputs = gdn_inputs(HEADLINE, tokens, cuda, torch.bfloat16)
    pools = gdn_pools(weights, 1, torch.bfloat16)
    exact_pools, split_pools = clones(pools), clones(pools)
    y = df.gdn(weights, *inputs, *pools)[-last:]

    exact = df.gdn(weights, *inputs, *exact_pools, exact=True)[-last:]
    assert relative_error(y, exact) < 6e-3
    assert relative_error(pools[0], exact_pools[0]) < 6e-3
    df.gdn(weights, *rows(inputs, 0, tokens - last), *split_pools)
    assert_same_bits(y, df.gdn(weights, *rows(inputs, tokens - last, tokens), *split_pools))
    assert_same_bits(pools[0], split_pools[0])
