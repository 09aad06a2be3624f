"""Engines in processes of their own, which start and are checked at once, and are timed in turn."""

import multiprocessing
import os
import signal
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from harness import Row

Workload = TypeVar("Workload")
# The mean difference of log-probabilities on four layers. There bf16 rounding makes about 0.013,
# and a lost state 2. On 32 seeded layers, rounding alone makes more than this bound.
AGREEMENT = 0.05


def _in_own_group(measure: Callable[..., None], *arguments: object) -> None:
    os.setpgid(0, 0)
    measure(*arguments)


def _stop(process: Any) -> None:
    """With the processes that it started. A clean exit takes seconds."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def _receive(name: str, process: Any, child: Connection) -> Any:
    """An engine's own processes keep its pipe and its sentinel open after it has died."""
    while not wait([child], timeout=1):
        if not process.is_alive():
            raise SystemExit(f"{name} exited with {process.exitcode}")
    return child.recv()


def _check(engines: dict[str, tuple[Any, Connection]]) -> None:
    expected = None
    for name, (process, child) in engines.items():
        said = _receive(name, process, child)
        expected = expected or said
        difference = statistics.mean(abs(a - b) for a, b in zip(said, expected, strict=True))
        if not difference < AGREEMENT:
            raise SystemExit(f"the log-probabilities of {name} differ by {difference:.2g}")


def _compare(workload: str, engines: dict[str, tuple[Any, Connection]]) -> list[Row]:
    """Stops and removes each engine after its turn."""
    rows: dict[str, Row] = {}
    for name, (process, child) in list(engines.items()):
        child.send("go")
        results = _receive(name, process, child)
        print(workload, name, results, file=sys.stderr, flush=True)
        for case, value in results.items():
            rows.setdefault(case, {"case": f"{workload}: {case}"})[name] = value
        _stop(process)
        del engines[name]
    return list(rows.values())


def take_turns(
    measure: Callable[[str, Workload, Connection], None],
    names: Sequence[str],
    workloads: Mapping[str, Workload],
) -> list[Row]:
    """`measure` sends log-probabilities, waits for its turn, and then sends {case: figure}.

    The first engine is the one that the others must agree with.
    """
    context = multiprocessing.get_context("spawn")
    started: dict[str, dict[str, tuple[Any, Connection]]] = {row: {} for row in workloads}
    try:
        for row, name in product(workloads, names):
            ours, theirs = context.Pipe()
            arguments = (measure, name, workloads[row], theirs)
            process = context.Process(target=_in_own_group, args=arguments)
            process.start()
            started[row][name] = (process, ours)
            theirs.close()
        for engines in started.values():
            _check(engines)
        return [row for load, engines in started.items() for row in _compare(load, engines)]
    finally:
        for engines in started.values():
            for process, _ in engines.values():
                _stop(process)
