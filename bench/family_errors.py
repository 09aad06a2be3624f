"""The error of chunked bf16 prompts beside FLA's, with decay per channel and with beta doubled.

The reference is the exact path in float32. FLA runs the first configuration of each kernel.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.kda import chunk_kda
from torch import Tensor

import deltafold.fla
import fla_peer
from harness import Row, parser_for, report
from seeded import relative_error

TOKENS, HEADS, SIZE = 4096, 4, 128
FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "per head": (deltafold.fla.chunk_gated_delta_rule, chunk_gated_delta_rule),
    "per channel": (deltafold.fla.chunk_kda, chunk_kda),
}


class Gates(NamedTuple):
    beta: float | None  # With one key throughout. None draws the keys and beta.
    log_decay: float  # Channels have up to twice this.


INPUTS = {
    "distinct keys": Gates(None, -0.03),
    "one key, beta 0.835": Gates(0.835, -0.001),
    "one key, beta 1.99": Gates(1.99, -0.001),
    "one key, beta 2, no decay": Gates(2 - 1e-8, 0),
}


def inputs_for(decay: str, gates: Gates) -> dict[str, Tensor]:
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, TOKENS, HEADS, SIZE).bfloat16()
    logit = torch.randn(1, TOKENS, HEADS)
    if gates.beta is not None:
        k[:] = k[:, :1].clone()
        logit.fill_(math.log(gates.beta / (2 - gates.beta)))
    g = torch.full((1, TOKENS, HEADS), float(gates.log_decay))
    if decay == "per channel":
        g = g[..., None] * 2 * torch.rand(HEADS, SIZE)
    return {"q": q, "k": k, "v": v, "g": g, "beta": logit.bfloat16()}


def rows() -> Iterator[Row]:
    options = ("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval")
    flags = dict.fromkeys((*options, "output_final_state"), True)
    for decay, name in product(FUNCTIONS, INPUTS):
        inputs = {key: x.cuda() for key, x in inputs_for(decay, INPUTS[name]).items()}
        ours, theirs = FUNCTIONS[decay]
        wanted = ours(**{key: x.float() for key, x in inputs.items()}, **flags)
        row: Row = {"case": f"{decay}, {name}"}
        for who, function in (("ours", ours), ("FLA", theirs)):
            results = zip(("o", "state"), function(**inputs, **flags), wanted, strict=True)
            row |= {f"{part} {who}": 1e4 * relative_error(a, b) for part, a, b in results}
        yield row


def main() -> None:
    options, found = parser_for(__doc__).parse_args(), list[Row]()
    with torch.inference_mode():
        fla_peer.compile_share(lambda: found.extend(rows()), 0, fla_peer.MOST_CONFIGURATIONS)
    report("Relative L2 error in 1e-4", "cuda", found, options.json)


if __name__ == "__main__":
    main()
