"""Compares all that a caller can see of two runs: values, layout, aliasing, identity and errors."""

import torch

from lampwork.runtime.fallback.interpreter import Interpreter


def interpreted(graph):
    return lambda *args: Interpreter().call(graph, args)


def flatten(value):
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in flatten(item)]
    return [value]


def observe(function, args):
    torch.manual_seed(0)
    try:
        result, error = function(*args), None
    except Exception as raised:
        result, error = None, type(raised)
    leaves = flatten([result, args])
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    memory = [x.untyped_storage().data_ptr() if x.numel() else None for x in tensors]
    identities = list(map(id, tensors))
    return {
        "error": error,
        "others": [repr(leaf) for leaf in leaves if not isinstance(leaf, torch.Tensor)],
        "tensors": tensors,
        "strides": [
            [s for n, s in zip(x.shape, x.stride(), strict=True) if n > 1] for x in tensors
        ],
        "aliasing": list(map(memory.index, memory)),
        "identity": list(map(identities.index, identities)),
        "next draw": torch.rand(()).item(),
    }


def assert_same_behaviour(expected_function, function, make_args):
    expected, actual = observe(expected_function, make_args()), observe(function, make_args())
    wanted, got = expected.pop("tensors"), actual.pop("tensors")
    assert actual == expected
    torch.testing.assert_close(got, wanted, equal_nan=True)
    for a, b in zip(got, wanted, strict=True):
        assert torch.equal(a.signbit() & (a == 0) & (b == 0), b.signbit() & (a == 0) & (b == 0))
