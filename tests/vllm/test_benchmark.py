"""The benchmark's whole course at a tiny shape. Its figures mean nothing here."""

import contextlib
from unittest.mock import patch

import pytest

import deltafold as df
import engine_measures
import vllm_engine
import vllm_steps
from benchmark_runs import TINY_MODEL, reported_rows
from serving import CPU_SETTINGS, ON_GPU


@contextlib.contextmanager
def counted_calls(*_):
    """Stands in for what the GPU measures. It counts nothing outside the model's process."""
    with patch.object(df.Pages, "run", autospec=True, side_effect=df.Pages.run) as run:
        yield lambda: run.call_count


@contextlib.contextmanager
def timed_kernels():
    with counted_calls() as count:
        yield lambda: {"df::window": count()}


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="run the benchmark itself")
@pytest.mark.parametrize("workload", ["steps", "drafts", "ahead"])
def test_the_benchmark_runs(tmp_path, workload):
    vllm_steps.FOUR_LAYERS = vllm_steps.QWEN3_5_4B = TINY_MODEL
    vllm_steps.CHECK_BYTES = vllm_steps.CACHE_BYTES = 64 << 20
    vllm_steps.WORKLOADS[workload] = vllm_steps.WORKLOADS[workload]._replace(cases=[(2, 32)])
    vllm_steps.STEP_TOKENS = vllm_engine.STEP_TOKENS = 256
    start = vllm_engine.LLM
    vllm_engine.LLM = lambda folder, **settings: start(folder, **settings | CPU_SETTINGS)
    engine_measures.timed_replays, engine_measures.timed_kernels = counted_calls, timed_kernels
    rows = reported_rows(vllm_steps.main, tmp_path, "--rows", workload, "--engines", "f32", "int16")
    assert len(rows) == 5
    assert all(row["f32"] > 0 and row["int16"] > 0 for row in rows)
