"""Runs an engine's benchmark on a CPU. It changes globals, so a test needs a process of its own."""

import contextlib
import json
import multiprocessing
import sys
from functools import partial

import engine_measures
import harness

TINY_MODEL = engine_measures.FOUR_LAYERS | {
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


def reported_rows(main, folder, *arguments):
    harness.machine = str
    # Only a forked engine inherits the test's stand-ins.
    multiprocessing.get_context = partial(lambda get, _: get("fork"), multiprocessing.get_context)
    sys.argv = ["", "--json", *arguments]
    with (folder / "report").open("w") as file, contextlib.redirect_stdout(file):
        main()
    text = (folder / "report").read_text()
    rows = json.loads(text[text.rindex('{\n  "benchmark"') :])["rows"]
    print(*rows, sep="\n")
    return rows
