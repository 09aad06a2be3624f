"""The Gated DeltaNet layer on the CPU beside ONNX Runtime: headline shape, f32, µs a layer."""

import argparse
import copy
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import deltafold as df
import onnx_peer
from deltafold import _native
from deltafold._runtime import CpuRuntime, eager_runtime_for
from harness import Row, Timer, host_timer, medians, parser_for, report, require_agreement
from seeded import HEADLINE, LAYERS, gdn_inputs, gdn_pools, gdn_weights


class Case(NamedTuple):
    lengths: Sequence[int]  # of each sequence
    committed: bool = True
    layers: int = LAYERS  # to rotate through
    rounds: int = 3
    shape: df.GdnShape = HEADLINE
    dtype: torch.dtype = torch.float32  # the peer always runs in f32
    states_by_key: bool = False  # [K][V]
    histories_by_channel: bool = False  # [C][3]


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


class Layers:
    """A case's calls. The layers are copies of the first, on which the peer is checked."""

    def __init__(self, case: Case, with_peer: bool) -> None:
        self.case = case
        self.fused: list[Callable[[], Tensor]] = []
        self.delta: list[Callable[[], Tensor]] = []
        self.peers: list[onnx_peer.Layer] = []
        weights = gdn_weights(case.shape, gate="silu")  # the peer has no sigmoid gate
        inputs = gdn_inputs(case.shape, sum(case.lengths), "cpu", case.dtype)
        state, history = gdn_pools(weights, 1, case.dtype)
        scales = torch.linspace(0.5, 1, len(case.lengths))
        state, history = state * scales[:, None, None, None], history.repeat(len(scales), 1, 1)
        if case.states_by_key:
            state = state.mT.contiguous().mT
        if case.histories_by_channel:
            history = history.mT.contiguous().mT
        self._add(weights, inputs, state, history)
        for _ in range(case.layers - 1):
            weights_copy = gdn_weights(case.shape, gate="silu")
            self._add(weights_copy, [x.clone() for x in inputs], state.clone(), history.clone())
        if with_peer:
            parts = list(peer_layers(case, weights, inputs, state, history))
            self._check(parts, state)
            copies = (copy.deepcopy(parts) for _ in range(case.layers - 1))
            self.peers = list(itertools.chain(parts, *copies))

    def _add(
        self, weights: df.GdnWeights, inputs: Sequence[Tensor], state: Tensor, history: Tensor
    ) -> None:
        commit = None if self.case.committed else 0
        offsets = torch.tensor([0, *itertools.accumulate(self.case.lengths)], dtype=torch.int32)
        cu_seqlens = offsets if len(self.case.lengths) > 1 else None
        qkv, z, a, b = inputs
        y = torch.empty_like(z)
        features = df.gdn_pre(weights, qkv, a, b, history, 0, cu_seqlens)
        rest = (commit, cu_seqlens)
        self.fused.append(partial(df.gdn, weights, qkv, z, a, b, state, history, *rest, out=y))
        self.delta.append(partial(df.gdn_delta, *features, state, *rest, out=y))

    def _check(self, parts: Sequence[onnx_peer.Layer], state: Tensor) -> None:
        peer_y = torch.cat([part.y.flatten(0, 1) for part in parts])
        bound = max(1e-4, torch.finfo(self.case.dtype).eps)
        require_agreement("ONNX Runtime's output", peer_y, self.fused[0](), bound)
        if self.case.committed:
            peer_states = itertools.chain.from_iterable(part.new_state.mT for part in parts)
            for peer_state, own in zip(peer_states, state, strict=True):
                require_agreement("its state", peer_state, own, 1e-4)

    def timer(self, work: Callable[[], object]) -> Timer:
        return host_timer(work, self.case.layers, pause=0.01)


def run_all(calls: Sequence[Callable[[], Tensor]], backend: int = _native.DF_CPU) -> None:
    runtime = eager_runtime_for(torch.device("cpu"))
    assert isinstance(runtime, CpuRuntime)
    runtime.backend = backend
    for call in calls:
        call()
    runtime.backend = _native.DF_CPU


def measure(layers: Layers, with_avx2: bool) -> Row:
    work: dict[str, Callable[[], object]] = {"deltafold": partial(run_all, layers.fused)}
    if with_avx2:
        work["with AVX2"] = partial(run_all, layers.fused, _native.DF_CPU_AVX2)
    if peers := layers.peers:
        work["onnxruntime"] = onnx_peer.Graph([op for peer in peers for op in peer.operators])
    work["delta rule"] = partial(run_all, layers.delta)
    if peers:
        work["its recurrence"] = onnx_peer.Graph([peer.recurrence for peer in peers])
    times = medians({name: layers.timer(run) for name, run in work.items()}, layers.case.rounds)
    row: Row = {**times, "a token": times["deltafold"] / sum(layers.case.lengths)}
    if peers:
        row["layer speed-up"] = times["onnxruntime"] / times["deltafold"]
        if with_avx2:
            row["AVX2 speed-up"] = times["onnxruntime"] / times["with AVX2"]
        row["recurrence speed-up"] = times["its recurrence"] / times["delta rule"]
    return row


def measure_case(name: str, case: Case, options: argparse.Namespace) -> Iterator[Row]:
    torch.set_num_threads(max(options.threads))
    layers = Layers(case, not options.no_peer)
    for threads in options.threads:
        torch.set_num_threads(threads)
        yield {"case": name, "threads": threads, **measure(layers, options.avx2)}


def summaries(rows: Sequence[Row], threads: int) -> Iterator[Row]:
    own = [row for row in rows if row["threads"] == threads]
    columns = [column for column in own[0] if column.endswith("speed-up")]
    for name, summary in ("lowest", min), ("median", statistics.median):
        values = {column: summary([float(row[column]) for row in own]) for column in columns}
        yield {"case": f"{name} of {len(own)}", "threads": threads, **values}


def run_cases(description: str | None, cases: Mapping[str, Case], summarize: bool) -> None:
    parser = parser_for(description, cases)
    parser.add_argument("--threads", type=int, nargs="+", default=[2])
    parser.add_argument("--avx2", action="store_true", help="time AVX2 too, on an AVX-512 machine")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    rows = [row for name in options.rows for row in measure_case(name, cases[name], options)]
    if summarize and not options.no_peer:
        rows += [row for threads in options.threads for row in summaries(rows, threads)]
    report("GDN layer, µs", "cpu", rows, options.json)


if __name__ == "__main__":
    run_cases(__doc__, ROWS, summarize=False)
