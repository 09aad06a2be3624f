import pytest
import torch

import deltafold as df
from helpers import DTYPES, assert_same_bits, refused_index
from residual_peer import gains_of, stock_mixer, stock_write, weights_of
from seeded import relative_error

N, D = 4, 192
SMALL = (N, D, 64)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def inputs(tokens, device, dtype=torch.float32, shape=SMALL):
    """Streams, block and inject."""
    count, width, _ = shape
    sizes = ((tokens, count, width), (tokens, width), (tokens, count))
    return [(3 * torch.randn(size)).to(device, dtype) for size in sizes]


def small_weights(device, dtype=torch.float32):
    return weights_of(stock_mixer(device, dtype, SMALL))


def random_experts(tokens, device, top_k=3):
    rows = torch.randint(-1, 11, (tokens, top_k))
    return df.Experts(
        *(x.to(device) for x in (torch.randn(11, D), rows, torch.rand(tokens, top_k)))
    )


@pytest.mark.parametrize("tokens", [1, 4, 40])
def test_the_headline_shape_agrees_with_transformers(device, tokens):
    shape = (4, 2560, 320)
    mixer = stock_mixer(device, torch.float32, shape)
    streams, block, inject = inputs(tokens, device, shape=shape)
    want, written, gains = mixer(stock_write(streams, block, gains_of(inject)))
    mixed, next_inject = df.residual(weights_of(mixer), streams, block, inject)
    assert relative_error(streams.flatten(1), written) < 1e-6
    assert relative_error(mixed, want) < 1e-5
    assert relative_error(gains_of(next_inject), gains) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [3, 200])
def test_16_bit_results_are_no_further_from_f32_than_transformers(device, dtype, tokens):
    mixer = stock_mixer(device, dtype, SMALL)
    streams, *_ = inputs(tokens, device, dtype)
    ours, _ = df.residual(weights_of(mixer), streams)
    stock = mixer(streams.flatten(1))[0]
    exact = mixer.float()(streams.flatten(1).float())[0]
    assert ours.dtype == dtype
    assert relative_error(ours, exact) <= relative_error(stock, exact)


@pytest.mark.parametrize("size", [0.0, 1e-5, 1e15])
def test_extreme_streams_agree_with_transformers(device, size):
    mixer = stock_mixer(device, torch.float32, SMALL, last=True)
    streams = size * inputs(5, device)[0]
    mixed, next_inject = df.residual(weights_of(mixer), streams)
    assert next_inject is None
    torch.testing.assert_close(mixed, mixer(streams.flatten(1)), atol=2e-5, rtol=1e-4)


def test_the_partial_forms_make_up_the_whole(device):
    mixer = stock_mixer(device, torch.float32, SMALL)
    weights = df.ResidualWeights(1 + mixer.hc_norm.weight.view(N, D))
    streams, block, inject = inputs(6, device)
    whole, written = streams.clone(), streams.clone()
    want, _ = df.residual(weights_of(mixer), whole, block, inject)
    df.residual_write(weights, written, block, inject)
    xn = df.residual_norm(weights, streams, block, inject)
    assert_same_bits([streams, written], [whole, whole])
    hidden = torch.nn.functional.silu(mixer.input_mix_weight_down(xn) / N)
    mixed = df.residual_gate(weights, mixer.input_mix_weight_up(hidden), xn)
    assert relative_error(mixed, want) < 1e-5


@pytest.mark.parametrize("combines", [False, True])
def test_a_fold_has_the_bits_of_the_torch_operations(device, combines):
    weights = small_weights(device)
    streams, block, inject = inputs(7, device)
    shared, gate = torch.randn_like(block), torch.randn(7, 1, device=device)
    routed = block
    if combines:
        block = random_experts(7, device)
        routed = torch.zeros_like(routed)
        for rows, weight in zip(block.expert_rows.T, block.weights.T, strict=True):
            routed += torch.where(rows[:, None] >= 0, weight[:, None] * block.outputs[rows], 0)
    one_stream = df.ResidualWeights(torch.ones(1, D, device=device))
    gated = df.residual_gate(one_stream, gate.expand(7, D), shared)
    separate = streams.clone()
    want = df.residual_norm(weights, separate, routed + gated, inject)
    xn = df.residual_norm(weights, streams, block, inject, shared=shared, shared_gate=gate)
    assert_same_bits([streams, xn], [separate, want])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", [(1, 0, 2), (2, 1, 0)])
def test_permuted_tensors_give_the_same_bits(device, dtype, order):
    weights = small_weights(device, dtype)
    streams, block, inject = inputs(5, device, dtype)
    permuted = streams.permute(order).contiguous().permute(order)
    got = df.residual(weights, permuted, block.T.contiguous().T, inject.T.contiguous().T)
    want = df.residual(weights, streams, block, inject)
    assert_same_bits([permuted, *got], [streams, *want])


def test_expanded_streams_can_be_read_but_not_written(device):
    weights = small_weights(device)
    _, block, inject = inputs(5, device)
    expanded = block[:, None].expand(5, N, D)
    assert_same_bits(df.residual(weights, expanded), df.residual(weights, expanded.contiguous()))
    with pytest.raises(ValueError, match="streams"):
        df.residual(weights, expanded, block.clone(), inject)


def test_out_chooses_the_type_and_no_tokens_is_fine(device):
    weights = small_weights(device)
    streams, *_ = inputs(5, device)
    out = torch.empty(5, N * D, dtype=torch.float16, device=device)
    assert df.residual_norm(weights, streams, out=out) is out
    assert_same_bits(out, df.residual_norm(weights, streams).half())
    mixed, next_inject = df.residual(weights, *inputs(0, device))
    assert (mixed.shape, next_inject.shape) == ((0, D), (0, N))


@pytest.mark.parametrize("row", [11, -2, 2**32])
def test_an_expert_row_out_of_range_is_an_error(device, row):
    weights, experts = small_weights(device), random_experts(1, device)
    streams, _, inject = inputs(1, device)
    experts.expert_rows[0, 1] = row
    before = streams.clone()
    with refused_index("expert_rows"):
        df.residual(weights, streams, experts, inject)
    assert_same_bits(streams, before)


def test_bad_arguments_are_named_and_change_nothing():
    weights, experts = small_weights("cpu"), random_experts(3, "cpu")
    streams, block, inject = inputs(3, "cpu")
    before = streams.clone()
    good = {"weights": weights, "streams": streams, "block": block, "inject": inject}
    for change, error, word in [
        ({"inject": None}, ValueError, "inject"),
        ({"block": block[:2]}, ValueError, "block"),
        ({"block": streams[:, 0]}, ValueError, "overlaps"),
        ({"block": block.double()}, TypeError, "block"),
        ({"block": block.clone().requires_grad_()}, RuntimeError, "gradients"),
        ({"block": experts._replace(expert_rows=experts.expert_rows[:2])}, ValueError, "rows"),
        ({"block": experts._replace(expert_rows=experts.weights)}, TypeError, "integers"),
        ({"shared": block}, ValueError, "shared_gate"),
        ({"streams": streams.flatten(1)}, ValueError, "streams"),
        ({"out": torch.empty(3, D + 1)}, ValueError, "out"),
        ({"weights": df.ResidualWeights(torch.ones(N, D))}, ValueError, "down"),
    ]:
        with pytest.raises(error, match=word):
            df.residual(**{**good, **change})
    assert_same_bits(streams, before)


def test_bad_weights_are_named():
    norm, down = torch.ones(N, D), torch.ones(8, N * D)
    for arguments, word in [
        ((norm.flatten(),), "norm_weight"),
        ((torch.ones(9, D),), "streams"),
        ((norm, down), "up"),
        ((norm, down, down), "up"),
        ((norm, down[:0], down.T[:, :0]), "rank"),
        ((norm, down, down.T, down), "inject"),
    ]:
        with pytest.raises(ValueError, match=word):
            df.ResidualWeights(*arguments)


@pytest.mark.parametrize("tokens", [4, 2048])
def test_a_chain_of_headline_calls_replays_in_a_graph(cuda, tokens):
    shape = (4, 2560, 320)
    mixer = stock_mixer(cuda, torch.bfloat16, shape)
    weights = weights_of(mixer)
    start, *write = inputs(tokens, cuda, torch.bfloat16, shape)

    def chain(streams):
        results = write
        for _ in range(4):
            results = df.residual(weights, streams, *results)
        return [streams, *results]

    want, streams = chain(start.clone()), start.clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(streams)
    for _ in range(20):
        streams.copy_(start)
        graph.replay()
        assert all(map(torch.equal, got, want))
    exact = mixer.float()(streams.flatten(1).float())[0]
    assert max(map(relative_error, got[1], exact)) < 2**-7
