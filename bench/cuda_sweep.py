"""The Gated DeltaNet layer on CUDA outside the tuned cases, beside FLA: µs a layer.

FLA's time is the lesser of its recurrent and chunked kernels. "Eager" is from Python with no graph.
"""

import sys

import torch

import deltafold as df
from cuda_case import LONGEST_WINDOW, Case, Layer, journal_timer, prepare_rows, rotation
from harness import (
    Row,
    add_compile_jobs,
    eager_timer,
    graph_timer,
    medians,
    parser_for,
    report,
    require_agreement,
)
from seeded import SHAPES

LONGEST_RECURRENT = 256  # past this, FLA's chunked kernel is always its faster one
WINDOWS = (1, 2, 3, 5, 7, 8, 9, 12, 16)
PROMPTS = (17, 24, 33, 47, 64, 65, 127, 255, 1001, 4097, 20480, 32768)
BATCHES = (2, 3, 4, 5, 6, 7, 11, 16, 23, 64, 256, 320)
KINDS = {
    "decode": Case((1,)),
    "verify4": Case((4,), 0),
    "decode-b32": Case((1,) * 32),
    "prompt40": Case((40,)),
    "prompt2048": Case((2048,)),
}
GROUPS = {
    "tokens": {f"tokens{n}": Case((n,)) for n in WINDOWS + PROMPTS},
    "batches": {
        **{f"decode-b{n}": Case((1,) * n) for n in BATCHES},
        **{f"verify4-b{n}": Case((4,) * n, 0) for n in (2, 3, 5, 16, 64)},
        **{f"round-b{n}": Case((4,) * n, 3, journal=True) for n in (2, 3, 5, 16)},
        **{f"{count}x{n}": Case((n,) * count) for count, n in ((32, 16), (256, 20), (64, 100))},
    },
    "mixed": {
        "31x1+512": Case((1,) * 31 + (512,)),
        "255x1+2048": Case((1,) * 255 + (2048,)),
        "8x1+4x4+2x300": Case((1,) * 8 + (4,) * 4 + (300,) * 2),
        "24x1+8x8": Case((1,) * 24 + (8,) * 8),
    },
    "shapes": {
        f"{kind}-{name}": case._replace(shape=shape)
        for name, shape in SHAPES.items()
        for kind, case in KINDS.items()
    },
    "forms": {
        f"{kind}-{name}": variant
        for kind, case in KINDS.items()
        for name, variant in {
            "f16": case._replace(dtype=torch.float16),
            "f32": case._replace(dtype=torch.float32),
            "transposed": case._replace(transposed=True),
            "fused": case._replace(fused=True),
        }.items()
    },
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}


def measure(name: str, with_peer: bool) -> Row:
    case = CASES[name]
    layers = [Layer(case, seed) for seed in range(case.layers)]
    longest, count = max(case.lengths), len(layers)
    ways = [False] * (longest <= LONGEST_RECURRENT) + [True] * (longest > LONGEST_WINDOW)
    peers = [[layer.peers(chunked) for layer in layers] for chunked in ways if with_peer]
    torch.cuda.reset_peak_memory_stats()
    layers[0]()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    y = layers[0].y.clone()
    ours = rotation(layers)
    timers = {"deltafold": journal_timer(layers) if case.journal else graph_timer(ours, count)}
    if not case.journal:
        timers["eager"] = eager_timer(ours, count)
    for way, parts in enumerate(peers):
        peer_y = torch.cat([part().flatten() for part in parts[0]])
        require_agreement(f"FLA's output for {name}", peer_y, y, 0.02)
        timers[f"FLA {way}"] = graph_timer(rotation([p for each in parts for p in each]), count)
    times = medians(timers, 5)
    df.check_faults()
    peer_times = [times.pop(f"FLA {way}") for way in range(len(peers))]
    row: Row = {"case": name, **times}
    if peer_times:
        row |= {"FLA": min(peer_times), "speed-up": min(peer_times) / times["deltafold"]}
    return row | {"workspace MiB": scratch / 2**20}


def main() -> None:
    parser = parser_for(__doc__, [*GROUPS, *CASES])
    parser.set_defaults(rows=list(GROUPS))
    parser.add_argument("--no-peer", action="store_true")
    add_compile_jobs(parser)
    options = parser.parse_args()
    names = prepare_rows(options, GROUPS, CASES)
    rows = []
    with torch.inference_mode():
        for name in names:
            rows.append(measure(name, not options.no_peer))
            print(rows[-1], file=sys.stderr)
    report("GDN layer, µs", "cuda", rows, options.json)


if __name__ == "__main__":
    main()
