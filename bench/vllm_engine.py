"""A vLLM engine with seeded weights, and what can be measured on it."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from transformers import AutoConfig
from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from engine_measures import STEP_TOKENS, seeded_prompts


def start(model: dict[str, Any], graph_sizes: list[int], **settings: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(**model).save_pretrained(folder)
        graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": graph_sizes}
        llm = LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=STEP_TOKENS + 256,
            max_num_batched_tokens=STEP_TOKENS,
            enable_prefix_caching=False,
            gpu_memory_utilization=0.02,  # Only checked at the start: the cache's size is given.
            compilation_config={"mode": 0, **graphs},
            worker_extension_cls="vllm_worker.Extension",
            **settings,
        )
    llm.collective_rpc("seed_weights")
    return llm


def _prompts(batch: int, length: int) -> list[dict[str, list[int]]]:
    return [{"prompt_token_ids": row} for row in seeded_prompts(batch, length)]


def _greedy(tokens: int | None, **options: Any) -> Any:
    common = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    return SamplingParams(max_tokens=tokens, **common, **options)


def forced_log_probabilities(llm: Any) -> list[float]:
    """Of one token said again and again after 8 prompts, so that all engines say the same."""
    prompts = [
        {"prompt_token_ids": [*prompt["prompt_token_ids"], 7, 7]} for prompt in _prompts(8, 150)
    ]
    outputs = llm.generate(prompts, _greedy(40, allowed_token_ids=[7], logprobs=0), use_tqdm=False)
    return [step[7].logprob for output in outputs for step in output.outputs[0].logprobs]


def prefill_ms(llm: Any, length: int) -> float:
    def once() -> float:
        prompts, begin = _prompts(1, length), time.perf_counter()
        llm.generate(prompts, _greedy(1), use_tqdm=False)
        return (time.perf_counter() - begin) * 1e3

    return min(once() for _ in range(4))


def decode(llm: Any, batch: int, context: int, steps: int = 32) -> tuple[float, float]:
    """Milliseconds a step in the median of three runs, and a sequence's tokens a step."""
    engine, names = llm.llm_engine, [str(index) for index in range(batch)]
    # Only the last request reports its tokens as they come.
    kinds = [RequestOutputKind.FINAL_ONLY] * (batch - 1) + [RequestOutputKind.DELTA]
    for name, prompt, kind in zip(names, _prompts(batch, context), kinds, strict=True):
        engine.add_request(name, prompt, _greedy(None, output_kind=kind))

    def run(count: int) -> tuple[float, int]:
        begin, tokens = time.perf_counter(), 0
        for _ in range(count):
            for output in engine.step():
                if output.finished:
                    raise SystemExit("a request ended while it was being timed")
                tokens += len(output.outputs[0].token_ids)
        return (time.perf_counter() - begin) * 1e3 / count, tokens

    while not run(1)[1]:
        pass
    run(4)
    milliseconds, tokens = sorted(run(steps) for _ in range(3))[1]
    engine.abort_request(names)
    for _ in range(3):  # Steps that were already in flight.
        if engine.has_unfinished_requests():
            engine.step()
    return milliseconds, tokens / steps


@contextmanager
def timed_scheduler(llm: Any, steps: int) -> Iterator[Callable[[], float]]:
    """Gives the host's median ms a step in vLLM's scheduler, which no kernel can shorten."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    spans: dict[str, list[float]] = {"schedule": [], "update_from_output": []}

    def timed(times: list[float], method: Any, *arguments: Any, **options: Any) -> Any:
        begin = time.perf_counter()
        result = method(*arguments, **options)
        times.append((time.perf_counter() - begin) * 1e3)
        return result

    methods = {name: partial(timed, spans[name], getattr(scheduler, name)) for name in spans}
    with patch.multiple(scheduler, **methods):  # type: ignore[call-overload]
        yield lambda: sum(statistics.median(times[-steps:]) for times in spans.values())
