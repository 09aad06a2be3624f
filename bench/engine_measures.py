"""The seeded model that the serving engines are timed on, and what is measured in any of them."""

import re
import statistics
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch

from seeded import real_gates

QWEN3_5_4B = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248320,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 32,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
FOUR_LAYERS = QWEN3_5_4B | {"num_hidden_layers": 4, "vocab_size": 32000}
STEP_TOKENS = 8192
_OUR_KERNELS = re.compile(r"\bdf(::|_)")
_STOCK_KERNELS = re.compile(
    r"gdn|delta_?rule|causal_conv1d|post_conv|layer_norm_fwd", re.IGNORECASE
)


def seed_weights(model: torch.nn.Module) -> None:
    """An engine's dummy weights are so small that a wrong layer would change nothing."""
    for name, weight in model.named_parameters():
        seed = zlib.crc32(name.encode())
        if name.endswith(("A_log", "dt_bias")):
            gates = real_gates(len(weight), torch.Generator().manual_seed(seed))
            weight.copy_(gates[name.endswith("dt_bias")])
        elif weight.ndim == 1:
            weight.fill_(name.endswith("linear_attn.norm.weight"))  # The other norms add 1.
        else:
            # Small steps of the residual amplify rounding less.
            scale = (
                0.1
                if name.endswith(("out_proj.weight", "o_proj.weight", "down_proj.weight"))
                else 1
            )
            generator = torch.Generator(weight.device).manual_seed(seed)
            weight.normal_(0, scale * weight.shape[-1] ** -0.5, generator=generator)


def seeded_prompts(batch: int, length: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(length)
    return torch.randint(1000, (batch, length), generator=generator).tolist()


@contextmanager
def timed_replays(steps: int) -> Iterator[Callable[[], float]]:
    """Gives the GPU's ms in the CUDA graph of the last steps, which no slow host hides.

    The graph holds the model's layers, but neither the logits nor the sampling.
    """
    spans, replay = [], torch.cuda.CUDAGraph.replay

    def timed_replay(graph: torch.cuda.CUDAGraph) -> None:
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        begin.record()
        replay(graph)
        end.record()
        spans.append((begin, end))

    def mean() -> float:
        torch.cuda.synchronize()
        return statistics.mean(float(begin.elapsed_time(end)) for begin, end in spans[-steps:])

    with patch.object(torch.cuda.CUDAGraph, "replay", timed_replay):
        yield mean


@contextmanager
def timed_kernels() -> Iterator[Callable[[], dict[str, float]]]:
    """Gives, once it has been left, the microseconds spent in each GPU kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield lambda: {
            event.key: event.device_time_total
            for event in profile.key_averages()
            if event.device_time_total
        }


def gdn_only(times: dict[str, float]) -> tuple[dict[str, float], dict[str, float]]:
    """The entries of deltafold's kernels, and those of the engine's own for the layer."""
    ours = {name: spent for name, spent in times.items() if _OUR_KERNELS.search(name)}
    others = (name for name in times if name not in ours)
    return ours, {name: times[name] for name in others if _STOCK_KERNELS.search(name)}
