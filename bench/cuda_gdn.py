"""The Gated DeltaNet layer on CUDA beside FLA: headline shape, bf16, CUDA graphs, µs a layer."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

import deltafold as df
from deltafold import _native
from deltafold._runtime import runtime_for
from harness import (
    Row,
    Timer,
    add_compile_jobs,
    graph_timer,
    medians,
    parser_for,
    prepare_peer_quickly,
    report,
    require_agreement,
)
from seeded import HEADLINE, LAYERS, gdn_inputs, gdn_pools, gdn_weights


class Case(NamedTuple):
    batch: int
    tokens: int
    accepted: int
    journal: bool = False
    chunked: bool = False

    @property
    def layers(self) -> int:
        """Enough that their states, or a prompt's tensors, pass through the L2 cache."""
        return 2 if self.tokens > 16 else max(LAYERS // self.batch, 4)


BATCHES = (1, 8, 32, 128, 256)
GROUPS = {
    "layer": {
        "decode": Case(1, 1, 1),
        "verify4": Case(1, 4, 0),
        "verify8": Case(1, 8, 0),
        "exact2048": Case(1, 2048, 2048),
    },
    "journal": {
        **{f"decode-b{batch}": Case(batch, 1, 1, journal=True) for batch in BATCHES},
        **{f"round-b{batch}": Case(batch, 4, 3, journal=True) for batch in BATCHES},
    },
    "chunked": {
        "chunked2048": Case(1, 2048, 2048, chunked=True),
        "chunked8192": Case(1, 8192, 8192, chunked=True),
        "chunked8x1024": Case(8, 1024, 1024, chunked=True),
    },
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}
# Write-back cycles last 1 to 8 rounds. Each sample goes on where the last one stopped, and this
# many rounds are whole cycles of all those lengths but 5 and 7.
JOURNAL_ROUNDS = 24


class Layer:
    def __init__(self, case: Case, seed: int) -> None:
        self.case, dtype = case, torch.bfloat16
        self.weights = gdn_weights(device="cuda", dtype=dtype, seed=seed)
        self.inputs = gdn_inputs(HEADLINE, case.batch * case.tokens, "cuda", dtype, seed)
        self.pools = gdn_pools(self.weights, case.batch, dtype, seed)
        self.y = torch.empty_like(self.inputs[1])
        # Beside the cache, the plain call reads its slots from the device as the cache does.
        slots = torch.arange(case.batch, dtype=torch.int32, device="cuda")
        self.batch: dict[str, Any] = {"slots": slots} if case.journal else {"sequences": case.batch}

    def __call__(self) -> torch.Tensor:
        _, _, accepted, _, chunked = self.case
        tensors = (*self.inputs, *self.pools)
        return df.gdn(self.weights, *tensors, accepted, exact=not chunked, out=self.y, **self.batch)

    def peer(self) -> Any:
        import fla_peer

        commit, chunked = self.case.accepted > 0, self.case.chunked
        return fla_peer.Layer(self.weights, self.inputs, *self.pools, commit, chunked)


@contextmanager
def without_dependent_launch() -> Iterator[None]:
    runtime = runtime_for(torch.device("cuda", torch.cuda.current_device()))
    runtime.switches = _native.DF_NO_DEPENDENT_LAUNCH
    yield
    runtime.switches = 0


def rotation_timer(calls: Sequence[Callable[[], object]]) -> Timer:
    return graph_timer(lambda: [call() for call in calls], len(calls))


def journal_work(case: Case, layers: Sequence[Layer], write_back_after: int) -> Callable[[], None]:
    """Whole rounds, the commit included."""
    weights = [layer.weights for layer in layers]
    cache = df.StateCache(weights, case.batch, write_back_after=write_back_after)
    slots = torch.arange(case.batch, dtype=torch.int32, device="cuda")
    accepted = torch.full_like(slots, case.accepted)

    def work() -> None:
        for _ in range(JOURNAL_ROUNDS):
            for index, layer in enumerate(layers):
                cache.verify(index, *layer.inputs, slots, out=layer.y)
            cache.commit(slots, accepted)

    return work


def measure(name: str, with_peer: bool, write_back_after: int, rounds: int) -> Row:
    case = CASES[name]
    layers = [Layer(case, seed) for seed in range(case.layers)]
    timers = {}
    if with_peer:
        peers = [layer.peer() for layer in layers]
        require_agreement("FLA's output", peers[0](), layers[0](), 0.02)
        timers["FLA"] = rotation_timer(peers)
        timers["its recurrence"] = rotation_timer([peer.recurrence for peer in peers])
    ours = partial(rotation_timer, layers)
    if case.journal:
        timers["plain call"] = ours()
        work = journal_work(case, layers, write_back_after)
        ours = partial(graph_timer, work, JOURNAL_ROUNDS * len(layers))
    timers["deltafold"] = ours()
    with without_dependent_launch():
        timers["no dependent launch"] = ours()

    times = medians(timers, rounds if case.batch < 128 else min(rounds, 3))
    df.check_faults()
    speed_up = {"speed-up": times["FLA"] / times["deltafold"]} if with_peer else {}
    return {"case": name, "deltafold": times.pop("deltafold"), **times, **speed_up}


def compile_peer(names: Sequence[str], share: int, shares: int) -> None:
    import fla_peer

    # Triton specialises on sizes of 1 and on multiples of 16, so small batches stand for all.
    cases = {CASES[name]._replace(batch=min(CASES[name].batch, 16)) for name in names}
    layers = [Layer(case, 0) for case in cases]
    fla_peer.compile_share(lambda: [layer.peer()() for layer in layers], share, shares)


def main() -> None:
    started = time.monotonic()
    parser = parser_for(__doc__, [*GROUPS, *CASES])
    parser.set_defaults(rows=["layer", "journal"])
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--write-back-after", type=int, default=0, help="0: the library's choice")
    add_compile_jobs(parser)
    options = parser.parse_args()
    names = [name for row in options.rows for name in GROUPS.get(row, [row])]
    if (jobs := options.compile_jobs) and not options.no_peer:
        prepare_peer_quickly(compile_peer, [(names, job, jobs) for job in range(jobs)], jobs)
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
