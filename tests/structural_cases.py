"""Runs one compiled program on many arguments, so that its sizes and numbers are symbolic."""

import torch
from operator_cases import randn
from torch.utils._pytree import tree_leaves, tree_map_only

import lampwork as lw

EXTREMES = (-(2**63), -(2**62), 2**62, 2**63 - 1)


def ints(*values):
    """Numbers that a program must read from a tensor, so that no guard can settle them."""
    return tuple(torch.tensor(value) for value in values)


def some_rows(count, width=3):
    """A tensor and a mask that picks `count` of its rows: a size that depends on data."""
    return randn(6, width), torch.arange(6).roll(2) < count


def _copy(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x)


def _observe(function, arguments):
    arguments = tree_map_only(torch.Tensor, _copy, arguments)
    try:
        result = function(*arguments)
    except Exception as error:
        return error, arguments
    return result, arguments


def _layout(values):
    """Each tensor's strides, and the first tensor that it is, and that it shares memory with."""
    tensors = [x for x in values if isinstance(x, torch.Tensor) and x.numel()]
    objects, memory = [id(x) for x in tensors], [x.untyped_storage().data_ptr() for x in tensors]
    strides = [[s for n, s in zip(x.shape, x.stride(), strict=True) if n > 1] for x in tensors]
    return strides, [objects.index(x) for x in objects], [memory.index(x) for x in memory]


def assert_same_on_each(program, calls):
    """Values, strides, aliasing, mutation and the types of errors are eager's, all natively."""
    compiled = lw.script(program)
    succeeded = []
    for arguments in calls:
        arguments = arguments if isinstance(arguments, tuple) else (arguments,)
        actual, expected = _observe(compiled, arguments), _observe(program, arguments)
        if isinstance(expected[0], Exception):
            assert type(actual[0]) is type(expected[0]), (arguments, actual[0], expected[0])
            assert str(expected[0]) not in str(actual[0]), "the error came from torch"
            continue
        assert not isinstance(actual[0], Exception), (arguments, actual[0])
        actual, expected = tree_leaves(actual), tree_leaves(expected)
        assert list(map(type, actual)) == list(map(type, expected))
        torch.testing.assert_close(actual, expected, equal_nan=True)
        assert _layout(actual) == _layout(expected), arguments
        succeeded.append(arguments)
    for arguments in succeeded[-1:]:
        assert not lw.explain(compiled, *tree_map_only(torch.Tensor, _copy, arguments)).fallbacks
