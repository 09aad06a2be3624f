"""Chunked prefill beside FLA: time over head counts and prompt lengths, and error against float64.

The rows of the headline shape, batches included, are in cuda_gdn.py.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import deltafold as df
import deltafold.fla
from cuda_case import rotation
from harness import (
    Row,
    add_compile_jobs,
    graph_timer,
    medians,
    parser_for,
    prepare_peer_quickly,
    report,
    require_agreement,
)
from seeded import gdn_inputs, gdn_pools, gdn_weights, relative_error

HEADS = {"16/48": (16, 48), "16/32": (16, 32), "16/16": (16, 16), "4/12": (4, 12)}
LENGTHS = (128, 512, 2048, 8192, 32768)
ERROR_HEADS = "4/12"
ERROR_TYPES = (torch.bfloat16, torch.float16)
LONG_PROMPT = 128_000


class Prompt:
    def __init__(self, heads: str, tokens: int, dtype: torch.dtype, seed: int = 0) -> None:
        shape = df.GdnShape(*HEADS[heads], key_size=128, value_size=128)
        self.weights = gdn_weights(shape, "cuda", dtype, seed=seed)
        self.inputs = gdn_inputs(shape, tokens, "cuda", dtype, seed)
        self.state, self.history = gdn_pools(self.weights, 1, dtype, seed)

    def __call__(self) -> Tensor:
        return df.gdn(self.weights, *self.inputs, self.state, self.history)

    def peer(self) -> Any:
        import fla_peer

        pools = (self.state, self.history)
        return fla_peer.Layer(self.weights, self.inputs, *pools, commit=True, chunked=True)


def recurrence(function: Callable[..., Any], peer: Any) -> tuple[Tensor, Tensor]:
    """FLA's chunked function or ours, on the convolved inputs of a peer's layer."""
    o, state = function(
        *peer.features,
        g=peer.a,
        beta=peer.b,
        A_log=peer.tensors["A_log"],
        dt_bias=peer.tensors["dt_bias"],
        initial_state=peer.state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
    )
    return o, state.mT


def time_row(heads: str, tokens: int) -> Row:
    layers = min(max(16384 // tokens, 2), 36)
    prompts = [Prompt(heads, tokens, torch.bfloat16, seed) for seed in range(layers)]
    peers = [prompt.peer() for prompt in prompts]
    require_agreement("FLA's output", peers[0](), prompts[0](), 0.02)
    ours_alone = partial(recurrence, deltafold.fla.chunk_gated_delta_rule)
    calls: dict[str, Sequence[Callable[[], object]]] = {
        "deltafold": prompts,
        "FLA": peers,
        "our recurrence": [partial(ours_alone, peer) for peer in peers],
        "its recurrence": [peer.recurrence for peer in peers],
    }

    times = medians({name: graph_timer(rotation(c), layers) for name, c in calls.items()}, 7)
    return {"case": f"{heads} x {tokens}", **times, "speed-up": times["FLA"] / times["deltafold"]}


def float64_recurrence(features: Sequence[Tensor], prompt: Prompt) -> tuple[Tensor, Tensor]:
    """o and the last state, from q, k and v as [T, heads, size]."""
    weights = {name: tensor.double() for name, tensor in prompt.weights.tensors().items()}
    a, b = (x.double() for x in prompt.inputs[2:])
    decay = (-weights["A_log"].exp() * functional.softplus(a + weights["dt_bias"])).exp()
    q, k, v = (x.double().repeat_interleave(a.shape[1] // x.shape[1], 1) for x in features)
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    state, outputs = prompt.state[0].double(), []
    for q_t, k_t, v_t, g, beta in zip(q, k, v, decay, b.sigmoid(), strict=True):
        state = g[:, None, None] * state
        delta = beta[:, None, None] * (v_t[..., None] - state @ k_t[..., None])
        state = state + delta * k_t[:, None]
        outputs.append(state @ q_t[..., None])
    return torch.stack(outputs)[..., 0] / math.sqrt(q.shape[-1]), state


def float64_layer(prompt: Prompt) -> Tensor:
    shape, weights = prompt.weights.shape, prompt.weights.tensors()
    qkv, z = prompt.inputs[:2]
    taps = torch.cat([prompt.history[0], qkv]).double().unfold(0, 4, 1)
    x = functional.silu((taps * weights["conv_weight"]).sum(-1))
    parts = x.split([shape.key_width, shape.key_width, shape.value_width], dim=1)
    o, _ = float64_recurrence([part.unflatten(1, (-1, 128)) for part in parts], prompt)
    normed = o * (o.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weights["norm_weight"]
    return normed * z.double().view_as(o).sigmoid()


def set_decay_input(prompt: Prompt, value: float) -> None:
    """Makes a + dt_bias this value, with exp(A_log) = 1."""
    prompt.weights.tensors()["A_log"].zero_()
    prompt.weights.tensors()["dt_bias"].zero_()
    prompt.inputs[2].fill_(value)


def repeat_one_key(prompt: Prompt) -> None:
    set_decay_input(prompt, math.log(math.expm1(0.001)))
    qkv, _, _, b = prompt.inputs
    b.fill_(math.log(0.835 / 0.165))
    keys = qkv[:, prompt.weights.shape.key_width : 2 * prompt.weights.shape.key_width]
    keys.copy_(keys[:1].clone())


HARD_INPUTS: dict[str, Callable[[Prompt], None]] = {
    "real gates": lambda _: None,
    "one key repeated": repeat_one_key,
    "decay 1e-11": partial(set_decay_input, value=25.3),
    "a + dt_bias 100": partial(set_decay_input, value=100),
    "a + dt_bias -100": partial(set_decay_input, value=-100),
}


def error_rows() -> Iterator[Row]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    functions = {"ours": deltafold.fla.chunk_gated_delta_rule, "FLA": chunk_gated_delta_rule}
    for dtype in ERROR_TYPES:
        for name, change in HARD_INPUTS.items():
            prompt = Prompt(ERROR_HEADS, 1024, dtype)
            change(prompt)
            peer, y = prompt.peer(), float64_layer(prompt)
            wanted = float64_recurrence([x[0] for x in peer.features], prompt)
            results = {who: recurrence(function, peer) for who, function in functions.items()}
            pairs = {"y ours": (prompt(), y), "y FLA": (peer(), y)}
            for index, tensor in enumerate(("o", "state")):
                pairs |= {
                    f"{tensor} {who}": (r[index], wanted[index]) for who, r in results.items()
                }
            errors = {k: 1e4 * relative_error(a.reshape(b.shape), b) for k, (a, b) in pairs.items()}
            yield {"case": f"{name}, {str(dtype).removeprefix('torch.')}", **errors}


def repeat_tokens(prompt: Prompt, period: int) -> None:
    qkv = prompt.inputs[0]
    qkv.copy_(qkv[torch.arange(len(qkv), device=qkv.device) % period])


def long_rows() -> Iterator[Row]:
    """The slowest heads of trained models. The reference is the exact path, in float32."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    for period in (LONG_PROMPT, 1000, 100, 10):
        prompt = Prompt(ERROR_HEADS, LONG_PROMPT, torch.bfloat16)
        prompt.weights.tensors()["A_log"].fill_(math.log(0.004))
        prompt.weights.tensors()["dt_bias"].fill_(-9)
        repeat_tokens(prompt, period)
        state = prompt.state.clone()
        qkv, z, a, b = (x.float() for x in prompt.inputs)
        y = df.gdn(prompt.weights, qkv, z, a, b, state, prompt.history.float(), exact=True)
        peer = prompt.peer()
        errors = {
            "y ours": relative_error(prompt(), y),
            "y FLA": relative_error(peer().view_as(y), y),
            "state ours": relative_error(prompt.state, state),
            "state FLA": relative_error(recurrence(chunk_gated_delta_rule, peer)[1], state),
        }
        yield {"case": f"{period} distinct tokens", **{k: 1e4 * x for k, x in errors.items()}}


def compile_peer(rows: Sequence[str], share: int, shares: int) -> None:
    import fla_peer

    kinds = {(heads, torch.bfloat16) for heads in rows if heads in HEADS}
    kinds |= {(ERROR_HEADS, dtype) for dtype in ERROR_TYPES if "errors" in rows}
    kinds |= {(ERROR_HEADS, torch.bfloat16)} if "long" in rows else set()
    prompts = [Prompt(heads, 2048, dtype) for heads, dtype in kinds]
    fla_peer.compile_share(lambda: [prompt.peer()() for prompt in prompts], share, shares)


def main() -> None:
    parser = parser_for(__doc__, ["errors", "long", *HEADS])
    add_compile_jobs(parser)
    options = parser.parse_args()
    if jobs := options.compile_jobs:
        prepare_peer_quickly(compile_peer, [(options.rows, job, jobs) for job in range(jobs)], jobs)
    with torch.inference_mode():
        if "errors" in options.rows:
            title = "Relative L2 error in 1e-4: y of the layer, o and state of the recurrence alone"
            report(title, "cuda", list(error_rows()), options.json)
        if "long" in options.rows:
            title = f"Relative L2 error in 1e-4, over {LONG_PROMPT} bf16 tokens of slow heads"
            report(title, "cuda", list(long_rows()), options.json)
        for heads in (row for row in options.rows if row in HEADS):
            rows = [time_row(heads, tokens) for tokens in LENGTHS]
            report(f"Chunked prefill, {heads} heads, bf16, µs", "cuda", rows, options.json)
    df.check_faults()


if __name__ == "__main__":
    main()
