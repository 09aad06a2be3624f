"""The benchmark's whole course at a tiny shape. Its figures mean nothing here."""

import contextlib
import os
import time

import pytest
import torch

import engine_measures
import sglang_offline
import sglang_steps
from benchmark_runs import TINY_MODEL, reported_rows
from engine_hooks import ON_GPU


class Event:
    def __init__(self, enable_timing):
        self.time = None

    def record(self):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return (end.time - self.time) * 1e3


@contextlib.contextmanager
def timed_kernels():
    """There is no profile of kernels on a CPU, so this names what the graph launches."""
    import cpu_graphs

    cpu_graphs.launched.clear()
    times = {}
    yield lambda: times
    times |= {name.replace("Pages.", "df::"): float(n) for name, n in cpu_graphs.launched.items()}


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="run the benchmark itself")
def test_the_benchmark_runs(tmp_path):
    tiny = TINY_MODEL | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    engine_measures.FOUR_LAYERS = engine_measures.QWEN3_5_4B = tiny
    engine_measures.STEP_TOKENS, engine_measures.timed_kernels = 256, timed_kernels
    sglang_steps.STEPS, sglang_steps.SPARE_TOKENS = 2, 12
    sglang_offline.SETTINGS |= {"device": "cpu", "dtype": "float16"}
    os.environ["SGLANG_MAMBA_CONV_DTYPE"] = "float16"
    torch.cuda.Event = Event
    arguments = ["--sequences", "1", "2", "--engines", "stock-f32", "int16"]
    rows = reported_rows(sglang_steps.main, tmp_path, *arguments)
    assert len(rows) == 9
    assert all(row["stock-f32"] > 0 and row["int16"] > 0 for row in rows)
