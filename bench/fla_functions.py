"""FLA's two functions beside FLA on CUDA, on its test shapes and on models', µs a call."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import deltafold as df
from harness import (
    Row,
    add_compile_jobs,
    eager_timer,
    graph_timer,
    medians,
    parser_for,
    prepare_peer_quickly,
    report,
)
from seeded import real_gates, relative_error

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
CHUNK, RECURRENT = "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"
COMPILE_SHARES = 2  # of each case, to keep the processes evenly busy


class Case(NamedTuple):
    function: str
    batch: int
    length: int | tuple[int, ...]  # or cu_seqlens
    key_heads: int
    value_heads: int
    size: int
    dtype: torch.dtype
    raw_gates: bool = False
    state_v_first: bool = False

    def __str__(self) -> str:
        sizes = "B{} T{} H{}/{} D{} ".format(*self[1:6]) + str(self.dtype).removeprefix("torch.")
        notes = " raw gates" * self.raw_gates + " [V][K]" * self.state_v_first
        return f"{'chunk' if self.function == CHUNK else 'recurrent'} {sizes}{notes}"


# The first three groups have the shapes of test_fused_recurrent, test_chunk, test_chunk_varlen,
# test_chunk_varlen_prefill and test_chunk_with_chunk_size in FLA's tests/ops/test_gdn.py.
GROUPS = {
    "recurrent": [
        Case(RECURRENT, *sizes)
        for sizes in (
            (1, 63, 1, 1, 64, F32),
            (2, 500, 4, 4, 60, F32),
            (2, 1000, 2, 8, 128, F32),
            (3, 1024, 2, 2, 128, F32),
            (4, 1024, 3, 3, 128, F32),
            (4, 2048, 4, 4, 64, F32),
            (2, 1024, 4, 4, 128, F16),
            (2, 1024, 4, 8, 128, F16),
        )
    ],
    "chunk": [
        Case(CHUNK, *sizes, F16)
        for sizes in (
            (2, 75, 4, 4, 64),
            (2, 500, 3, 3, 60),
            (2, 1000, 3, 3, 64),
            (3, 1024, 4, 4, 100),
            (4, 1024, 4, 4, 128),
            (2, 1500, 4, 4, 128),
            (4, 2048, 8, 8, 64),
            (2, 256, 2, 4, 64),
            (2, 512, 2, 8, 64),
            (2, 1024, 4, 8, 128),
        )
    ]
    + [Case(CHUNK, 1, 64, 2, 4, 32, F32)],
    "packed": [
        Case(CHUNK, 1, cu_seqlens, key_heads, value_heads, size, F16)
        for cu_seqlens, key_heads, value_heads, size in (
            ((0, 15), 4, 4, 60),
            ((0, 8192), 4, 4, 60),
            ((0, 256, 500, 1000), 4, 4, 64),
            ((0, 15, 100, 300, 1200, 2000), 4, 4, 100),
            ((0, 256, 500, 1000), 2, 4, 64),
            ((0, 256, 500, 1000), 2, 8, 64),
        )
    ],
    "decode": [
        Case(RECURRENT, batch, length, 16, 48, 128, BF16, True, v_first)
        for v_first in (False, True)
        for batch, length in ((1, 1), (1, 4), (8, 1), (32, 1))
    ],
    "prefill": [Case(CHUNK, 1, length, 16, 48, 128, BF16) for length in (2048, 8192)],
}


def arguments_of(case: Case) -> dict[str, Any]:
    """As in FLA's tests, q and k are normalised inside the recurrent function only."""
    packed = isinstance(case.length, tuple)
    rows = (case.batch, case.length[-1] if isinstance(case.length, tuple) else case.length)
    normal = partial(torch.randn, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    q, k = functional.normalize(normal(2, *rows, case.key_heads, case.size), dim=-1).to(case.dtype)
    a, b = normal(2, *rows, case.value_heads)
    a_log, dt_bias = (x.cuda() for x in real_gates(case.value_heads, torch.manual_seed(0)))
    cu_seqlens = torch.tensor(case.length, device="cuda") if packed else None
    sequences = case.batch if cu_seqlens is None else len(cu_seqlens) - 1
    gates: dict[str, object] = {
        "g": -a_log.exp() * functional.softplus(a + dt_bias),
        "beta": b.sigmoid().to(case.dtype),
    }
    if case.raw_gates:
        gates = {
            "g": a.to(case.dtype),
            "A_log": a_log,
            "dt_bias": dt_bias,
            "beta": b.to(case.dtype),
        }
        gates |= {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    return {
        "q": q,
        "k": k,
        "v": normal(*rows, case.value_heads, case.size).to(case.dtype),
        **gates,
        "initial_state": normal(sequences, case.value_heads, case.size, case.size),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": case.function == RECURRENT,
        "state_v_first": case.state_v_first,
        "cu_seqlens": cu_seqlens,
    }


def peer_of(case: Case) -> Callable[..., Any]:
    from fla.ops import gated_delta_rule

    function: Callable[..., Any] = getattr(gated_delta_rule, case.function)
    return function


def measure(case: Case, rounds: int) -> Row:
    functions = {"deltafold": getattr(df, case.function), "FLA": peer_of(case)}
    arguments = arguments_of(case)
    ours, theirs = (function(**arguments) for function in functions.values())
    differences = [relative_error(*pair) for pair in zip(theirs, ours, strict=True)]

    # A decoding step's states pass through the L2 cache, as those of a model's layers do.
    calls = max(36 // case.batch, 4) if case.raw_gates else 4
    states = [arguments["initial_state"].clone() for _ in range(calls)]

    def work(function: Callable[..., Any]) -> object:
        return [function(**arguments | {"initial_state": state}) for state in states]

    timers = {name: graph_timer(partial(work, f), calls) for name, f in functions.items()}
    timers |= {
        f"{name} eager": eager_timer(partial(work, f), calls) for name, f in functions.items()
    }
    times = medians(timers, rounds)
    df.check_faults()
    row: Row = {"case": str(case)}
    for mode in ("", " eager"):
        own_time, peer_time = times[f"deltafold{mode}"], times[f"FLA{mode}"]
        row |= {f"deltafold{mode}": own_time, f"FLA{mode}": peer_time}
        row[f"speed-up{mode}"] = peer_time / own_time
    bound = 0.02 if case.dtype == BF16 else 3e-3
    agrees = all(difference < bound for difference in differences)
    return row | {"difference, 1e-4": 1e4 * max(differences), "agrees": agrees}


def compile_peer(case: Case, share: int) -> None:
    import fla_peer

    fla_peer.compile_share(partial(peer_of(case), **arguments_of(case)), share, COMPILE_SHARES)


def main() -> None:
    parser = parser_for(__doc__, GROUPS)
    parser.add_argument("--rounds", type=int, default=9)
    add_compile_jobs(parser)
    options = parser.parse_args()
    cases = [case for group in options.rows for case in GROUPS[group]]
    if options.compile_jobs:
        tasks = [(case, share) for share in range(COMPILE_SHARES) for case in cases]
        prepare_peer_quickly(compile_peer, tasks, options.compile_jobs)
    rows = []
    with torch.no_grad():  # FLA would not cache what it makes of an inference tensor's cu_seqlens
        for case in cases:
            rows.append(measure(case, options.rounds))
            print(rows[-1], file=sys.stderr)
    report("FLA's functions, in a CUDA graph and eager, µs", "cuda", rows, options.json)
    if differing := [str(row["case"]) for row in rows if not row["agrees"]]:
        raise SystemExit(f"FLA's output or final state differs from deltafold's: {differing}")


if __name__ == "__main__":
    main()
