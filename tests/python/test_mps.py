"""The route of mps tensors, on the Metal emulator, and the command that checks a device."""

import re

import pytest
import torch

import deltafold as df
import emulated_mps
from deltafold import _golden, _runtime, check
from helpers import SMALL, assert_same_bits, clones
from seeded import gdn_inputs, gdn_pools, gdn_weights

CPU = torch.device("cpu")


@pytest.fixture
def untested_metal(monkeypatch):
    library = emulated_mps.Library()
    library.take_over_cpu(monkeypatch)
    yield library
    library.emulator.emulator_remove_barrier(0)


@pytest.fixture
def metal(untested_metal):
    _runtime.runtime_for(CPU).skip_self_test()
    return untested_metal


def decode_a_token():
    weights = gdn_weights(SMALL)
    return df.gdn(weights, *gdn_inputs(SMALL, 1), *gdn_pools(weights))


def assert_as_on_cpu(monkeypatch, work):
    expected = work()
    library = emulated_mps.Library()
    library.take_over_cpu(monkeypatch)
    _runtime.runtime_for(CPU).skip_self_test()
    assert_same_bits(work(), expected)
    df.check_faults()
    assert library.dispatched


def test_the_pinned_hashes_hold(device):
    assert _golden.wrong_cases(torch.empty(1, device=device).device, _golden.ALL) == []


def test_the_first_call_alone_runs_the_self_test(untested_metal):
    decode_a_token()
    assert {"df_window_128", "df_heads_128", "df_on_slots"} < set(untested_metal.dispatched)
    assert any(name.startswith("df_scan_128") for name in untested_metal.dispatched)
    untested_metal.dispatched.clear()
    decode_a_token()
    assert untested_metal.dispatched == ["df_token_64"]


def test_wrong_bits_are_refused_at_every_call(untested_metal):
    untested_metal.emulator.emulator_remove_barrier(1)
    # The scan's warps then fall out of step, which a GPU would not report.
    untested_metal.expected_error = b"some threads ended while others waited at a barrier"
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"give other bits .*token, window, prompt"):
            decode_a_token()


def test_a_source_that_does_not_compile_is_reported(untested_metal, monkeypatch):
    def refuse(source):
        raise SyntaxError("program_source:1:1: error: no")

    monkeypatch.setattr(torch.mps, "compile_shader", refuse)
    with pytest.raises(RuntimeError, match="does not compile here: program_source:1:1"):
        decode_a_token()


def test_another_simdgroup_size_is_refused(untested_metal):
    untested_metal.simdgroup_size = 64
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"simdgroups of 32 threads.* has 64"):
            decode_a_token()


def test_views_of_shared_storage_reach_the_kernels(monkeypatch):
    """Both pools lie in one page, with different types, and nothing starts at its storage."""

    def work():
        weights = gdn_weights(SMALL)
        state, history = gdn_pools(weights, 4, torch.bfloat16)
        state_bytes = state[0].nbytes
        pages = torch.zeros(4, 4 + state_bytes + history[0].nbytes, dtype=torch.uint8)
        pools = (
            pages[:, 4 : 4 + state_bytes].view(torch.float32).view(state.shape).copy_(state),
            pages[:, 4 + state_bytes :].view(torch.bfloat16).view(history.shape).copy_(history),
        )
        inputs = gdn_inputs(SMALL, 31, dtype=torch.bfloat16)
        fused = torch.cat([inputs[2][:, :1], *inputs], 1)[1:, 1:]
        views = fused.split([tensor.shape[1] for tensor in inputs], 1)
        y = df.gdn(weights, *views, *pools, [2, 0, 20], [0, 3, 5, 28], [3, -1, 1], fresh=[1, 0, 0])
        return y, pages

    assert_as_on_cpu(monkeypatch, work)


def test_the_stages_alone(monkeypatch):
    def work():
        weights = gdn_weights(SMALL)
        qkv, z, a, b = gdn_inputs(SMALL, 19)
        state, history = gdn_pools(weights)
        features = df.gdn_pre(weights, qkv, a, b, history)
        return *features, df.gdn_post(weights, df.gdn_delta(*features, state), z), state, history

    assert_as_on_cpu(monkeypatch, work)


@pytest.mark.parametrize(("size", "window"), [(128, 16), (256, 10)])
def test_windows_that_leave_no_room_for_the_journal(monkeypatch, size, window):
    shape = df.GdnShape(1, 2, size, size)

    def work():
        cache = df.StateCache([gdn_weights(shape)], 1, max_window=window, write_back_after=8)
        outputs = []
        for seed, (tokens, accepted) in enumerate([(window, 3), (2, 2), (window, window), (1, 1)]):
            outputs.append(cache.verify(0, *gdn_inputs(shape, tokens, seed=seed)))
            cache.commit(None, [accepted])
        return *outputs, *cache.export(0, 0)

    assert_as_on_cpu(monkeypatch, work)


def test_a_window_too_large_to_verify_is_refused(metal):
    shape = df.GdnShape(1, 1, 256, 256)
    cache = df.StateCache([gdn_weights(shape)], 1, max_window=11)
    with pytest.raises(RuntimeError, match=r"windows of 11 tokens .* 32768 bytes"):
        cache.verify(0, *gdn_inputs(shape, 11))
    assert metal.dispatched == []


@pytest.mark.parametrize("has_inject", [True, False])
def test_the_mix_runs_in_pytorch_between_the_kernels(monkeypatch, has_inject):
    draws = _golden.Draws(CPU, torch.float32)
    shapes = {"down": (8, 96), "up": (96, 8), "inject": (4, 96)}
    matrices = [draws.uniform(name, 1, *shape) for name, shape in shapes.items()][: 2 + has_inject]

    def work(**options):
        weights = df.ResidualWeights(draws.uniform("norm", 2, 4, 24), *matrices)
        write = draws.uniform("block", 2, 5, 24), draws.uniform("gain", 2, 5, 4)
        return df.residual(weights, streams, *write, **options)

    before = draws.uniform("streams", 2, 5, 4, 24)
    expected_streams = streams = before.clone()
    expected = work()
    emulated_mps.Library().take_over_cpu(monkeypatch)
    streams = before.clone()
    for bad_out in (torch.empty(4, 24), torch.empty(5, 24).double(), streams[:, 0]):
        with pytest.raises((TypeError, ValueError), match="out "):
            work(out=bad_out)
    assert_same_bits(streams, before)
    torch.testing.assert_close(work(), expected)
    assert_same_bits(streams, expected_streams)


def test_a_bad_expert_row_is_reported_and_not_read(metal):
    weights = df.ResidualWeights(torch.ones(2, 16))
    streams = torch.ones(2, 2, 16)
    experts = df.Experts(torch.ones(3, 16), torch.tensor([[2], [2**30]]), torch.ones(2, 1))
    df.residual_write(weights, streams, experts, torch.zeros(2, 2))
    with pytest.raises(ValueError, match="expert"):
        df.check_faults()
    assert streams[:, 0, 0].tolist() == [2, 1]


def test_bad_input_is_refused_as_on_other_devices(metal):
    weights = gdn_weights(SMALL)
    (qkv, z, a, b), pools = gdn_inputs(SMALL, 2), gdn_pools(weights)
    before = clones(pools)
    with pytest.raises(ValueError, match="overlaps"):
        df.gdn(weights, qkv, z, a, b, *pools, out=qkv[:, : SMALL.value_width])
    with pytest.raises(ValueError, match="z is on meta"):
        df.gdn(weights, qkv, z.to("meta"), a, b, *pools)
    assert df.gdn(weights, qkv[:0], z[:0], a[:0], b[:0], *pools).shape == (0, SMALL.value_width)
    assert metal.dispatched == []

    assert not df.gdn(weights, qkv, z, a, b, *pools, slots=[1]).any()
    with pytest.raises(ValueError, match=r"in an earlier call.*slot is outside the pool"):
        df.check_faults()
    df.check_faults()
    assert_same_bits(pools, before)


def test_the_command_reaches_every_kernel_and_prints_times(untested_metal, capsys):
    assert check.main(["--device", "cpu", "--layers", "1", "--prompt", "17"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("same bits") == len(_golden.ALL)
    assert re.search(r"^verify 8 +\d+\.\d$", printed, re.MULTILINE)
    source = (emulated_mps.BUILD / "deltafold.metal").read_text()
    assert set(untested_metal.dispatched) == set(re.findall(r"\bX\((df_\w+),", source))


def test_the_command_names_the_cases_that_differ(monkeypatch, capsys):
    monkeypatch.setitem(_golden.ALL, "window", _golden.ALL["window"]._replace(pinned="0"))
    assert check.main(["--device", "cpu"]) == 1
    assert re.findall(r"^(\w+) +DIFFERS", capsys.readouterr().out, re.MULTILINE) == ["window"]


def test_the_command_refuses_a_missing_device(capsys):
    with pytest.raises(SystemExit):
        check.main(["--device", "abacus"])
    assert "PyTorch cannot use abacus here" in capsys.readouterr().err
