"""Confirms that a device gives the pinned bits, then times the layer on it."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

import deltafold as df
from deltafold import _golden
from deltafold._mps import MpsRuntime
from deltafold._runtime import runtime_for

_HEADLINE = df.GdnShape(16, 48, 128, 128)
_TRIALS = 5


def check_bits(device: torch.device) -> bool:
    runtime = runtime_for(device)
    if isinstance(runtime, MpsRuntime):
        runtime.skip_self_test()
    passed = True
    for name, case in _golden.ALL.items():
        got = _golden.hash_of(case, device)
        verdict = "same bits" if got == case.pinned else f"DIFFERS: {got}, not {case.pinned}"
        print(f"{name:<28}{verdict}", flush=True)
        passed &= got == case.pinned
    df.check_faults()
    return passed


def _timed_cases(
    device: torch.device, layers: int, prompt: int
) -> Iterator[tuple[str, Sequence[Callable[[], object]]]]:
    """A call for each layer, so that the states do not stay in a cache."""
    draws = _golden.Draws(device, torch.float32 if device.type == "cpu" else torch.bfloat16)
    weights = draws.weights(_HEADLINE)
    first = draws.pools(_HEADLINE)
    pools = [[pool.clone() for pool in first] for _ in range(layers)]
    for name, tokens, commit in (
        ("decode", 1, None),
        ("verify 4", 4, 0),
        ("verify 8", 8, 0),
        (f"exact prefill {prompt}", prompt, None),
    ):
        qkv, z, a, b = draws.inputs(_HEADLINE, tokens)
        layer = partial(df.gdn, weights, qkv, z, a, b, commit=commit, exact=True)
        used = pools if tokens <= 8 else pools[:2]
        yield name, [partial(layer, state, history) for state, history in used]

    count, width = 4, 2560
    norm = df.ResidualWeights(draws.uniform("norm", 2, count, width))
    streams = draws.uniform("streams", 2, prompt, count, width)
    write = draws.uniform("block", 2, prompt, width), draws.uniform("inject", 2, prompt, count)
    yield f"write + norm {prompt}", [partial(df.residual_norm, norm, streams, *write)] * 2


def print_times(device: torch.device, layers: int, prompt: int) -> None:
    print("\nMicroseconds a call in the shapes of Qwen3.8-Flash-Next, with Python's own time:")
    for name, calls in _timed_cases(device, layers, prompt):
        seconds = []
        for _ in range(1 + _TRIALS):
            start = time.perf_counter()
            for call in calls:
                call()
            df.check_faults()  # waits for the device
            seconds.append((time.perf_counter() - start) / len(calls))
        print(f"{name:<28}{1e6 * statistics.median(seconds[1:]):>10.1f}", flush=True)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m deltafold.check", description=__doc__)
    best = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    parser.add_argument("--device", default=str(best), help="cpu, cuda or mps (%(default)s)")
    parser.add_argument("--layers", type=_positive, default=36, help="to time (%(default)s)")
    parser.add_argument("--prompt", type=_positive, default=2048, help="tokens (%(default)s)")
    options = parser.parse_args(arguments)
    try:
        device = torch.empty(1, device=options.device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        first_sentence = str(error).split(". ")[0]
        parser.error(f"PyTorch cannot use {options.device} here: {first_sentence}")
    print(f"deltafold {df.__version__}, PyTorch {torch.__version__}, {device}\n")
    try:
        if not check_bits(device):
            print(f"\n{device} does not give the pinned bits.", file=sys.stderr)
            return 1
        print_times(device, options.layers, options.prompt)
    except (RuntimeError, ValueError) as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
