"""Interleaved timing, and its report as a table or JSON."""

import argparse
import json
import multiprocessing
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

from seeded import relative_error

Timer = Callable[[], float]  # runs the work once, and returns its time
Row = dict[str, str | float | bool]


def parser_for(description: str | None, rows: Iterable[str] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if names := list(rows):
        parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--json", action="store_true")
    return parser


def add_compile_jobs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compile-jobs", type=int, default=0, help="compile FLA in parallel, tune it briefly"
    )


def prepare_peer_quickly(
    compile_task: Callable[..., None], tasks: Iterable[Sequence[object]], jobs: int
) -> None:
    # Forked before this process touches the GPU, which importing FLA does.
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        compiled = pool.starmap_async(compile_task, tasks, 1)
        import fla_peer

        fla_peer.shorten_autotuning()
        compiled.get()


def medians(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    """Takes turns, so that drift in the machine hits all alike. An extra first round warms up."""
    samples = [{name: timer() for name, timer in timers.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(sample[name] for sample in samples[1:]) for name in timers}


def host_timer(work: Callable[[], object], calls: int = 1, pause: float = 0.0) -> Timer:
    """Microseconds for each of the `calls` in `work`. The pause lets other thread pools rest."""

    def timer() -> float:
        time.sleep(pause)
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) * 1e6 / calls

    return timer


def eager_timer(work: Callable[[], object], calls: int) -> Timer:
    def run_to_the_end() -> None:
        work()
        torch.cuda.synchronize()

    return host_timer(run_to_the_end, calls)


def graph_timer(work: Callable[[], object], calls: int = 1) -> Timer:
    """Microseconds for each of the `calls` in `work`, replayed as a CUDA graph."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timer(_keep_tensors_alive: object = work) -> float:
        graph.replay()  # keeps the GPU busy while the timed replay is launched
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) * 1e3 / calls

    return timer


def require_agreement(what: str, peer: torch.Tensor, ours: torch.Tensor, bound: float) -> None:
    error = relative_error(peer.reshape(ours.shape), ours)
    if not error < bound:
        raise SystemExit(f"{what} differs from deltafold's by {error:.2g} (relative L2)")


def machine(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {torch.get_num_threads()} threads"


def report(title: str, device: str, rows: Sequence[Row], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"benchmark": title, "machine": machine(device), "rows": rows}, indent=2))
        return
    columns = list(dict.fromkeys(column for row in rows for column in row))
    values = [[row.get(column, "") for column in columns] for row in rows]
    cells = [[f"{v:.2f}" if isinstance(v, float) else str(v) for v in line] for line in values]
    widths = [max(map(len, column)) for column in zip(columns, *cells, strict=True)]
    print(f"{title}; {machine(device)}")
    for first, *others in (columns, *cells):
        print(first.ljust(widths[0]), *map(str.rjust, others, widths[1:]), sep="  ")
