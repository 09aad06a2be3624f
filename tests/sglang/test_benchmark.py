"""The benchmark's whole course at a tiny shape. Its figures mean nothing here."""

import contextlib
import json
import multiprocessing
import os
import sys
import time
from functools import partial

import pytest
import torch

import engine_measures
import harness
import sglang_offline
import sglang_steps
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
    tiny = {
        "vocab_size": 1000,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 2,
    }
    tiny |= {"num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    tiny |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    engine_measures.FOUR_LAYERS = engine_measures.QWEN3_5_4B = engine_measures.FOUR_LAYERS | tiny
    engine_measures.STEP_TOKENS, engine_measures.timed_kernels = 256, timed_kernels
    sglang_steps.STEPS, sglang_steps.SPARE_TOKENS = 2, 12
    sglang_offline.SETTINGS |= {"device": "cpu", "dtype": "float16"}
    os.environ["SGLANG_MAMBA_CONV_DTYPE"] = "float16"
    torch.cuda.Event, harness.machine = Event, str
    multiprocessing.get_context = partial(lambda get, _: get("fork"), multiprocessing.get_context)
    sys.argv = ["", "--json", "--sequences", "1", "2", "--engines", "stock-f32", "int16"]
    with (tmp_path / "report").open("w") as file, contextlib.redirect_stdout(file):
        sglang_steps.main()
    text = (tmp_path / "report").read_text()
    rows = json.loads(text[text.rindex('{\n  "benchmark"') :])["rows"]
    print(*rows, sep="\n")
    assert len(rows) == 9
    assert all(row["stock-f32"] > 0 and row["int16"] > 0 for row in rows)
