"""Eager as the judge: how far rounding may move its answer, and when it has no one answer."""

import math
from contextlib import suppress

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

MOST_ELEMENTS = 500_000
MOST_OPERATIONS = 4000

# These round inside, so even a result that looks exact might have come out otherwise.
_APPROXIMATE = {
    "tanh", "sigmoid", "sin", "exp", "log", "gelu", "silu", "softmax", "log_softmax", "logsumexp",
    "mean", "var", "linalg_vector_norm", "native_layer_norm",
    "sqrt",  # Eager's is not correctly rounded: on some processors, that of 254 is an ulp too high.
}  # fmt: skip
# The error of these is relative to their terms, and not to their result.
_CANCELLING = {
    "sum", "cumsum", "dot", "mv", "mm", "bmm", "addmm", "addmv", "lerp", "convolution",
    "avg_pool2d",
}  # fmt: skip
# These write other elements than those that they have just read.
_SCATTERING = {"scatter_add", "index_add", "index_put"}


class Unjudged(BaseException):
    """The program is too large to run, or eager does not define its answer."""


class Bounded(TorchFunctionMode):
    operations = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.operations += 1
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        sizes = []
        if len(tensors) > 1 and tensors[0].numel() * tensors[1].numel() > 100 * MOST_ELEMENTS:
            sizes.append(tensors[0].numel() * tensors[1].numel())
            with suppress(RuntimeError):
                sizes = [torch.broadcast_shapes(*(x.shape for x in tensors)).numel()]
        if max(sizes, default=0) <= MOST_ELEMENTS and self.operations <= MOST_OPERATIONS:
            result = function(*args, **kwargs or {})
            if not isinstance(result, torch.Tensor) or _is_modest(result):
                return result
        raise Unjudged("too large")


def _is_modest(x):
    """`x = x[::2]` doubles the stride of a last element at every step, until it overflows."""
    return x.numel() <= MOST_ELEMENTS and max(x.stride(), default=0) < 2**60


class Rounding(TorchDispatchMode):
    """Moves each inexact float by an ulp or two, as another order of operations might.

    The spread of several such runs measures the program's conditioning. Arithmetic that was exact
    is left alone, so where the spread is nil, only eager's very answer passes. Half of the time an
    operator that rounds inside gives its float64 answer, since eager's own may be further off.
    With `is_ideal` it always does, and nothing is moved.
    """

    def __init__(self, is_ideal=False):
        super().__init__()
        self.is_ideal = is_ideal

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        schema = operator._schema
        name = operator.overloadpacket.__name__.strip("_")
        approximate = name in _APPROXIMATE
        rounds_inside = (approximate or name in _CANCELLING) and not schema.is_mutable
        if rounds_inside and not self.is_ideal:
            args = tree_map_only(torch.Tensor, lambda x: _shake(x.clone(), approximate), args)
        if schema.is_mutable:
            _check_unit_strides(kwargs.get("out", args[0]), tree_leaves(args))
        result = operator(*args, **kwargs)
        if rounds_inside and (self.is_ideal or torch.rand(()) < 0.5):
            exact = operator(*tree_map_only(torch.Tensor, _widened, args), **kwargs)
            for rough, better in zip(tree_leaves(result), tree_leaves(exact), strict=True):
                rough.copy_(_without_dust(better, rough.dtype))
        if schema.is_mutable:
            _check_defined(kwargs.get("out", args[0]), tree_leaves(args), name in _SCATTERING)
        is_view = not schema.is_mutable and any(part.alias_info for part in schema.returns)
        if not (is_view or self.is_ideal):
            tree_map_only(torch.Tensor, lambda x: _shake(x, approximate), result)
        return result


def _widened(x):
    return x.double() if x.is_floating_point() else x


def _without_dust(x, dtype):
    """What is left of terms that cancel might as well have been nothing."""
    if not dtype.is_floating_point or not x.numel() or torch.rand(()) < 0.5:
        return x
    return x.masked_fill(x.abs() < x.abs().nan_to_num(0, 0).max() * torch.finfo(dtype).eps, 0)


def _shake(x, everywhere):
    if x.is_floating_point() and all(
        step or n < 2 for n, step in zip(x.shape, x.stride(), strict=True)
    ):
        eps = torch.finfo(x.dtype).eps
        # An exact result seldom needs more than three quarters of its bits.
        bits = round(-0.75 * math.log2(eps))
        is_short = (torch.frexp(x.double()).mantissa * 2.0**bits).frac() == 0
        noise = torch.randint(-2, 3, x.shape) * torch.tensor(eps, dtype=torch.float64)
        x.copy_(torch.where(is_short & (not everywhere), x.double(), x.double() * (1 + noise)))
    return x


def addresses(x):
    places = torch.tensor(x.data_ptr())
    for size, stride in zip(x.shape, x.stride(), strict=True):
        places = places[..., None] + torch.arange(size) * stride * x.itemsize
    return places


def _check_unit_strides(target, operands):
    """Eager takes the same elements for a partial overlap if a dim of size 1 has two strides."""
    for x in operands:
        is_alike = isinstance(x, torch.Tensor) and x.shape == target.shape and x.numel()
        if is_alike and x.stride() != target.stride() and addresses(x).equal(addresses(target)):
            raise Unjudged("it depends on the stride of a dim of size 1")


def _check_defined(target, operands, scatters):
    """Eager misses some overlaps, and what it then writes depends on its order of visiting."""
    written = addresses(target)
    if written.unique().numel() < written.numel() and len(operands) > 1:
        raise Unjudged("an operator writes one place twice")
    for operand in operands:
        if isinstance(operand, torch.Tensor) and operand is not target:
            read = addresses(operand)
            if (scatters or not torch.equal(read, written)) and torch.isin(read, written).any():
                raise Unjudged("an operator reads what it is writing")
