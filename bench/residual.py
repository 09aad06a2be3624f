"""The gated residual beside its peers: headline shape, µs a call.

On CUDA the peer is torch.compile of transformers' code, in CUDA graphs. On the CPU it is
transformers for the mix, and for write + norm plain sweeps of the same bytes by torch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import deltafold as df
from deltafold import _native
from deltafold._runtime import runtime_for
from harness import Row, graph_timer, host_timer, medians, parser_for, report, require_agreement
from residual_peer import TOP_K, gains_of, stock_mixer, stock_write, weights_of

MOST_LAYERS = 16  # 210 MB of bf16 weights


class Case(NamedTuple):
    write: str  # "block", or a fold: "moe" or "combine"
    tokens: int
    mixes: bool = True  # or else the call ends with the norm
    streams_type: torch.dtype | None = None  # if not that of the weights
    gap: int = 0  # elements after each row of the streams and of the block


CASES = {
    "norm2048": Case("block", 2048, mixes=False),
    **{f"{fold}2048": Case(fold, 2048, mixes=False) for fold in ("moe", "combine")},
    **{f"mix{tokens}": Case("block", tokens) for tokens in (1, 2, 4, 16, 32, 64, 128, 256, 2048)},
}


def stock_call(
    mixes: bool, mixer: Any, streams: Tensor, gains: Tensor, write: dict[str, Any]
) -> Any:
    """Gives the new streams, then xn or the mixer's results."""
    block = write["block"]
    if isinstance(block, df.Experts):
        block = (block.outputs[block.expert_rows] * block.weights.unsqueeze(-1)).sum(1)
    if "shared" in write:
        block = block + torch.sigmoid(write["shared_gate"]) * write["shared"]
    written = stock_write(streams, block, gains).to(streams.dtype)
    read = written.to(gains.dtype)
    if not mixes:
        return written, mixer.hc_norm(read)
    mixed, _, next_gains = mixer(read)
    return written, mixed, next_gains


class Layer:
    def __init__(self, case: Case, mixer: Any) -> None:
        self.case, self.mixer, self.weights = case, mixer, weights_of(mixer)
        like, tokens = mixer.hc_norm.weight, case.tokens
        count, width = self.weights.streams, self.weights.width

        def random(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
            return torch.empty(shape, dtype=dtype or like.dtype, device=like.device).uniform_(-2, 2)

        self.streams = random(tokens, count, width + case.gap, dtype=case.streams_type)[..., :width]
        self.inject = random(tokens, count)
        self.gains = gains_of(self.inject)
        self.out = random(tokens, width if case.mixes else count * width)
        self.write: dict[str, Any] = {"block": random(tokens, width + case.gap)[:, :width]}
        if case.write != "block":
            self.write.update(shared=random(tokens, width), shared_gate=random(tokens, 1))
        if case.write == "combine":
            rows = torch.randperm(tokens * TOP_K, device=like.device).view(tokens, TOP_K).int()
            outputs = random(tokens * TOP_K, width)
            self.write["block"] = df.Experts(outputs, rows, random(tokens, TOP_K) / TOP_K)

    def ours(self) -> None:
        call = df.residual if self.case.mixes else df.residual_norm
        call(self.weights, self.streams, inject=self.inject, out=self.out, **self.write)

    def peer(self, call: Callable[..., Any]) -> Any:
        return call(self.case.mixes, self.mixer, self.streams, self.gains, self.write)

    def sweep(self) -> None:
        """Reads and writes the bytes of write + norm, each once, with next to no arithmetic."""
        block = self.write["block"]
        self.streams.neg_()
        self.out.fill_(1)
        (block.outputs if isinstance(block, df.Experts) else block).max()
        if "shared" in self.write:
            self.write["shared"].max()


def layers_for(case: Case, mixers: list[Any]) -> list[Layer]:
    """Enough that weights, or a prompt's tensors, pass through the caches."""
    is_cuda = mixers[0].hc_norm.weight.is_cuda
    count = MOST_LAYERS if case.tokens <= 256 else 4 if is_cuda else 1
    return [Layer(case, mixer) for mixer in mixers[:count]]


def each(layers: list[Layer], step: Callable[[Layer], object]) -> Callable[[], object]:
    # Keeping the results keeps a peer from writing them all to one block in the cache.
    return lambda: [step(layer) for layer in layers]


def check(layer: Layer, call: Callable[..., Any]) -> None:
    streams, result, *_ = layer.peer(call)
    layer.ours()
    require_agreement("the peer's streams", streams, layer.streams, 0.02)
    require_agreement("the peer's result", result, layer.out, 0.02)


def measure_cuda(case: Case, mixers: list[Any], rounds: int) -> Row:
    layers = layers_for(case, mixers)
    torch.compiler.reset()
    compiled = torch.compile(stock_call, dynamic=False, fullgraph=True)
    check(layers[0], compiled)
    timers = {"deltafold": graph_timer(each(layers, Layer.ours), len(layers))}
    runtime = runtime_for(layers[0].streams.device)
    runtime.switches = _native.DF_NO_DEPENDENT_LAUNCH
    timers["no overlap"] = graph_timer(each(layers, Layer.ours), len(layers))
    runtime.switches = 0
    peer = each(layers, partial(Layer.peer, call=compiled))
    timers["torch.compile"] = graph_timer(peer, len(layers))
    times = medians(timers, rounds)
    return {**times, "speed-up": times["torch.compile"] / times["deltafold"]}


def measure_cpu(case: Case, mixers: list[Any], rounds: int) -> Row:
    layers = layers_for(case, mixers)
    check(layers[0], stock_call)
    name = "transformers" if case.mixes else "sweep"
    peer = partial(Layer.peer, call=stock_call) if case.mixes else Layer.sweep
    steps = {"deltafold": Layer.ours, name: peer}
    timers = {key: host_timer(each(layers, step), len(layers)) for key, step in steps.items()}
    times = medians(timers, rounds)
    return {**times, "speed-up": times[name] / times["deltafold"]}


def main() -> None:
    parser = parser_for(__doc__, CASES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    torch.set_grad_enabled(False)
    dtype = getattr(torch, options.dtype)
    mixers = [stock_mixer(options.device, dtype) for _ in range(MOST_LAYERS)]
    measure = measure_cuda if options.device == "cuda" else measure_cpu
    rows = [{"case": name, **measure(CASES[name], mixers, options.rounds)} for name in options.rows]
    report(f"Gated residual, {options.dtype}, µs a call", options.device, rows, options.json)


if __name__ == "__main__":
    main()
