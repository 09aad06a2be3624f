"""The gated residual on CUDA outside its tuned cases: lengths, types, folds, shapes and strides.

The peers are transformers' code as it is, and under torch.compile with the length left open.
Everything runs in CUDA graphs. Each row names what differs from the headline shape in bf16.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from harness import Row, graph_timer, medians, parser_for, report
from residual import MOST_LAYERS, Case, Layer, check, each, stock_call
from residual_peer import RANK, STREAMS, WIDTH, stock_mixer

ROTATED_BYTES = 200e6  # four times the L2 cache
FEW_LENGTHS = (4, 16, 64, 256, 2048)
MANY_LENGTHS = (1, 2, 4, 8, 9, 16, 17, 32, 33, 64, 65, 128, 193, 256, 257, 512, 777, 1024)
LONG_LENGTHS = (1409, 2048, 2049, 4096, 20480, 32768)


class Variant(NamedTuple):
    case: Case = Case("block", 0)
    weights_type: torch.dtype = torch.bfloat16  # also of the block, xn and the results
    shape: tuple[int, int, int] = (STREAMS, WIDTH, RANK)
    lengths: Sequence[int] = FEW_LENGTHS


NORM = Case("block", 0, mixes=False)
VARIANTS = {
    "bf16": Variant(lengths=MANY_LENGTHS + LONG_LENGTHS),
    "f16": Variant(weights_type=torch.float16),
    "f32": Variant(weights_type=torch.float32),
    "f32-streams": Variant(Case("block", 0, streams_type=torch.float32)),
    "moe": Variant(Case("moe", 0)),
    "combine": Variant(Case("combine", 0)),
    "2x4096r128": Variant(shape=(2, 4096, 128)),
    "8x1024r256": Variant(shape=(8, 1024, 256)),
    "4x4096r512": Variant(shape=(4, 4096, 512)),
    "4x2560r1024": Variant(shape=(4, 2560, 1024)),
    "3x2000r100": Variant(shape=(3, 2000, 100)),
    "3x2001r100": Variant(shape=(3, 2001, 100)),
    "gaps": Variant(Case("block", 0, gap=64)),
    "unaligned": Variant(Case("block", 0, gap=1)),
    "norm": Variant(NORM, lengths=(*FEW_LENGTHS, 20480)),
    "norm-f16": Variant(NORM, torch.float16),
    "norm-f32": Variant(NORM, torch.float32),
    "norm-f32-streams": Variant(NORM._replace(streams_type=torch.float32)),
    "norm-combine": Variant(NORM._replace(write="combine")),
    "norm-4x7168": Variant(NORM, shape=(4, 7168, RANK)),
    "norm-unaligned": Variant(NORM._replace(gap=1)),
}


def measure(layers: list[Layer], peers: dict[str, Callable[..., Any]], rounds: int) -> Row:
    timers = {"deltafold": graph_timer(each(layers, Layer.ours), len(layers))}
    for name, call in peers.items():
        check(layers[0], call)
        timers[name] = graph_timer(each(layers, partial(Layer.peer, call=call)), len(layers))
    times = medians(timers, rounds)
    row: Row = {**times, "ns a token": 1e3 * times["deltafold"] / layers[0].case.tokens}
    if peers:
        row["speed-up"] = min(times[name] for name in peers) / times["deltafold"]
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    layers[0].ours()
    return {**row, "workspace MB": (torch.cuda.max_memory_allocated() - before) / 1e6}


def compiled_peer(variant: Variant, mixer: Any) -> Callable[..., Any]:
    """Compiled once for all lengths but 1, and tuned for 255."""
    torch.compiler.reset()
    compiled = torch.compile(stock_call, fullgraph=True)
    layer = Layer(variant.case._replace(tokens=255), mixer)
    for value in (layer.streams, layer.gains, *layer.write.values()):
        for tensor in value if isinstance(value, tuple) else (value,):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    layer.peer(compiled)
    return compiled


def sweep(name: str, lengths: Sequence[int], has_peers: bool, rounds: int) -> Iterator[Row]:
    variant = VARIANTS[name]
    mixers = [stock_mixer("cuda", variant.weights_type, variant.shape) for _ in range(MOST_LAYERS)]
    peers = (
        {"eager": stock_call, "compiled": compiled_peer(variant, mixers[0])} if has_peers else {}
    )
    for tokens in lengths or variant.lengths:
        count = max(2, round(ROTATED_BYTES / (tokens * mixers[0].hc_norm.weight.nbytes)))
        layers = [Layer(variant.case._replace(tokens=tokens), mixer) for mixer in mixers[:count]]
        yield {"case": name, "tokens": str(tokens), **measure(layers, peers, rounds)}


def main() -> None:
    parser = parser_for(__doc__, VARIANTS)
    parser.add_argument("--tokens", type=int, nargs="+", default=[], help="for every row")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    torch.set_grad_enabled(False)
    rows = [
        row
        for name in options.rows
        for row in sweep(name, options.tokens, not options.no_peer, options.rounds)
    ]
    report("Gated residual, µs a call", "cuda", rows, options.json)


if __name__ == "__main__":
    main()
