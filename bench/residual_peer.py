"""Seeded gated residuals of transformers, and the stock code around them."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import deltafold as df

STREAMS, WIDTH, RANK, TOP_K = 4, 2560, 320, 10


def seed_mixer(mixer: Any) -> None:
    """transformers' initial values leave every gate near a half, which would hide a fault."""
    channels, rank = mixer.input_mix_weight_up.weight.shape
    for name, parameter in mixer.named_parameters():
        spread = {"hc_norm.weight": 0.3, "input_mix_weight_up.weight": 2 / rank**0.5}
        parameter.data.normal_(std=spread.get(name, mixer.hc_count / channels**0.5))


def stock_mixer(
    device: str,
    dtype: torch.dtype,
    shape: tuple[int, int, int] = (STREAMS, WIDTH, RANK),
    last: bool = False,
) -> Any:
    from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextGatedResidual

    count, width, rank = shape
    config: Any = SimpleNamespace(
        hc_count=count, hidden_size=width, hc_lowrank=rank, rms_norm_eps=1e-6
    )
    with torch.device(device):
        mixer = Qwen4ExpTextGatedResidual(config, use_combine=not last)
    seed_mixer(mixer)
    return mixer.to(dtype).requires_grad_(False)


def weights_of(mixer: Any) -> df.ResidualWeights:
    linears = (mixer.input_mix_weight_down, mixer.input_mix_weight_up, mixer.block_inject_weight)
    return df.ResidualWeights(
        mixer.hc_norm.weight.view(mixer.hc_count, -1),
        *(linear.weight for linear in linears if linear is not None),
        norm_adds_one=True,
    )


def gains_of(inject: Tensor) -> Tensor:
    """What transformers passes from a mixer to the write, where deltafold passes `inject`."""
    return 2 * torch.sigmoid(inject / inject.shape[-1])


def stock_write(streams: Tensor, block: Tensor, gains: Tensor) -> Tensor:
    """As the decoder layer does it; gives [T, n * d]."""
    return (streams + block.unsqueeze(-2) * gains.unsqueeze(-1)).flatten(-2)
