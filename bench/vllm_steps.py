"""Whole steps of vLLM, with and without the plug-in, on a model of Qwen3.5-4B's shape.

deltafold must be installed, so that vLLM finds the plug-in. Each engine has a process. All compile
their kernels at once and are checked, on a model of four layers. Then they take turns on the GPU.
"""

import gc
import json
import os
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from engine_measures import FOUR_LAYERS, QWEN3_5_4B, STEP_TOKENS, gdn_only
from engine_turns import take_turns
from harness import parser_for, report
from vllm_worker import in_worker

# The first engine is the one that the others are checked and timed against.
ENGINES: dict[str, dict[str, Any]] = {
    "default": {},
    "replayssm": {"use_replayssm": True},
    "bf16": {"mamba_ssm_cache_dtype": "bfloat16"},
    "bf16-replayssm": {"mamba_ssm_cache_dtype": "bfloat16", "use_replayssm": True},
    "f32": {},
    "int16": {},
    "int8": {},
}
OURS = ("f32", "int16", "int8")
CHECK_BYTES, CACHE_BYTES = 3 << 29, 41 << 30


class Workload(NamedTuple):
    cases: list[tuple[int, int]]  # Sequences, and the length of their prompts.
    drafts: int = 0
    # The scheduler gets a process of its own and runs two steps ahead, so that its time and the
    # worker's overlap, where by default they add up.
    schedules_ahead: bool = False


WORKLOADS = {
    "steps": Workload([(1, 32), (32, 32), (128, 32), (512, 32), (32, 8000)]),
    "drafts": Workload([(1, 32), (32, 32), (128, 32)], drafts=3),
    "ahead": Workload([(128, 32), (512, 32)], schedules_ahead=True),
}


def engine_settings(name: str, workload: Workload) -> dict[str, Any]:
    batches, drafts = sorted({batch for batch, _ in workload.cases}), workload.drafts
    settings = {
        "graph_sizes": [batch * (1 + drafts) for batch in batches],
        "max_num_seqs": batches[-1],
        "mamba_ssm_cache_dtype": "float32",
    }
    if workload.schedules_ahead:
        settings |= {"distributed_executor_backend": "mp", "async_scheduling_depth": 3}
    if drafts:
        # Seeded weights would accept nothing, so all drafts but the last are accepted by decree.
        settings["speculative_config"] = {
            "method": "ngram",
            "num_speculative_tokens": drafts,
            "prompt_lookup_max": 3,
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_rates": [1.0] * (drafts - 1) + [0.0],
        }
    return settings | ENGINES[name]


def measure(name: str, workload: Workload, parent: Connection) -> None:
    os.dup2(2, 1)  # vLLM logs to the standard output, which is for the report.
    os.environ.update(VLLM_PLUGINS="deltafold" if name in OURS else "", DELTAFOLD_STATE=name)
    import torch

    import vllm_engine as engine

    settings = engine_settings(name, workload)
    llm = engine.start(FOUR_LAYERS, kv_cache_memory_bytes=CHECK_BYTES, **settings)
    said = engine.forced_log_probabilities(llm)
    engine.prefill_ms(llm, STEP_TOKENS)
    llm.llm_engine.engine_core.shutdown()
    del llm
    gc.collect()
    torch.cuda.empty_cache()
    parent.send(said)
    parent.recv()

    llm = engine.start(QWEN3_5_4B, kv_cache_memory_bytes=CACHE_BYTES, **settings)
    results: dict[str, float] = {}
    for batch, context in workload.cases:
        with (
            in_worker(llm, "timed_replays", 96) as graph_ms,
            engine.timed_scheduler(llm, 96) as scheduler_ms,
        ):
            milliseconds, tokens = engine.decode(llm, batch, context)
        case = f"{batch} sequences of {context}"
        results |= {f"{case}, ms": milliseconds, f"{case}, ms in the graph": graph_ms()}
        results[f"{case}, ms in the scheduler"] = scheduler_ms()
        if workload.drafts:
            results[f"{case}, tokens/s"] = batch * tokens / milliseconds * 1e3
    if not workload.drafts:
        results[f"prompt of {STEP_TOKENS}, ms"] = engine.prefill_ms(llm, STEP_TOKENS)
    results["MiB a request"] = llm.collective_rpc("state_bytes")[0] / 2**20

    with in_worker(llm, "timed_kernels") as kernel_times:
        engine.decode(llm, settings["max_num_seqs"], 32, 8)
    times = kernel_times()
    ours, stock = gdn_only({kernel: spent / sum(times.values()) for kernel, spent in times.items()})
    print(f"Shares of {name}:", json.dumps(ours | stock, indent=1))
    if (bool(ours), bool(stock)) != (name in OURS, name not in OURS):
        raise SystemExit(f"{name} ran the wrong kernels")
    parent.send(results)


def main() -> None:
    parser = parser_for(__doc__, WORKLOADS)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    arguments = parser.parse_args()
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    workloads = {row: WORKLOADS[row] for row in arguments.rows}
    rows = take_turns(measure, arguments.engines, workloads)
    report("Whole steps in vLLM", "cuda", rows, arguments.json)


if __name__ == "__main__":
    main()
