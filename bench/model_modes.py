"""A patched model against the stock one in `generate`: eager and compiled, at batch 1 and 8.

The model has Qwen3.5-0.8B's layer shapes and seeded weights. On a GPU the stock one uses FLA.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import torch
from transformers import CompileConfig

from harness import Row, parser_for, report
from model import generate
from seeded_models import QWEN3_5_08B, build_model, patched_twin

FLA_JOBS = 12


class Case(NamedTuple):
    batch: int
    is_compiled: bool
    is_patched: bool


@cache
def stock_model(device: str, layers: int) -> Any:
    if device == "cuda":
        import fla_peer

        fla_peer.shorten_autotuning()
    model = build_model({**QWEN3_5_08B, "num_hidden_layers": layers}, device)
    model = model.to(torch.bfloat16 if device == "cuda" else torch.float32)
    torch.cuda.empty_cache()  # Many processes share the GPU.
    return model


@cache
def model_for(case: Case, device: str, layers: int) -> Any:
    stock = stock_model(device, layers)
    return patched_twin(stock) if case.is_patched else stock


def run(case: Case, options: argparse.Namespace) -> tuple[float, float]:
    """Tokens a second over the whole batch, for the prompt and for decoding."""
    model, settings = model_for(case, options.device, options.layers), {}
    if case.is_compiled:
        # FLA's functions may break the stock model's graph.
        config = CompileConfig(fullgraph=case.is_patched, dynamic=False)
        config._compile_all_devices = True  # Otherwise `generate` does not compile on a CPU.
        settings = {"cache_implementation": "static", "compile_config": config}
    size, generator = (case.batch, options.prompt_tokens), torch.Generator().manual_seed(0)
    prompt = torch.randint(model.config.vocab_size, size, generator=generator).to(options.device)
    _, prefill, decode = generate(model, prompt, options.new_tokens, **settings)
    return case.batch * prefill, case.batch * decode


def load(case: Case, options: argparse.Namespace) -> object:
    return model_for(case, options.device, options.layers).device


def compile_fla(share: int, options: argparse.Namespace) -> None:
    """FLA would otherwise take minutes to compile all that it tunes."""
    import fla_peer

    cases = [Case(batch, False, False) for batch in options.batches]
    options.new_tokens = 2

    def work() -> object:
        return [run(case, options) for case in cases]

    stock_model(options.device, options.layers)
    fla_peer.compile_share(work, share, FLA_JOBS)


def measure(cases: list[Case], options: argparse.Namespace) -> dict[Case, list[float]]:
    """On a GPU each case has a process, so that all compile at once. They are timed in turns."""
    with ExitStack() as stack:
        workers: list[Executor] = [stack.enter_context(ThreadPoolExecutor(1))] * len(cases)
        compiling = []
        if options.device == "cuda":
            context = multiprocessing.get_context("spawn")
            workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in cases]
            pool = stack.enter_context(ProcessPoolExecutor(FLA_JOBS, context))
            compiling = [pool.submit(compile_fla, share, options) for share in range(FLA_JOBS)]
        pairs = list(zip(workers, cases, strict=True))
        warm_ups = [w.submit(run if case.is_patched else load, case, options) for w, case in pairs]
        for share in compiling:
            share.result()
        if compiling:
            pool.shutdown()
        warm_ups += [worker.submit(run, case, options) for worker, case in pairs * 2]
        for task in warm_ups:
            task.result()
        return time_in_turns(pairs, options)


def time_in_turns(
    pairs: list[tuple[Executor, Case]], options: argparse.Namespace
) -> dict[Case, list[float]]:
    if options.device == "cuda":
        # The host takes most of a step, and its cores differ by more than the models do.
        core = {max(os.sched_getaffinity(0))}
        for worker, _ in pairs:
            worker.submit(os.sched_setaffinity, 0, core).result()
    rounds = [
        {case: worker.submit(run, case, options).result() for worker, case in pairs}
        for _ in range(options.rounds)
    ]
    return {
        case: [statistics.median(rates[case][phase] for rates in rounds) for phase in range(2)]
        for _, case in pairs
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--layers", type=int, default=4, help="the real model has 24")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    both = (False, True)
    rates = measure([Case(*x) for x in itertools.product(options.batches, both, both)], options)
    rows: list[Row] = []
    for batch, is_compiled in itertools.product(options.batches, both):
        row: Row = {"case": f"batch {batch}, {'compiled' if is_compiled else 'eager'}"}
        stock, patched = (rates[Case(batch, is_compiled, is_patched)] for is_patched in both)
        for phase, before, after in zip(("prompt", "decode"), stock, patched, strict=True):
            row |= {
                f"stock {phase}": before,
                f"patched {phase}": after,
                f"{phase} ratio": after / before,
            }
        rows.append(row)
    title = f"Tokens a second, {options.layers} layers, {options.prompt_tokens} in"
    report(f"{title} and {options.new_tokens} out", options.device, rows, options.json)


if __name__ == "__main__":
    main()
