"""The CPU's Gated DeltaNet layer outside the tuned cases, beside ONNX Runtime: µs a layer."""

import torch

from cpu_gdn import Case, run_cases
from seeded import SHAPES


def variants(prefix: str, case: Case) -> dict[str, Case]:
    cases = {name: case._replace(shape=shape) for name, shape in SHAPES.items()}
    cases["bf16"] = case._replace(dtype=torch.bfloat16)
    cases["f16"] = case._replace(dtype=torch.float16)
    cases["kv-state"] = case._replace(states_by_key=True)
    cases["c3-history"] = case._replace(histories_by_channel=True)
    return {f"{prefix}-{name}": variant for name, variant in cases.items()}


CASES = {
    **{f"tokens{n}": Case([n]) for n in (1, 2, 3)},
    **{f"tokens{n}": Case([n], layers=12) for n in (5, 7, 9, 13, 17)},
    **{f"tokens{n}": Case([n], layers=4) for n in (33, 64)},
    **{f"tokens{n}": Case([n], layers=1) for n in (255, 1023)},
    "tokens32768-2/6": Case([32768], layers=1, shape=SHAPES["2/6"]),
    **{f"batch{n}": Case([1] * n, layers=max(1, 32 // n)) for n in (2, 3, 8, 64, 256)},
    "windows": Case([4] * 32, committed=False, layers=1),
    "mixed": Case([1] * 8 + [4] * 4 + [37, 300], layers=1),
    **variants("decode", Case([1])),
    **variants("prompt", Case([128], layers=2)),
}

if __name__ == "__main__":
    run_cases(__doc__, CASES, summarize=True)
