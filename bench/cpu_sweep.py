"""The CPU's Gated DeltaNet layer outside the tuned cases, beside ONNX Runtime: µs a layer."""

import torch

from cpu_gdn import Case, run_cases
from seeded import LAYERS, SHAPES


def variants(prefix: str, case: Case) -> dict[str, Case]:
    cases = {name: case._replace(shape=shape) for name, shape in SHAPES.items()}
    cases["bf16"] = case._replace(dtype=torch.bfloat16)
    cases["f16"] = case._replace(dtype=torch.float16)
    cases["transposed"] = case._replace(transposed=True)
    return {f"{prefix}-{name}": variant for name, variant in cases.items()}


CASES = {
    **{f"tokens{n}": Case([n]) for n in (2, 3, 5, 7, 9, 13, 17)},
    **{f"tokens{n}": Case([n], layers=2) for n in (33, 64, 255)},
    **{f"batch{n}": Case([1] * n, layers=1) for n in (8, 64, 256)},
    "mixed": Case([1] * 8 + [4] * 4 + [37, 300], layers=1),
    **variants("decode", Case([1], layers=LAYERS)),
    **variants("prompt", Case([128], layers=1)),
}

if __name__ == "__main__":
    run_cases(__doc__, "GDN layer, µs", CASES)
