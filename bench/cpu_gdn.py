"""The Gated DeltaNet layer on the CPU beside ONNX Runtime: headline shape, f32, µs a layer."""

from collections.abc import Callable
from functools import partial

import torch

import deltafold as df
import onnx_peer
from harness import Row, host_timer, medians, parser_for, report, require_agreement
from seeded import HEADLINE, LAYERS, gdn_inputs, gdn_pools, gdn_weights

# tokens, whether they are committed, layers to rotate through, rounds
ROWS = {
    "decode": (1, True, LAYERS, 21),
    "verify4": (4, False, LAYERS, 15),
    "verify8": (8, False, LAYERS, 11),
    "prefill2048": (2048, True, 1, 5),
}


def measure(name: str, with_peer: bool) -> Row:
    tokens, committed, layers, rounds = ROWS[name]
    commit = None if committed else 0
    fused, delta, peers = [], [], []
    for seed in range(layers):
        weights = gdn_weights(gate="silu", seed=seed)  # the peer has no sigmoid gate
        qkv, z, a, b = inputs = gdn_inputs(HEADLINE, tokens, seed=seed)
        state, history = gdn_pools(weights, seed=seed)
        y = torch.empty_like(z)
        features = df.gdn_pre(weights, qkv, a, b, history, commit=0)
        fused.append(partial(df.gdn, weights, *inputs, state, history, commit, out=y))
        delta.append(partial(df.gdn_delta, *features, state, commit, out=y))
        if with_peer:
            peer = onnx_peer.Layer(weights, inputs, state, history, committed)
            require_agreement("ONNX Runtime's output", peer.y, fused[-1](), 1e-4)
            if committed:
                require_agreement("its state", peer.new_state.transpose(2, 3), state, 1e-4)
            peers.append(peer)

    work: dict[str, Callable[[], object]] = {"deltafold": lambda: [call() for call in fused]}
    if with_peer:
        work["onnxruntime"] = onnx_peer.Graph([op for peer in peers for op in peer.operators])
    work["delta rule"] = lambda: [call() for call in delta]
    if with_peer:
        work["its recurrence"] = onnx_peer.Graph([peer.recurrence for peer in peers])
    times = medians({key: host_timer(run, layers, 0.01) for key, run in work.items()}, rounds)
    row: Row = {"case": name, **times}
    if with_peer:
        row["layer speed-up"] = times["onnxruntime"] / times["deltafold"]
        row["recurrence speed-up"] = times["its recurrence"] / times["delta rule"]
    return row


def main() -> None:
    parser = parser_for(__doc__, ROWS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rows = [measure(name, not options.no_peer) for name in options.rows]
    report("GDN layer, f32, µs", "cpu", rows, options.json)


if __name__ == "__main__":
    main()
