"""One case of the Gated DeltaNet layer on CUDA: its tensors, its calls and FLA's."""

import argparse
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import deltafold as df
from harness import Timer, graph_timer, prepare_peer_quickly
from seeded import HEADLINE, LAYERS, gdn_inputs, gdn_pools, gdn_weights

# Write-back cycles last 1 to 8 rounds. Each sample goes on where the last one stopped, and this
# many rounds are whole cycles of all those lengths but 5 and 7.
JOURNAL_ROUNDS = 24
ROTATED_BYTES = 160 << 20  # three times an H100's L2 cache
LONGEST_WINDOW = 16


class Case(NamedTuple):
    lengths: tuple[int, ...]  # of each sequence
    accepted: int | None = None  # None: all
    journal: bool = False
    exact: bool = False
    shape: df.GdnShape = HEADLINE
    dtype: torch.dtype = torch.bfloat16
    transposed: bool = False  # [K][V] states and [C][3] histories
    fused: bool = False  # the inputs are unaligned views of one projection

    @property
    def layers(self) -> int:
        """Enough that their states and activations pass through the L2 cache."""
        shape = self.shape
        states = len(self.lengths) * shape.value_width * shape.key_size * 4
        rows = sum(self.lengths) * (shape.channels + 2 * shape.value_width) * self.dtype.itemsize
        fewest = 2 if max(self.lengths) > LONGEST_WINDOW else 4
        return min(max(ROTATED_BYTES // (states + rows), fewest), LAYERS)


def views_of_one_projection(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    projection = torch.cat([inputs[0][:, :1], *inputs], dim=1)
    return torch.split(projection[:, 1:], [x.shape[1] for x in inputs], dim=1)


class Layer:
    def __init__(self, case: Case, seed: int) -> None:
        self.case, sequences = case, len(case.lengths)
        self.weights = gdn_weights(case.shape, "cuda", case.dtype, seed=seed)
        inputs = gdn_inputs(case.shape, sum(case.lengths), "cuda", case.dtype, seed)
        qkv, z, a, b = views_of_one_projection(inputs) if case.fused else inputs
        self.inputs = qkv, z, a, b
        pools = gdn_pools(self.weights, sequences, case.dtype, seed)
        state, history = (pool.mT.contiguous().mT if case.transposed else pool for pool in pools)
        self.pools = state, history
        self.y = torch.empty_like(inputs[1])
        self.batch: dict[str, Any] = {"sequences": sequences}
        if case.journal:  # the plain call then reads its slots from the device, as the cache does
            self.batch = {"slots": torch.arange(sequences, dtype=torch.int32, device="cuda")}
        if len(set(case.lengths)) > 1:
            offsets = [0, *itertools.accumulate(case.lengths)]
            self.batch["cu_seqlens"] = torch.tensor(offsets, dtype=torch.int32, device="cuda")
            self.batch["max_seqlen"] = max(case.lengths)

    def __call__(self) -> Tensor:
        tensors, case = (*self.inputs, *self.pools), self.case
        return df.gdn(
            self.weights, *tensors, case.accepted, exact=case.exact, out=self.y, **self.batch
        )

    def peers(self, chunked: bool) -> list[Any]:
        """Each run of equally long sequences is a batch. `chunked` applies to the prompts."""
        import fla_peer

        peers, row, slot = [], 0, 0
        for length, run in itertools.groupby(self.case.lengths):
            count = len(list(run))
            inputs = [x[row : row + count * length] for x in self.inputs]
            state, history = (pool[slot : slot + count] for pool in self.pools)
            commit, is_chunked = self.case.accepted != 0, chunked and length > LONGEST_WINDOW
            peers.append(fla_peer.Layer(self.weights, inputs, state, history, commit, is_chunked))
            row, slot = row + count * length, slot + count
        return peers


def rotation(calls: Sequence[Callable[[], object]]) -> Callable[[], None]:
    def work() -> None:
        for call in calls:
            call()

    return work


def journal_timer(layers: Sequence[Layer], write_back_after: int = 0) -> Timer:
    """Whole rounds, the commit included."""
    case = layers[0].case
    weights = [layer.weights for layer in layers]
    cache = df.StateCache(weights, len(case.lengths), write_back_after=write_back_after)
    slots = layers[0].batch["slots"]
    accepted = torch.full_like(slots, case.accepted or case.lengths[0])

    def work() -> None:
        for _ in range(JOURNAL_ROUNDS):
            for index, layer in enumerate(layers):
                cache.verify(index, *layer.inputs, slots, out=layer.y)
            cache.commit(slots, accepted)

    return graph_timer(work, JOURNAL_ROUNDS * len(layers))


def compile_share(cases: Iterable[Case], share: int, shares: int) -> None:
    import fla_peer

    layers = [Layer(case, 0) for case in cases]

    def work() -> None:
        for layer, chunked in itertools.product(layers, (False, True)):
            rotation(layer.peers(chunked and not layer.case.exact))()

    fla_peer.compile_share(work, share, shares)


def compile_peer(cases: Iterable[Case], jobs: int) -> None:
    def smallest_alike(size: int) -> int:
        """Triton specialises on sizes of 1 and on multiples of 16. A prompt stays one."""
        if size > LONGEST_WINDOW:
            return 32 if size % 16 == 0 else 17
        return size if size in (1, 16) else 4

    kinds: dict[object, set[Case]] = {}
    for case in cases:
        runs = ((length, len(list(run))) for length, run in itertools.groupby(case.lengths))
        kinds.setdefault((case.shape, case.dtype), set()).update(
            case._replace(lengths=(smallest_alike(length),) * smallest_alike(count), journal=False)
            for length, count in runs
        )
    shares = -(-2 * jobs // len(kinds))
    tasks = [(alike, share, shares) for alike in kinds.values() for share in range(shares)]
    prepare_peer_quickly(compile_share, tasks, jobs)


def prepare_rows(
    options: argparse.Namespace, groups: Mapping[str, Iterable[str]], cases: Mapping[str, Case]
) -> list[str]:
    """The names of the chosen cases, for which FLA is compiled first if the options say so."""
    names = [name for row in options.rows for name in groups.get(row, [row])]
    if options.compile_jobs and not options.no_peer:
        compile_peer([cases[name] for name in names], options.compile_jobs)
    return names
