from contextlib import contextmanager

import pytest
import torch

import deltafold as df

SMALL = df.GdnShape(key_heads=2, value_heads=6, key_size=32, value_size=48)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def assert_same_bits(actual, expected):
    """For two tensors, or two sequences of them."""
    if isinstance(actual, torch.Tensor):
        actual, expected = [actual], [expected]
    for one, other in zip(actual, expected, strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        assert torch.equal(
            *(x.cpu().flatten().contiguous().view(torch.uint8) for x in (one, other))
        )


def clones(tensors):
    return [tensor.clone() for tensor in tensors]


def rows(tensors, start, stop):
    return [tensor[start:stop] for tensor in tensors]


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def decode(weights, inputs, state, history):
    """One token a call, which every other way of calling must equal."""
    steps = [
        df.gdn(weights, *rows(inputs, t, t + 1), state, history) for t in range(len(inputs[0]))
    ]
    return torch.cat(steps) if steps else inputs[1].clone()


@contextmanager
def refused_index(match):
    """The CPU refuses a bad index at once, and a GPU reports it later."""
    with pytest.raises(ValueError, match=match):  # noqa: PT012
        yield
        df.check_faults()
