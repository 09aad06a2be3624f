"""Steps of SGLang and its GDN core, with and without the plug-in, at Qwen3.5-4B's shape.

deltafold must be installed, so that SGLang finds the plug-in. All engines compile their kernels at
once and are checked, on a model of four layers. Then they take turns on the GPU.
"""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

import engine_measures as measures
from engine_turns import take_turns
from harness import parser_for, report
from sglang_offline import ENVIRONMENT, after, start_engine

# SGLang's type for states in each engine. The others are checked against the first.
ENGINES = {
    "stock-f32": "float32",
    "stock-bf16": "bfloat16",
    "f32": "float32",
    "int16": "bfloat16",
    "int8": "bfloat16",
}
CONTEXT = 32
STEPS = 32  # A run of this many holds whole cycles of every format's write-backs.
SPARE_TOKENS = 96  # The first requests decode while the last still arrive.
FORCED_TOKEN = 7


def _seed_weights() -> None:
    from sglang.srt.model_executor.model_runner import ModelRunner

    seed = torch.no_grad()(measures.seed_weights)
    after(ModelRunner, "load_model", lambda runner: seed(runner.model))


def _prepare_check() -> None:
    """Every engine says one token again and again, so that all see the same text."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    sample = ModelRunner.sample
    ModelRunner.sample = lambda *given, **named: sample(*given, **named).fill_(FORCED_TOKEN)
    _seed_weights()


class StepTimer:
    """In the scheduler, it times each of the batch sizes once that many sequences decode."""

    def __init__(self, name: str, batches: list[int], results: Path) -> None:
        self.name, self.batches, self.results = name, set(batches), results
        self.batch, self.graph = 0, None
        self.times: list[float] = []

    def install(self, turn: Connection) -> None:
        from sglang.srt.model_executor.model_runner import ModelRunner

        _seed_weights()
        after(ModelRunner, "forward", self._after_step)
        after(torch.cuda.CUDAGraph, "replay", lambda graph: setattr(self, "graph", graph))
        turn.recv()  # SGLang is imported by now, and has not touched the GPU's memory.

    def _after_step(self, runner: Any, step: Any, *_others: Any, **_options: Any) -> None:
        batch = step.batch_size if step.forward_mode.is_decode() else 0
        if batch != self.batch:
            self.batch, self.times = batch, []
        self.times.append(time.perf_counter())
        if batch in self.batches and len(self.times) > 3 * STEPS + 4:
            self.batches.remove(batch)
            runs = [end - begin for begin, end in pairwise(self.times[4::STEPS])]
            figures = {"ms a step": statistics.median(runs) * 1e3 / STEPS} | self._time_graph(
                runner
            )
            with self.results.open("a") as file:
                print(
                    json.dumps({f"{batch} sequences, {k}": v for k, v in figures.items()}),
                    file=file,
                )

    def _time_graph(self, runner: Any) -> dict[str, float]:
        """Further replays feed the same tokens again, which spoils only these requests' text."""
        graph: Any = self.graph

        def work() -> None:
            for _ in range(STEPS):
                graph.replay()

        with measures.timed_replays(STEPS) as graph_ms:
            work()
        with measures.timed_kernels() as kernel_times:
            work()
        times = kernel_times()
        ours, stock = measures.gdn_only(times)
        print(f"Microseconds of {self.name} at {self.batch}:", json.dumps(times, indent=1))
        if bool(ours) == bool(stock) or bool(stock) != self.name.startswith("stock"):
            raise RuntimeError(f"{self.name} ran the wrong kernels")
        states = runner.req_to_token_pool.mamba_pool.mamba_cache
        layers, slots = states.temporal.shape[:2]
        return {
            "ms in the graph": graph_ms(),
            "us of GDN core a layer": sum((ours | stock).values()) / STEPS / layers,
            "MiB a request": states.mem_usage_bytes() / slots / 2**20,
        }


def _start(
    name: str, model: dict[str, Any], prepare: Callable[[], None], batches: list[int]
) -> Any:
    folder = Path(tempfile.mkdtemp())
    AutoConfig.for_model(**model).save_pretrained(folder)
    return start_engine(
        folder,
        prepare,
        load_format="dummy",
        mamba_ssm_dtype=ENGINES[name],
        disable_radix_cache=True,
        context_length=measures.STEP_TOKENS + 256,
        chunked_prefill_size=measures.STEP_TOKENS,
        max_running_requests=max(batches),
        max_total_tokens=measures.STEP_TOKENS + 256 * (max(batches) + 1),
        mem_fraction_static=0.9,
        cuda_graph_bs_decode=batches,
        cuda_graph_backend_prefill="disabled",
    )


def _generate(engine: Any, batch: int, length: int, tokens: int, **options: Any) -> Any:
    sampling = {"temperature": 0, "ignore_eos": True, "max_new_tokens": tokens}
    prompts = measures.seeded_prompts(batch, length)
    return engine.generate(input_ids=prompts, sampling_params=sampling, **options)


def _forced_log_probabilities(engine: Any) -> list[float]:
    outputs = _generate(engine, 8, 150, 40, return_logprob=True, token_ids_logprob=[FORCED_TOKEN])
    steps = (
        step for output in outputs for step in output["meta_info"]["output_token_ids_logprobs"]
    )
    return [step[0][0] for step in steps]


def _prefill_ms(engine: Any) -> float:
    begin = time.perf_counter()
    _generate(engine, 1, measures.STEP_TOKENS, 1)
    return (time.perf_counter() - begin) * 1e3


def measure(name: str, batches: list[int], parent: Connection) -> None:
    os.dup2(2, 1)  # The standard output is for the report.
    stock = name.startswith("stock")
    os.environ.update(SGLANG_PLUGINS="none" if stock else "deltafold", DELTAFOLD_STATE=name)
    with _start(name, measures.FOUR_LAYERS, _prepare_check, [8]) as engine:
        said = _forced_log_probabilities(engine)
        _prefill_ms(engine)
    parent.send(said)

    path = Path(tempfile.mkdtemp()) / "results"
    path.touch()
    prepare = partial(StepTimer(name, batches, path).install, parent)
    with _start(name, measures.QWEN3_5_4B, prepare, batches) as engine:
        for batch in batches:
            _generate(engine, batch, CONTEXT, 3 * STEPS + SPARE_TOKENS)
        results = {
            f"prompt of {measures.STEP_TOKENS}, ms": min(_prefill_ms(engine) for _ in range(4))
        }
    lines = path.read_text().splitlines()
    if len(lines) != len(batches):
        raise SystemExit(f"{name} did not decode a whole batch for long enough")
    for line in lines:
        results |= json.loads(line)
    parent.send(results)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--sequences", nargs="+", type=int, default=[1, 32, 128, 512])
    arguments = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    rows = take_turns(measure, arguments.engines, {"steps": sorted(set(arguments.sequences))})
    report("Steps in SGLang", "cuda", rows, arguments.json)


if __name__ == "__main__":
    main()
