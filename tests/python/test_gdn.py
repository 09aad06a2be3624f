"""Every argument of the layer reaches the library with its meaning intact."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import deltafold as df
from helpers import DTYPES, SMALL, assert_same_bits, clones, decode, int32, rows
from seeded import HEADLINE, gdn_inputs, gdn_pools, gdn_weights, relative_error


def layer(device, tokens=5, slots=1, dtype=torch.float32, shape=SMALL):
    weights = gdn_weights(shape, device)
    return weights, gdn_inputs(shape, tokens, device, dtype), gdn_pools(weights, slots, dtype)


def reweighted(weights, **changes):
    arguments = {**weights.tensors(), "key_heads": weights.shape.key_heads, "gate": weights.gate}
    return df.GdnWeights(**{**arguments, **changes})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("commit", [None, 0, 3, 8])
def test_a_window_equals_decoding(device, dtype, commit):
    weights, inputs, pools = layer(device, 8, dtype=dtype, shape=HEADLINE)
    expected = decode(weights, inputs, *clones(pools))
    committed = clones(pools)
    decode(weights, rows(inputs, 0, commit), *committed)
    assert_same_bits(df.gdn(weights, *inputs, *pools, commit), expected)
    assert_same_bits(pools, committed)


def test_exact_keeps_a_16_bit_prompt_equal_to_decoding(device):
    weights, inputs, pools = layer(device, 130, dtype=torch.bfloat16, shape=HEADLINE)
    expected = decode(weights, inputs, *clones(pools))
    assert_same_bits(df.gdn(weights, *inputs, *pools, exact=True), expected)


@pytest.mark.parametrize(
    "convert",
    [
        int32,
        lambda values, device: values,
        lambda values, device: int32(values, device).long(),
        lambda values, device: int32(values, device).repeat_interleave(2)[::2],
    ],
    ids=["int32", "list", "int64", "strided"],
)
def test_a_ragged_batch_equals_its_sequences(device, convert):
    bounds, slots = [0, 20, 20, 23, 24, 26, 30], [4, 5, -1, 1, 0, 2]
    commits, fresh = [20, 0, 3, 1, 2, 2], [0, 0, 0, 1, 0, 0]
    weights, inputs, pools = layer(device, 30, slots=6)
    expected_pools, expected = clones(pools), torch.zeros_like(inputs[1])
    for pool, expected_pool in zip(pools, expected_pools, strict=True):
        pool[1], expected_pool[1] = torch.nan, 0
    for index in (0, 3, 5):
        start, stop, slot = bounds[index], bounds[index + 1], slots[index]
        own = rows(expected_pools, slot, slot + 1)
        expected[start:stop] = df.gdn(weights, *rows(inputs, start, stop), *own, commits[index])

    indices = [convert(values, device) for values in (commits, bounds, slots)]
    options = {"fresh": convert(fresh, device), "padding_slot": 0, "max_seqlen": 20}
    assert_same_bits(df.gdn(weights, *inputs, *pools, *indices, **options), expected)
    assert_same_bits(pools, expected_pools)


def test_sequences_share_the_rows_equally(device):
    weights, inputs, pools = layer(device, 6, slots=3)
    expected = df.gdn(weights, *inputs, *clones(pools), cu_seqlens=[0, 2, 4, 6])
    assert_same_bits(df.gdn(weights, *inputs, *clones(pools), slots=[0, 1, 2]), expected)
    assert_same_bits(df.gdn(weights, *inputs, *pools, sequences=3), expected)


@pytest.mark.parametrize("batch", [{}, {"slots": []}, {"cu_seqlens": [0]}])
def test_no_tokens_change_nothing(device, batch):
    weights, inputs, pools = layer(device, 0)
    before = clones(pools)
    assert df.gdn(weights, *inputs, *pools, **batch).shape == (0, SMALL.value_width)
    assert_same_bits(pools, before)


def test_checkpoints_hold_the_state_after_their_rows(device):
    weights, inputs, pools = layer(device, 40, slots=3)
    expected = clones(rows(pools, 0, 1))
    df.gdn(weights, *inputs, *pools, checkpoint_rows=[1, 30], checkpoint_slots=[2, 1])
    for start, stop, slot in (0, 2, 2), (2, 31, 1), (31, 40, 0):
        df.gdn(weights, *rows(inputs, start, stop), *expected)
        assert_same_bits(rows(pools, slot, slot + 1), expected)


def views_of_one_projection(inputs):
    projection = torch.cat([inputs[2][:, :1], *inputs], dim=1)
    return projection[:, 1:].split([part.shape[1] for part in inputs], dim=1)


@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize(
    "arrange",
    [
        views_of_one_projection,
        lambda inputs: [part.T.contiguous().T for part in inputs],
        lambda inputs: [part.repeat_interleave(2, dim=1)[:, ::2] for part in inputs],
        lambda inputs: [part[:1].expand_as(part) for part in inputs],
        lambda inputs: [part[:, :1].expand_as(part) for part in inputs],
        lambda inputs: [inputs[0], *(part.float() for part in inputs[1:])],
    ],
    ids=["fused", "transposed", "every other", "expanded rows", "expanded columns", "mixed types"],
)
def test_inputs_as_users_have_them(device, tokens, arrange):
    weights, inputs, pools = layer(device, tokens, dtype=torch.bfloat16)
    arranged, expected_pools = arrange(inputs), clones(pools)
    clean = [part.bfloat16().contiguous() for part in arranged]
    expected = df.gdn(weights, *clean, *expected_pools, exact=True)
    assert_same_bits(df.gdn(weights, *arranged, *pools, exact=True), expected)
    assert_same_bits(pools, expected_pools)


@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_padded_and_transposed_pools(device, slots, transposed):
    weights, inputs, pools = layer(device, 4, slots)
    views = []
    for pool in pools:
        stored = pool.mT if transposed else pool
        padded = stored.new_zeros([size + 1 for size in stored.shape])
        view = padded[tuple(slice(size) for size in stored.shape)].copy_(stored)
        views.append(view.mT if transposed else view)
    expected = df.gdn(weights, *inputs, *pools, slots=[slots - 1])
    assert_same_bits(df.gdn(weights, *inputs, *views, slots=[slots - 1]), expected)
    assert_same_bits(views, pools)


def test_out_and_prepared_output(device):
    weights, inputs, pools = layer(device)
    y, width = df.gdn(weights, *inputs, *pools, commit=0), SMALL.value_width
    out = torch.zeros(5, 2 * width, device=device)[:, width:]
    planes = torch.zeros(5, 8, width, device=device)[:, :5]
    assert df.gdn(weights, *inputs, *pools, out=out, prepared=planes) is out
    assert_same_bits(out, y)
    j = torch.arange(width)
    for plane, shift in enumerate([0 * j, 2 * (j % 8), 8 * (j % 4), 8 * (j % 2)]):
        assert_same_bits(planes[plane], y / (1 << shift).to(device))
    sums = y.view(-1, 16).sum(1)
    assert relative_error(planes[4].flatten()[: len(sums)], sums) < 1e-6


def test_tiled_heads_are_grouped_heads_permuted(device):
    weights, (qkv, z, a, b), _ = layer(device)
    heads = torch.arange(6, device=device).view(2, 3).T.flatten()
    values = (heads[:, None] * 48 + torch.arange(48, device=device)).flatten()
    channels = torch.cat([torch.arange(128, device=device), 128 + values])
    tensors = weights.tensors()
    tiled = reweighted(
        weights,
        head_order="tiled",
        conv_weight=tensors["conv_weight"][channels],
        A_log=tensors["A_log"][heads],
        dt_bias=tensors["dt_bias"][heads],
    )
    pools = (weights.new_state(), weights.new_history())
    permuted = (qkv[:, channels], z[:, values], a[:, heads], b[:, heads])
    expected = df.gdn(weights, qkv, z, a, b, *pools, commit=0)[:, values]
    assert_same_bits(df.gdn(tiled, *permuted, *pools), expected)


def test_other_forms_of_the_weights(device):
    weights, inputs, pools = layer(device)
    tensors, expected = weights.tensors(), df.gdn(weights, *inputs, *pools, commit=0)

    def error(**changes):
        return relative_error(df.gdn(reweighted(weights, **changes), *inputs, *pools, 0), expected)

    assert error(A_log=None, negative_exp_A_log=-tensors["A_log"].exp()) < 1e-6
    assert error(norm_weight=tensors["norm_weight"] - 1, norm_adds_one=True) < 1e-6
    assert error(conv_weight=tensors["conv_weight"].T.contiguous().T[:, None]) == 0
    assert error(norm_eps=1e-2) > 0.01
    assert error(gate="silu") > 0.1


def test_weights_are_shared_not_copied(device):
    _, inputs, pools = layer(device)
    weights = gdn_weights(SMALL, device, torch.bfloat16)
    before = df.gdn(weights, *inputs, *pools, commit=0)
    norm = weights.tensors()["norm_weight"]
    shared = reweighted(weights, norm_weight=norm)
    norm.share_memory_().mul_(2)  # on the CPU this moves the storage
    assert_same_bits(df.gdn(shared, *inputs, *pools), 2 * before)


def test_the_stages_give_the_fused_bits(device):
    weights, inputs, pools = layer(device, 9, slots=2, dtype=torch.bfloat16)
    (qkv, z, a, b), (state, history) = inputs, clones(pools)
    batch = {"commit": [2, 5], "cu_seqlens": [0, 3, 9], "slots": [1, 0]}
    o = df.gdn_delta(*df.gdn_pre(weights, qkv, a, b, history, **batch), state, **batch)
    assert_same_bits(df.gdn_post(weights, o, z), df.gdn(weights, *inputs, *pools, **batch))
    assert_same_bits((state, history), pools)


def test_the_delta_rule_takes_raw_features(device):
    weights, (qkv, _, a, b), (state, history) = layer(device)
    q, k, v, decay_factor, beta = features = df.gdn_pre(weights, qkv, a, b, history)
    expected = df.gdn_delta(*features, state, commit=0)
    raw = {"log_decay": decay_factor.log(), "normalize_qk": True, "q_scale": 32**-0.5}
    assert relative_error(df.gdn_delta(50 * q, 9 * k, v, None, beta, state, **raw), expected) < 1e-5


def test_calls_from_several_threads(device):
    weights = gdn_weights(HEADLINE, device)

    def run(seed):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.StreamContext(stream) if stream else torch.no_grad():
            inputs, pools = gdn_inputs(HEADLINE, 40, device, seed=seed), gdn_pools(weights)
            return torch.cat([df.gdn(weights, *inputs, *pools) for _ in range(4)]).cpu()

    expected = [run(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(run, range(4))), expected)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads /proc")
def test_the_threads_are_those_of_torch():
    weights, inputs, pools = layer("cpu", 40, shape=HEADLINE)
    default = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        torch.ones(1 << 22).sum()
        threads = set(Path("/proc/self/task").iterdir())
        df.gdn(weights, *inputs, *pools)
        assert set(Path("/proc/self/task").iterdir()) <= threads
    finally:
        torch.set_num_threads(default)


@pytest.mark.parametrize("tokens", [4, 200])
def test_a_captured_call_replays_with_new_slots(cuda, tokens):
    weights, inputs, pools = layer(cuda, tokens, 3, torch.bfloat16, HEADLINE)
    expected_pools, slots, graph = clones(pools), int32([0], cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = df.gdn(weights, *inputs, *pools, slots=slots)
    for slot in (2, 1, 2):
        slots.fill_(slot)
        graph.replay()
        assert_same_bits(y, df.gdn(weights, *inputs, *expected_pools, slots=slots))
    assert_same_bits(pools, expected_pools)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gpu_gives_the_bits_of_the_cpu(cuda, dtype):
    weights, inputs, pools = layer("cpu", 37, dtype=dtype, shape=HEADLINE)
    moved = [tensor.to(cuda) for tensor in (*inputs, *pools)]
    y = df.gdn(gdn_weights(HEADLINE, cuda), *moved, exact=True)
    assert_same_bits(y, df.gdn(weights, *inputs, *pools))
    assert_same_bits(moved[4:], pools)
