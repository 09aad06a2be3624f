"""The Gated DeltaNet layer on CUDA beside FLA: headline shape, bf16, CUDA graphs, µs a layer."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

import deltafold as df
from cuda_case import Case, Layer, journal_timer, prepare_rows, rotation
from deltafold import _native
from deltafold._runtime import runtime_for
from harness import (
    Row,
    add_compile_jobs,
    graph_timer,
    medians,
    parser_for,
    report,
    require_agreement,
)

BATCHES = (1, 8, 32, 128, 256)
GROUPS = {
    "layer": {
        "decode": Case((1,)),
        "verify4": Case((4,), 0),
        "verify8": Case((8,), 0),
        "exact2048": Case((2048,), exact=True),
    },
    "journal": {
        **{f"decode-b{batch}": Case((1,) * batch, journal=True) for batch in BATCHES},
        **{f"round-b{batch}": Case((4,) * batch, 3, journal=True) for batch in BATCHES},
    },
    "chunked": {
        "chunked2048": Case((2048,)),
        "chunked8192": Case((8192,)),
        "chunked8x1024": Case((1024,) * 8),
    },
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}


@contextmanager
def without_dependent_launch() -> Iterator[None]:
    runtime = runtime_for(torch.device("cuda", torch.cuda.current_device()))
    runtime.switches = _native.DF_NO_DEPENDENT_LAUNCH
    yield
    runtime.switches = 0


def measure(name: str, with_peer: bool, write_back_after: int, rounds: int) -> Row:
    case = CASES[name]
    layers = [Layer(case, seed) for seed in range(case.layers)]
    timers = {}
    if with_peer:
        peers = [peer for layer in layers for peer in layer.peers(chunked=not case.exact)]
        require_agreement("FLA's output", peers[0](), layers[0](), 0.02)
        timers["FLA"] = graph_timer(rotation(peers), len(layers))
    ours = partial(graph_timer, rotation(layers), len(layers))
    if case.journal:
        timers["plain call"] = ours()
        ours = partial(journal_timer, layers, write_back_after)
    timers["deltafold"] = ours()
    with without_dependent_launch():
        timers["no dependent launch"] = ours()

    times = medians(timers, rounds if len(case.lengths) < 128 else min(rounds, 3))
    df.check_faults()
    if with_peer:
        # Last, because FLA's whole layer runs up to 14% slower once this graph has run.
        recurrences = graph_timer(rotation([peer.recurrence for peer in peers]), len(layers))
        times |= medians({"its recurrence": recurrences}, rounds)
        times["speed-up"] = times["FLA"] / times["deltafold"]
    return {"case": name, "deltafold": times.pop("deltafold"), **times}


def main() -> None:
    started = time.monotonic()
    parser = parser_for(__doc__, [*GROUPS, *CASES])
    parser.set_defaults(rows=["layer", "journal"])
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--write-back-after", type=int, default=0, help="0: the library's choice")
    add_compile_jobs(parser)
    options = parser.parse_args()
    names = prepare_rows(options, GROUPS, CASES)
    rows = []
    with torch.inference_mode():
        for name in names:
            rows.append(
                measure(name, not options.no_peer, options.write_back_after, options.rounds)
            )
            print(f"{time.monotonic() - started:.0f} s: {rows[-1]}", file=sys.stderr)
    report("GDN layer, bf16, µs", "cuda", rows, options.json)


if __name__ == "__main__":
    main()
