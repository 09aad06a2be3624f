"""FLA's inference functions for the gated delta rule and KDA, with its signatures and layouts."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deltafold._checks import require_tensor
from deltafold._gdn import gdn_delta
from deltafold.integrations.fla.fit import resize, start_final_state

_HEAD_STEP, _LARGEST_HEAD = 16, 256  # the head sizes that the kernels take


class _Gates(NamedTuple):
    g: Tensor  # [B, T, HV] or [B, T, HV, K]: the log of the decay, or with A_log the raw input
    beta: Tensor
    A_log: Tensor | None
    dt_bias: Tensor | None  # [HV] or [HV, K]
    beta_is_logit: bool
    doubles_beta: bool
    log_decay_bound: float | None = None


class _Options(NamedTuple):
    scale: float | None
    output_final_state: bool
    normalize_qk: bool
    state_v_first: bool
    cu_seqlens: Tensor | None
    exact: bool
    dtype: torch.dtype  # of o
    owns_initial: bool = False  # it is a copy, which may be written


def _require_shape(name: str, tensor: object, layout: str, *shape: int) -> None:
    found = require_tensor(name, tensor, len(shape)).shape
    if found != shape:
        raise ValueError(f"{name} must have shape {layout} = {list(shape)}, not {list(found)}")


def _refuse(**unsupported: bool) -> None:
    for name, is_used in unsupported.items():
        if is_used:
            raise NotImplementedError(f"deltafold does not support {name}")


def _read_layout(state_v_first: bool, transpose_state_layout: bool | None) -> bool:
    if transpose_state_layout is None:
        return state_v_first
    if state_v_first:
        raise ValueError("give state_v_first or transpose_state_layout, not both")
    return transpose_state_layout


def _check_hints(cu_seqlens: Tensor | None, use_graph: bool, max_num_seqs: int | None) -> None:
    if use_graph and cu_seqlens is not None and max_num_seqs not in (None, len(cu_seqlens) - 1):
        raise ValueError(f"cu_seqlens must have max_num_seqs + 1 entries, not {len(cu_seqlens)}")


def _check_beta(beta: Tensor | None, is_logit: bool, allow_neg_eigval: bool) -> None:
    if isinstance(beta, Tensor) and beta.ndim == 4:
        raise NotImplementedError("deltafold does not support a beta for each of a head's values")
    if allow_neg_eigval and not is_logit:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")


def _read_gates(
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    use_gate_in_kernel: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    use_beta_sigmoid_in_kernel: bool,
    allow_neg_eigval: bool,
) -> _Gates:
    batch, length, heads, _ = require_tensor("v", v, 4).shape
    _check_beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    elif A_log is None or g is None:
        raise ValueError("use_gate_in_kernel needs g and A_log")
    else:
        _require_shape("A_log", A_log, "[HV]", heads)
        dt_bias = torch.zeros_like(A_log) if dt_bias is None else dt_bias
        _require_shape("dt_bias", dt_bias, "[HV]", heads)
        A_log, dt_bias = A_log.contiguous(), dt_bias.contiguous()
    g = v.new_zeros(batch, length, heads) if g is None else g
    beta = v.new_ones(batch, length, heads) if beta is None else beta
    _require_shape("g", g, "[B, T, HV]", batch, length, heads)
    _require_shape("beta", beta, "[B, T, HV]", batch, length, heads)
    return _Gates(g, beta, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval)


def _read_rates(name: str, given: Tensor | None, like: Tensor, *shape: int) -> Tensor:
    """FLA reads these as flat memory, and models store them in several shapes."""
    if given is None:
        return like.new_zeros(shape)
    if require_tensor(name, given, 1, 2, 3, 4).numel() != math.prod(shape):
        raise ValueError(f"{name} must have {math.prod(shape)} elements, not {given.numel()}")
    return given.reshape(shape).contiguous()


def _read_kda_gates(
    q: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    use_gate_in_kernel: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    beta_is_logit: bool,
    allow_neg_eigval: bool,
) -> _Gates:
    batch, length, heads, _ = require_tensor("v", v, 4).shape
    key_size = require_tensor("q", q, 4).shape[3]
    _check_beta(beta, beta_is_logit, allow_neg_eigval)
    _require_shape("g", g, "[B, T, HV, K]", batch, length, heads, key_size)
    _require_shape("beta", beta, "[B, T, HV]", batch, length, heads)
    if not use_gate_in_kernel:
        return _Gates(g, beta, None, None, beta_is_logit, allow_neg_eigval)
    if lower_bound is not None and not -math.inf < lower_bound < 0:
        raise ValueError(f"lower_bound must be negative and finite, not {lower_bound}")
    A_log = _read_rates("A_log", A_log, g, heads)
    dt_bias = _read_rates("dt_bias", dt_bias, g, heads, key_size)
    return _Gates(g, beta, A_log, dt_bias, beta_is_logit, allow_neg_eigval, lower_bound)


def _count_sequences(batch: int, cu_seqlens: Tensor | None) -> int:
    if cu_seqlens is None:
        return batch
    if batch != 1:
        raise ValueError(f"with cu_seqlens the batch size must be 1, not {batch}")
    if len(require_tensor("cu_seqlens", cu_seqlens, 1)) < 2:
        raise ValueError("cu_seqlens must have at least 2 entries")
    return len(cu_seqlens) - 1


def _run_kernels(
    q: Tensor, k: Tensor, v: Tensor, gates: _Gates, initial: Tensor | None, options: _Options
) -> tuple[Tensor, Tensor | None]:
    """For head sizes that the kernels take. The caller's initial state is never written."""
    batch, length, heads, value_size = v.shape
    key_size, tokens = q.shape[3], batch * length
    sequences = _count_sequences(batch, options.cu_seqlens)
    head = (value_size, key_size) if options.state_v_first else (key_size, value_size)
    source = slots = None
    cu_seqlens = options.cu_seqlens
    if initial is None:
        stored = sequences if options.output_final_state else 1
        state = v.new_zeros(stored, heads, *head, dtype=torch.float32)
        if stored < sequences:
            slots = v.new_zeros(sequences, dtype=torch.int32)
    elif initial.dtype != torch.float32 or not initial.is_contiguous():
        state = initial.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    elif options.owns_initial or not options.output_final_state:
        state = initial
    elif tokens == 0:
        state = initial.clone()
    elif cu_seqlens is None:
        source, state = initial, torch.empty_like(initial)
    else:
        source = initial
        state, cu_seqlens = start_final_state(initial, cu_seqlens)

    o = v.new_empty(batch, length, heads, value_size, dtype=options.dtype)
    if tokens > 0:
        gdn_delta(
            q.reshape(tokens, -1),
            k.reshape(tokens, -1),
            v.reshape(tokens, -1),
            None,
            gates.beta.reshape(tokens, heads),
            state if options.state_v_first else state.mT,
            None if options.output_final_state else 0,
            cu_seqlens,
            slots,
            options.exact,
            log_decay=gates.g.reshape(tokens, -1),
            normalize_qk=options.normalize_qk,
            q_scale=key_size**-0.5 if options.scale is None else options.scale,
            A_log=gates.A_log,
            dt_bias=None if gates.dt_bias is None else gates.dt_bias.flatten(),
            beta_is_logit=gates.beta_is_logit,
            decay="per_channel" if gates.g.ndim == 4 else "per_head",
            log_decay_bound=gates.log_decay_bound,
            beta_scale=2.0 if gates.doubles_beta else 1.0,
            initial_state=source if source is None or options.state_v_first else source.mT,
            out=o.view(tokens, -1),
            sequences=sequences,
        )
    return o, state if options.output_final_state else None


def _run_in_pieces(
    q: Tensor, k: Tensor, v: Tensor, gates: _Gates, initial: Tensor | None, options: _Options
) -> tuple[Tensor, Tensor | None]:
    """A state's rows along V are independent of each other, so a wide head runs as several."""
    key_size, (heads, value_size) = q.shape[3], v.shape[2:]
    pieces = -(-value_size // _LARGEST_HEAD)
    if pieces == 1:
        return _run_kernels(q, k, v, gates, initial, options)
    narrow = (heads * pieces, value_size // pieces)
    g, beta = (x.repeat_interleave(pieces, 2) for x in gates[:2])
    A_log, dt_bias = (x if x is None else x.repeat_interleave(pieces, 0) for x in gates[2:4])
    gates = gates._replace(g=g, beta=beta, A_log=A_log, dt_bias=dt_bias)
    if initial is not None:
        rows = initial if options.state_v_first else initial.mT
        initial = rows.reshape(len(rows), *narrow, key_size)

    pieces_of_v = v.reshape(*v.shape[:2], *narrow)
    o, final = _run_kernels(q, k, pieces_of_v, gates, initial, options._replace(state_v_first=True))
    if final is not None:
        final = final.view(len(final), heads, value_size, key_size)
        final = (final if options.state_v_first else final.mT).contiguous()
    return o.view(v.shape), final


def _run_padded(
    q: Tensor, k: Tensor, v: Tensor, gates: _Gates, initial: Tensor | None, options: _Options
) -> tuple[Tensor, Tensor | None]:
    """Zeros in a head change no sum, so heads are padded to sizes that the kernels take."""
    (key_heads, key_size), (heads, value_size) = q.shape[2:], v.shape[2:]
    pieces = -(-value_size // _LARGEST_HEAD)
    wide_key = key_size + -key_size % _HEAD_STEP
    wide_value = value_size + -value_size % (_HEAD_STEP * pieces)
    if (wide_key, wide_value) == (key_size, value_size):
        return _run_in_pieces(q, k, v, gates, initial, options)

    def state_sizes(keys: int, values: int) -> tuple[int, int]:
        return (values, keys) if options.state_v_first else (keys, values)

    if gates.g.ndim == 4 and wide_key > key_size:
        sides, bias = (0, wide_key - key_size), gates.dt_bias
        bias = None if bias is None else functional.pad(bias, sides)
        gates = gates._replace(g=functional.pad(gates.g, sides), dt_bias=bias)
    tensors, sizes = [q, k, v], [(key_heads, wide_key), (key_heads, wide_key), (heads, wide_value)]
    if initial is not None:
        tensors.append(initial.float())
        sizes.append(state_sizes(wide_key, wide_value))
    tensors, cu_seqlens = resize(tensors, sizes, options.cu_seqlens)
    scale = key_size**-0.5 if options.scale is None else options.scale
    options = options._replace(scale=scale, cu_seqlens=cu_seqlens, owns_initial=True)
    initial = None if initial is None else tensors[3]

    o, final = _run_in_pieces(tensors[0], tensors[1], tensors[2], gates, initial, options)
    if final is None:
        return resize([o], [(heads, value_size)])[0][0], None
    (o, final), _ = resize([o, final], [(heads, value_size), state_sizes(key_size, value_size)])
    return o, final


def _run(
    q: Tensor, k: Tensor, v: Tensor, gates: _Gates, initial: Tensor | None, options: _Options
) -> tuple[Tensor, Tensor | None]:
    batch, length, heads, value_size = v.shape
    _, _, key_heads, key_size = q.shape
    _require_shape("q", q, "[B, T, H, K]", batch, length, key_heads, key_size)
    _require_shape("k", k, "[B, T, H, K]", batch, length, key_heads, key_size)
    if key_heads < 1 or heads < 1 or heads % key_heads:
        raise ValueError(f"v has {heads} heads, which is no multiple of the {key_heads} of q")
    if not 0 < key_size <= _LARGEST_HEAD or value_size < 1:
        raise ValueError(
            f"K must be from 1 to {_LARGEST_HEAD} and V at least 1, not {key_size} and {value_size}"
        )
    if initial is not None:
        pool = (_count_sequences(batch, options.cu_seqlens), heads)
        if options.state_v_first:
            _require_shape("initial_state", initial, "[N, HV, V, K]", *pool, value_size, key_size)
        else:
            _require_shape("initial_state", initial, "[N, HV, K, V]", *pool, key_size, value_size)
        initial = initial.resolve_neg()
    return _run_padded(q, k, v, gates, initial, options)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The delta rule for prompts. Returns o in q's type, and the float32 final state or None.

    The arguments are those of `fused_recurrent_gated_delta_rule`, but 16-bit prompts on a GPU may
    use tensor cores. cu_seqlens_cpu, chunk_indices, disable_recompute, use_graph, max_num_seqs and
    chunk_size steer how FLA schedules its work, and change no result there or here.
    """
    _refuse(
        cp_context=cp_context is not None, return_intermediate_states=return_intermediate_states
    )
    if chunk_size not in (16, 32, 64):
        raise ValueError(f"chunk_size must be 16, 32 or 64, not {chunk_size}")
    _check_hints(cu_seqlens, use_graph, max_num_seqs)
    gates = _read_gates(
        v, g, beta, use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval
    )
    dtype = require_tensor("q", q, 4).dtype
    state_v_first = _read_layout(state_v_first, transpose_state_layout)
    options = _Options(
        scale, output_final_state, use_qk_l2norm_in_kernel, state_v_first, cu_seqlens, False, dtype
    )
    return _run(q, k, v, gates, initial_state, options)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The delta rule on the exact path. Returns o in v's type, and the float32 final state or None.

    Args:
        q, k: [B, T, H, K].
        v: [B, T, HV, V]. Value head h reads key head h // (HV / H).
        g: [B, T, HV], the logarithm of the decay. None: no decay.
        gk, gv: not supported.
        beta: [B, T, HV]. None: 1.
        scale: multiplies q. None: 1 / sqrt(K).
        initial_state: [N, HV, K, V], or [N, HV, V, K] with `state_v_first`. It is not written.
        use_qk_l2norm_in_kernel: first divide each head of q and k by its length.
        use_gate_in_kernel: the logarithm of the decay is -exp(A_log) * softplus(g + dt_bias).
        use_beta_sigmoid_in_kernel: beta is a logit; `allow_neg_eigval` doubles its sigmoid.
        cu_seqlens: [N + 1] offsets along T, with B = 1. Without it N = B.
        transpose_state_layout: FLA's other name for `state_v_first`.
    """
    _refuse(gk=gk is not None, gv=gv is not None)
    gates = _read_gates(
        v, g, beta, use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval
    )
    state_v_first = _read_layout(state_v_first, transpose_state_layout)
    options = _Options(
        scale, output_final_state, use_qk_l2norm_in_kernel, state_v_first, cu_seqlens, True, v.dtype
    )
    return _run(require_tensor("q", q, 4), k, v, gates, initial_state, options)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_kda` with o in q's type. 16-bit prompts on a GPU may use tensor cores.

    safe_gate and the hints that `chunk_gated_delta_rule` lists change no result.
    """
    _refuse(
        cp_context=cp_context is not None, return_intermediate_states=return_intermediate_states
    )
    if chunk_size not in (32, 64):
        raise ValueError(f"chunk_size must be 32 or 64, not {chunk_size}")
    _check_hints(cu_seqlens, use_graph, max_num_seqs)
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("safe_gate with use_gate_in_kernel needs lower_bound")
    decay = (use_gate_in_kernel, A_log, dt_bias, lower_bound)
    gates = _read_kda_gates(q, v, g, beta, *decay, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = _read_layout(state_v_first, transpose_state_layout)
    options = _Options(
        scale, output_final_state, use_qk_l2norm_in_kernel, v_first, cu_seqlens, False, q.dtype
    )
    return _run(q, k, v, gates, initial_state, options)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_gated_delta_rule` with a decay for each key channel.

    Args:
        g: [B, T, HV, K], the logarithm of the decay.
        A_log, dt_bias: [HV] and [HV * K], for `use_gate_in_kernel`. None: zeros.
        lower_bound: with `use_gate_in_kernel`, the logarithm of the decay is
            lower_bound * sigmoid(exp(A_log) * (g + dt_bias)).
    """
    decay = (use_gate_in_kernel, A_log, dt_bias, lower_bound)
    gates = _read_kda_gates(q, v, g, beta, *decay, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    state_v_first = _read_layout(state_v_first, transpose_state_layout)
    options = _Options(
        scale, output_final_state, use_qk_l2norm_in_kernel, state_v_first, cu_seqlens, True, v.dtype
    )
    return _run(q, k, v, gates, initial_state, options)
