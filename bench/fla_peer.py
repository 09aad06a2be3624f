"""The Gated DeltaNet layer from FLA's kernels: convolution, recurrence and gated norm."""

import gc
from collections.abc import Callable, Sequence
from functools import partial

import torch
from fla.modules.causal_conv1d.ops import causal_conv1d, causal_conv1d_update
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd
from torch import Tensor
from torch.nn import functional
from triton.runtime import Autotuner
from triton.testing import do_bench

import deltafold as df

MOST_CONFIGURATIONS = 24  # of the convolution step; any beyond it are compiled when tuned


class Layer:
    """One layer with its own copy of the state, in FLA's layouts.

    The gates and L2 norms run inside FLA's recurrence, which updates the state in place. When a
    call brings several rows, q, k and v are copied apart after the convolution, as FLA requires.
    A window's history is not stored, which spares FLA a launch.
    """

    def __init__(
        self,
        weights: df.GdnWeights,
        inputs: Sequence[Tensor],
        state: Tensor,
        history: Tensor,
        commit: bool,
        chunked: bool = False,
    ) -> None:
        self.weights, self.tensors = weights, weights.tensors()
        self.commit, self.chunked = commit, chunked
        self.qkv, self.z, self.a, self.b = (x.unflatten(0, (len(state), -1)) for x in inputs)
        self.state = state.mT.clone(memory_format=torch.contiguous_format)
        self.history = functional.pad(history.transpose(1, 2), (1, 0)).contiguous()
        self.features = self._convolve(self.history.clone())

    def _convolve(self, history: Tensor) -> list[Tensor]:
        shape, weight = self.weights.shape, self.tensors["conv_weight"]
        if self.qkv.shape[1] == 1:
            x, _ = causal_conv1d_update(self.qkv, history, weight=weight, activation="silu")
        else:
            x, _ = causal_conv1d(self.qkv, weight, initial_state=history, activation="silu")
        parts = x.split([shape.key_width, shape.key_width, shape.value_width], dim=2)
        heads = (shape.key_heads, shape.key_heads, shape.value_heads)
        return [p.contiguous().unflatten(2, (n, -1)) for p, n in zip(parts, heads, strict=True)]

    def recurrence(self, features: Sequence[Tensor] | None = None) -> Tensor:
        shared = {
            "g": self.a.contiguous(),
            "beta": self.b.contiguous(),
            "A_log": self.tensors["A_log"],
            "dt_bias": self.tensors["dt_bias"],
            "scale": self.weights.shape.key_size**-0.5,
            "initial_state": self.state,
            "use_qk_l2norm_in_kernel": True,
            "use_beta_sigmoid_in_kernel": True,
        }
        o: Tensor
        if self.chunked:
            o, _ = chunk_gated_delta_rule(
                *features or self.features,
                use_gate_in_kernel=True,
                output_final_state=self.commit,
                **shared,
            )
        else:
            o, _ = fused_recurrent_gated_delta_rule_fwd(
                *features or self.features, inplace_final_state=self.commit, **shared
            )
        return o

    def __call__(self) -> Tensor:
        o = self.recurrence(self._convolve(self.history))
        norm, gate = self.tensors["norm_weight"], self.weights.gate
        y: Tensor = rms_norm_gated(o, self.z.view_as(o), norm, None, activation=gate)
        return y


def _autotuners() -> list[Autotuner]:
    return [found for found in gc.get_objects() if issubclass(type(found), Autotuner)]


def shorten_autotuning() -> None:
    """Times each configuration for 3 ms, some tens of launches, instead of Triton's 100 ms."""
    for tuner in _autotuners():
        tuner.do_bench = partial(do_bench, warmup=1, rep=3)


def compile_share(work: Callable[[], object], share: int, shares: int) -> None:
    """Compiles one share of the configurations that `work` would autotune, into Triton's cache."""
    tuners = {tuner: tuner.configs for tuner in _autotuners()}
    for index in range(share, MOST_CONFIGURATIONS, shares):
        for tuner, configs in tuners.items():
            tuner.configs = [configs[index % len(configs)]]
        work()
    for tuner, configs in tuners.items():
        tuner.configs = configs
    torch.cuda.synchronize()
