"""What a call of deltafold.gdn costs the host beyond the same call from C, in µs.

The layer is tiny, so that neither the arithmetic nor a GPU's queue hides the cost.
"""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import deltafold as df
from deltafold import _native
from harness import Row, Timer, host_timer, medians, parser_for, report
from seeded import gdn_inputs, gdn_pools, gdn_weights

SHAPE = df.GdnShape(1, 1, 16, 16)
CALLS = 200
WORKSPACE_BYTES = 1 << 26


def load_c_loop() -> Callable[..., int]:
    """Builds call_loop.c against the very library that the extension holds."""
    here = Path(__file__).parent
    ctypes.CDLL(_native.__file__, ctypes.RTLD_GLOBAL)
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/call_loop.so"
        flags = ["-O2", "-shared", "-fPIC", f"-I{here.parent / 'include'}"]
        subprocess.run(["cc", *flags, str(here / "call_loop.c"), "-o", library], check=True)
        return ctypes.CDLL(library).call_loop


def measure(c_loop: Callable[..., int], device: str, indexed: bool, allocate: bool) -> Row:
    weights = gdn_weights(SHAPE, device)
    qkv, z, a, b = gdn_inputs(SHAPE, 1, device)
    state, history = gdn_pools(weights)
    y = torch.empty_like(z)
    out = None if allocate else y
    slots, bounds = (
        torch.tensor(values, dtype=torch.int32, device=device) if indexed else None
        for values in ([0], [0, 1])
    )
    workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    tensors = [*weights.tensors().values(), qkv, z, a, b, state, history, y]
    pointers = [t if t is None else t.data_ptr() for t in (*tensors, slots, bounds, workspace)]
    c_arguments = (
        (ctypes.c_int32 * 5)(*SHAPE.native()),
        (ctypes.c_void_p * len(pointers))(*pointers),
        ctypes.c_size_t(WORKSPACE_BYTES),
        ctypes.c_bool(device != "cpu"),
        torch.get_num_threads(),
    )

    def from_c() -> None:
        if status := c_loop(CALLS, *c_arguments):
            raise SystemExit(f"the C call failed with status {status}")

    def from_python() -> None:
        for _ in range(CALLS):
            df.gdn(weights, qkv, z, a, b, state, history, cu_seqlens=bounds, slots=slots, out=out)

    def on_an_empty_queue(work: Callable[[], None]) -> Timer:
        def timer() -> float:
            df.check_faults()
            return host_timer(work, CALLS)()

        return timer

    times = medians({"C": on_an_empty_queue(from_c), "Python": on_an_empty_queue(from_python)}, 51)
    name = ("slots and cu_seqlens" if indexed else "one sequence") + ("" if allocate else ", out=")
    return {"case": name, **times, "overhead": times["Python"] - times["C"]}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    c_loop = load_c_loop()
    with torch.inference_mode():
        rows = [
            measure(c_loop, options.device, indexed, allocate)
            for indexed in (False, True)
            for allocate in (True, False)
        ]
    report("Host time of one call, µs", options.device, rows, options.json)


if __name__ == "__main__":
    main()
