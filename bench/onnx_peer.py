"""ONNX Runtime's three Gated DeltaNet operators, on buffers that are bound once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper
from torch import Tensor
from torch.nn import functional

import deltafold as df


class Operator(NamedTuple):
    name: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    attributes: dict[str, Any]


class Graph:
    """Operators in one session, so that a run's fixed cost is paid once for all layers."""

    def __init__(self, operators: Sequence[Operator]) -> None:
        inputs: dict[str, Tensor] = {}
        outputs: dict[str, Tensor] = {}

        def register(tensors: dict[str, Tensor], prefix: str, tensor: Tensor | None) -> str:
            if tensor is None:
                return ""
            name = f"{prefix}{len(tensors)}"
            tensors[name] = tensor
            return name

        nodes = [
            helper.make_node(
                operator.name,
                [register(inputs, "in", tensor) for tensor in operator.inputs],
                [register(outputs, "out", tensor) for tensor in operator.outputs],
                domain="com.microsoft",
                **operator.attributes,
            )
            for operator in operators
        ]
        declared = (
            [helper.make_tensor_value_info(n, TensorProto.FLOAT, t.shape) for n, t in side.items()]
            for side in (inputs, outputs)
        )
        model = helper.make_model(
            helper.make_graph(nodes, "gdn", *declared),
            opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
            ir_version=10,
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Its threads spin during a run, but not on into deltafold's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        self._buffers = (inputs, outputs)
        self._binding = self._session.io_binding()
        for bind, side in (self._binding.bind_input, inputs), (self._binding.bind_output, outputs):
            for name, tensor in side.items():
                assert tensor.is_contiguous()
                bind(name, "cpu", 0, np.float32, list(tensor.shape), tensor.data_ptr())

    def __call__(self) -> None:
        self._session.run_with_iobinding(self._binding)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


class Layer:
    """The operators of one layer, each run once here to give the next its inputs.

    The L2 norms, the gates and the transposes for the convolution's faster, channels-first form
    lie between the operators. PyTorch computes them here, and they are not part of the peer's time.
    The peer cannot verify without writing a state, so it then writes to a second buffer.
    """

    def __init__(
        self,
        weights: df.GdnWeights,
        inputs: Sequence[Tensor],
        state: Tensor,
        history: Tensor,
        commit: bool,
    ) -> None:
        shape, tensors = weights.shape, weights.tensors()
        qkv, z, a, b = inputs  # [sequences, tokens, width]
        state, history, qkv = _copy(state.mT), _copy(history.mT), _copy(qkv.mT)
        self.new_state = state if commit else torch.empty_like(state)
        x, o, self.y = torch.empty_like(qkv), torch.empty_like(z), torch.empty_like(z)

        conv = Operator(
            "CausalConvWithState",
            [qkv, tensors["conv_weight"][:, None], None, history],
            [x, torch.empty_like(history)],
            {"activation": "silu"},
        )
        Graph([conv])()

        q, k, v = _copy(x.mT).split([shape.key_width, shape.key_width, shape.value_width], dim=2)
        q, k = (part.unflatten(2, (shape.key_heads, -1)) for part in (q, k))
        q, k = ((p * (p.square().sum(3, keepdim=True) + 1e-6).rsqrt()).flatten(2) for p in (q, k))
        log_decay = -tensors["A_log"].exp() * functional.softplus(a + tensors["dt_bias"])
        self.recurrence = Operator(
            "LinearAttention",
            [q, k, _copy(v), state, log_decay, b.sigmoid()],
            [o, self.new_state],
            {"q_num_heads": shape.key_heads, "kv_num_heads": shape.value_heads},
        )
        norm = Operator("GatedRMSNorm", [o, tensors["norm_weight"], z], [self.y], {"epsilon": 1e-6})
        Graph([self.recurrence])()
        Graph([norm])()
        self.operators = [conv, self.recurrence, norm]
