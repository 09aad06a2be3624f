"""The Gated DeltaNet layer on the CPU beside ONNX Runtime: headline shape, f32, µs a layer."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import deltafold as df
import onnx_peer
from harness import Row, host_timer, medians, parser_for, report, require_agreement
from seeded import HEADLINE, LAYERS, gdn_inputs, gdn_pools, gdn_weights


class Case(NamedTuple):
    lengths: Sequence[int]  # of each sequence
    committed: bool = True
    layers: int = 8  # to rotate through
    rounds: int = 5
    shape: df.GdnShape = HEADLINE
    dtype: torch.dtype = torch.float32  # the peer always runs in f32
    transposed: bool = False  # [K][V] states and [C][3] histories


ROWS = {
    "decode": Case([1], True, LAYERS, 21),
    "verify4": Case([4], False, LAYERS, 15),
    "verify8": Case([8], False, LAYERS, 11),
    "prefill2048": Case([2048], True, 1, 5),
}


def peer_layers(
    case: Case, weights: df.GdnWeights, inputs: Sequence[Tensor], state: Tensor, history: Tensor
) -> Iterator[onnx_peer.Layer]:
    """The peer has no ragged batches, so each run of equally long sequences is a batch."""
    row = slot = 0
    for length, run in itertools.groupby(case.lengths):
        count = len(list(run))
        rows, slots = slice(row, row + count * length), slice(slot, slot + count)
        batch = [tensor[rows].float().unflatten(0, (count, length)) for tensor in inputs]
        yield onnx_peer.Layer(weights, batch, state[slots], history[slots].float(), case.committed)
        row, slot = rows.stop, slots.stop


def measure(name: str, case: Case, with_peer: bool) -> Row:
    commit = None if case.committed else 0
    offsets = torch.tensor([0, *itertools.accumulate(case.lengths)], dtype=torch.int32)
    cu_seqlens = offsets if len(case.lengths) > 1 else None
    fused, delta, peers = [], [], []
    for seed in range(case.layers):
        weights = gdn_weights(case.shape, gate="silu", seed=seed)  # the peer has no sigmoid gate
        qkv, z, a, b = inputs = gdn_inputs(case.shape, sum(case.lengths), "cpu", case.dtype, seed)
        state, history = gdn_pools(weights, len(case.lengths), case.dtype, seed)
        if case.transposed:
            state, history = state.mT.contiguous().mT, history.mT.contiguous().mT
        y = torch.empty_like(z)
        features = df.gdn_pre(weights, qkv, a, b, history, 0, cu_seqlens)
        fused.append(partial(df.gdn, weights, *inputs, state, history, commit, cu_seqlens, out=y))
        delta.append(partial(df.gdn_delta, *features, state, commit, cu_seqlens, out=y))
        if with_peer:
            parts = list(peer_layers(case, weights, inputs, state, history))
            peer_y = torch.cat([part.y.flatten(0, 1) for part in parts])
            bound = max(1e-4, torch.finfo(case.dtype).eps)
            require_agreement("ONNX Runtime's output", peer_y, fused[-1](), bound)
            if case.committed:
                peer_state = torch.cat([part.new_state for part in parts]).mT
                require_agreement("its state", peer_state, state, 1e-4)
            peers += parts

    work: dict[str, Callable[[], object]] = {"deltafold": lambda: [call() for call in fused]}
    if with_peer:
        work["onnxruntime"] = onnx_peer.Graph([op for peer in peers for op in peer.operators])
    work["delta rule"] = lambda: [call() for call in delta]
    if with_peer:
        work["its recurrence"] = onnx_peer.Graph([peer.recurrence for peer in peers])
    timers = {key: host_timer(run, case.layers, 0.01) for key, run in work.items()}
    times = medians(timers, case.rounds)
    row: Row = {"case": name, **times}
    if with_peer:
        row["layer speed-up"] = times["onnxruntime"] / times["deltafold"]
        row["recurrence speed-up"] = times["its recurrence"] / times["delta rule"]
    return row


def run_cases(description: str | None, title: str, cases: Mapping[str, Case]) -> None:
    parser = parser_for(description, cases)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rows = [measure(name, cases[name], not options.no_peer) for name in options.rows]
    report(title, "cpu", rows, options.json)


if __name__ == "__main__":
    run_cases(__doc__, "GDN layer, f32, µs", ROWS)
