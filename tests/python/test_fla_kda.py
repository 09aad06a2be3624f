"""FLA's two KDA functions, against its own reference code and its Triton kernel."""

import ast
import os
from importlib.metadata import distribution
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

import deltafold as df
from helpers import assert_same_bits
from seeded import real_gates
from test_fla import BOUNDS, arguments, assert_close

both = pytest.mark.parametrize("function", [df.chunk_kda, df.fused_recurrent_kda])


def from_fla(file, name):
    """The function alone, since importing FLA needs Triton."""
    source = distribution("fla-core").locate_file(f"fla/ops/kda/{file}.py").read_text()
    (node,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == name)
    exec(ast.unparse(node), scope := {"torch": torch, "F": functional})
    return scope[name]


naive = from_fla("naive", "naive_recurrent_kda")
softplus_gate = from_fla("gate", "naive_kda_gate")
bounded_gate = from_fla("gate", "naive_kda_lowerbound_gate")


def kda_arguments(device, *sizes, **options):
    given = arguments(device, *sizes, **options)
    shape = (*given["g"].shape, given["k"].shape[3])
    return given | {"g": -(torch.rand(shape) ** 4).to(device)}


def reference(v, **given):
    return naive(v=v.float(), **given, output_final_state=True)


def gate_options(given):
    """By name: what to pass, and the plain arguments that mean the same."""
    raw, logits = torch.randn_like(given["g"]), torch.randn_like(given["beta"])
    rates = real_gates(raw[0, 0].numel(), torch.Generator().manual_seed(1))
    a_log, dt_bias = rates[0][:6].to(raw.device), rates[1].to(raw.device)
    bare = {"g": raw, "use_gate_in_kernel": True}
    gate = bare | {"A_log": a_log.view(1, 1, 6, 1), "dt_bias": dt_bias}
    logit = {"beta": logits, "use_beta_sigmoid_in_kernel": True}
    unscaled = {"q": 4 * given["q"], "k": 8 * given["k"], "use_qk_l2norm_in_kernel": True}
    return {
        "scale": ({"scale": 0.7}, {"scale": 0.7}),
        "l2norm": (unscaled, {}),
        "no rates": (bare, {"g": softplus_gate(raw)}),
        "gate": (gate, {"g": softplus_gate(raw, a_log, dt_bias)}),
        "bound": (gate | {"lower_bound": -3.0}, {"g": bounded_gate(raw, a_log, dt_bias, -3.0)}),
        "unused rates": ({"A_log": a_log, "dt_bias": dt_bias, "lower_bound": -3.0}, {}),
        "sigmoid": (logit, {"beta": logits.sigmoid()}),
        "negative": (logit | {"allow_neg_eigval": True}, {"beta": 2 * logits.sigmoid()}),
    }


@both
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize(("length", "sizes"), [(1, (128, 128)), (70, (32, 48)), (4, (60, 100))])
def test_both_layouts_match_fla(device, function, dtype, length, sizes):
    given = kda_arguments(device, 2, length, *sizes, dtype)
    o, state = reference(**given)
    assert_close(function(**given, output_final_state=True), (o, state), dtype)
    given["initial_state"] = given["initial_state"].mT.contiguous()
    result = function(**given, output_final_state=True, state_v_first=True)
    assert_close(result, (o, state.mT), dtype)


@both
@pytest.mark.parametrize("sizes", [(32, 48), (7, 9), (20, 272)])
def test_each_option(device, function, sizes):
    given = kda_arguments(device, 2, 19, *sizes)
    for passed, meaning in gate_options(given).values():
        result = function(**given | passed, output_final_state=True)
        assert_close(result, reference(**given | meaning))


@pytest.mark.parametrize("sizes", [(128, 128), (20, 272)])
def test_each_option_on_tensor_cores(cuda, sizes):
    given = kda_arguments(cuda, 2, 150, *sizes, torch.float16)
    for passed, meaning in gate_options(given).values():
        result = df.chunk_kda(**given | passed, output_final_state=True)
        assert_close(result, reference(**given | meaning), torch.float16)
        assert not torch.equal(result[0], df.fused_recurrent_kda(**given | passed)[0])


@both
def test_packed_sequences_have_the_bits_of_each_alone(device, function):
    given, bounds = kda_arguments(device, 1, 90, 20, count=4), [0, 70, 70, 71, 90]
    initial, options = given.pop("initial_state"), {"output_final_state": True}
    parts = [
        function(**{n: x[:, begin:end] for n, x in given.items()}, initial_state=state, **options)
        for (begin, end), state in zip(pairwise(bounds), initial.split(1), strict=True)
    ]
    cu_seqlens = torch.tensor(bounds, device=device)
    result = function(**given, initial_state=initial, cu_seqlens=cu_seqlens, **options)
    assert_same_bits(
        result, (torch.cat([x[0] for x in parts], 1), torch.cat([x[1] for x in parts]))
    )


def test_a_compiled_call_with_hints_has_the_same_bits(device):
    given = kda_arguments(device, 2, 5, 20)
    given |= gate_options(given)["bound"][0] | {"output_final_state": True}
    torch.compiler.reset()
    compiled = torch.compile(df.chunk_kda, backend="eager", fullgraph=True)
    assert_same_bits(
        compiled(**given, safe_gate=True, chunk_size=32), df.fused_recurrent_kda(**given)
    )


@pytest.mark.parametrize(
    ("change", "error", "match"),
    [
        ({"cp_context": object()}, NotImplementedError, "cp_context"),
        ({"return_intermediate_states": True}, NotImplementedError, "intermediate"),
        ({"beta": torch.zeros(2, 19, 6, 48)}, NotImplementedError, "beta"),
        ({"ssm_state_indices": None}, TypeError, "ssm_state_indices"),
        ({"chunk_size": 16}, ValueError, "chunk_size"),
        ({"g": torch.zeros(2, 19, 6)}, ValueError, "g must"),
        ({"g": torch.zeros(2, 19, 6, 48)}, ValueError, r"g must .* \[B, T, HV, K\]"),
        ({"allow_neg_eigval": True}, ValueError, "allow_neg_eigval"),
        ({"safe_gate": True}, ValueError, "lower_bound"),
        ({"lower_bound": 0.0}, ValueError, "lower_bound"),
        ({"dt_bias": torch.zeros(6)}, ValueError, "dt_bias must have 192"),
    ],
)
def test_what_is_unsupported_or_wrong_raises(change, error, match):
    with pytest.raises(error, match=match):
        df.chunk_kda(**kda_arguments("cpu") | change, use_gate_in_kernel=True)


def test_the_triton_kernel_agrees(device):
    if device == "cpu" and "TRITON_INTERPRET" not in os.environ:
        pytest.skip("needs TRITON_INTERPRET=1")
    from fla.ops import kda

    given = kda_arguments(device, 1, 3, 20, 8) | {"output_final_state": True}
    for passed, _ in gate_options(given).values():
        expected = kda.fused_recurrent_kda(**given | passed)
        assert_close(df.fused_recurrent_kda(**given | passed), expected)
