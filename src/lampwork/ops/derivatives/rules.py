"""Derivatives that are declared, because the derived one is slow or is not eager's at some edge.

A substitute stands in for an operator while a definition is being differentiated. It has the same
value, and a formula that takes eager's side at each kink. A pullback gives the cotangent of the
first argument outright, from that of the result. Either may decline with `NotImplemented`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, apply, bitcast, maximum, select
from lampwork.ops import table
from lampwork.ops.elementwise import ANY_TYPE, FLOATING, as_type, map_elements, widened
from lampwork.ops.families.arithmetic import floor_divide, power_by_number
from lampwork.ops.families.factories import filled
from lampwork.ops.families.reductions import Dims, chosen_dims, fold
from lampwork.ops.families.selection import where
from lampwork.ops.families.transcendental import exp, log1p
from lampwork.ops.primitives import compute, concatenate
from lampwork.ops.promotion import broadcast_shapes, broadcast_to, result_type
from lampwork.ops.scalars import Scalar, Size
from lampwork.ops.table import Definition
from lampwork.ops.tensor import Tensor, wrap_dim
from lampwork.ops.trace import require

Rules = dict[str, Callable[..., Any]]
_SUBSTITUTES: Rules = {}
_FLAT_AT_ZERO: Rules = {}
PULLBACKS: Rules = {}

# Eager gives these a slope of zero where the root in them has none.
_NORMS = frozenset(
    f"aten::{name}"
    for name in (
        "norm", "linalg_norm", "linalg_vector_norm", "linalg_matrix_norm", "frobenius_norm",
        "dist", "pairwise_distance", "cdist", "_cdist_forward", "pdist", "_pdist_forward", "std",
        "std_mean",
    )
)  # fmt: skip


def substitutes_within(kind: str) -> Mapping[str, Callable[..., Any]]:
    return _SUBSTITUTES | _FLAT_AT_ZERO if kind in _NORMS else _SUBSTITUTES


def _declare(rules: Rules, names: str) -> Callable[[Definition], Definition]:
    def declare(function: Definition) -> Definition:
        rules.update((f"aten::{name}", function) for name in names.split())
        return function

    return declare


def _formula(names: str, rules: Rules = _SUBSTITUTES) -> Callable[[Definition], Definition]:
    """Declare a substitute by its formula on one tensor's element and the other arguments."""

    def declare(formula: Definition) -> Definition:
        def on_tensor(x: Tensor, *others: Any) -> Any:
            if not isinstance(x, Tensor) or not x.dtype.is_floating:
                return NotImplemented
            return map_elements(lambda element: formula(element, *others), FLOATING, x)

        _declare(rules, names)(on_tensor)
        return formula

    return declare


@_formula("sqrt", _FLAT_AT_ZERO)
def _root(x: Expr) -> Expr:
    return select(x.eq(0), 0, apply("sqrt", x))


@_declare(_FLAT_AT_ZERO, "pow")
def _power(x: Tensor, p: Scalar) -> Tensor:
    def element(base: Expr, exponent: Expr) -> Expr:
        return select(base.eq(0), 0 if p > 0 else math.inf, power_by_number(base, exponent))

    return map_elements(element, FLOATING, x, p)


@_formula("relu")
def _relu(x: Expr) -> Expr:
    return select(x <= 0, 0, x)


@_formula("hardtanh")
def _hardtanh(x: Expr, low: Scalar, high: Scalar) -> Expr:
    return select(x <= low, low, select(x >= high, high, x))


@_formula("relu6")
def _relu6(x: Expr) -> Expr:
    return _hardtanh(x, 0, 6)


@_formula("hardsigmoid")
def _hardsigmoid(x: Expr) -> Expr:
    return select(x <= -3, 0, select(x >= 3, 1, (x + 3) / 6))


@_formula("hardswish")
def _hardswish(x: Expr) -> Expr:
    return select(x <= -3, 0, select(x >= 3, x, x * (x + 3) / 6))


def _log_sigmoid(x: Expr) -> Expr:
    """Each side is smooth through zero, and neither overflows."""
    return select(x < 0, x - log1p(exp(x)), -log1p(exp(-x)))


_formula("log_sigmoid")(_log_sigmoid)


@_formula("softplus")
def _softplus(x: Expr, beta: Scalar, limit: Scalar) -> Expr:
    return select(x * beta > limit, x, -_log_sigmoid(x * -beta) / beta)


@_formula("mish")
def _mish(x: Expr) -> Expr:
    return x * apply("tanh", -_log_sigmoid(-x))


@_declare(_SUBSTITUTES, "logaddexp")
def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    def element(a: Expr, b: Expr) -> Expr:
        return select(a < b, b + log1p(exp(a - b)), a + log1p(exp(b - a)))

    return map_elements(element, FLOATING, a, b)


def _held(x: Expr) -> Expr:
    """The same value, with no slope."""
    return bitcast(bitcast(x, DType.INT64 if x.dtype is DType.FLOAT64 else DType.INT32), x.dtype)


@_declare(_SUBSTITUTES, "div divide")
def _divide(a: Any, b: Any, mode: str | None = None) -> Any:
    if mode != "floor" or not result_type(a, b).is_floating:
        return NotImplemented
    return map_elements(lambda p, q: _held(floor_divide(p, q)), FLOATING, a, b)


@_declare(_SUBSTITUTES, "cosine_similarity")
def _cosine_similarity(a: Tensor, b: Tensor, dim: Size, eps: Scalar) -> Tensor:
    """Eager raises a short vector's length to `eps` behind autograd's back."""

    def length(squares: Expr) -> Expr:
        root = _root(squares)
        return root + _held(maximum(root, eps) - root)

    shape = broadcast_shapes([a.shape, b.shape])
    a, b = (broadcast_to(widened(as_type(x, result_type(a, b))), shape) for x in (a, b))
    dims = chosen_dims(a, [dim])
    a, b = (x / map_elements(length, FLOATING, fold("sum", x * x, dims, True)) for x in (a, b))
    return fold("sum", a * b, dims)


@_declare(_SUBSTITUTES, "diff")
def _diff(x: Tensor, times: Size, *_: Any) -> Any:
    require(times != 0, "eager then leaves its other operands without a gradient")
    return NotImplemented


@_declare(_SUBSTITUTES, "batch_norm")
def _batch_norm(x: Tensor, *_: Any) -> Any:
    require(x.count != 0, "it normalises no elements")
    return NotImplemented


@_declare(_SUBSTITUTES, "norm linalg_norm linalg_vector_norm")
def _norm(_x: Tensor, order: Any = None, *_: Any) -> Any:
    is_negative = isinstance(order, (int, float)) and -math.inf < order < 0
    require(not is_negative, "a norm of negative order has a pole at zero")
    return NotImplemented


@_declare(_SUBSTITUTES, "scatter")
def _scatter(*arguments: Any) -> Any:
    require(arguments[-1] is None, "eager has no derivative for it with `reduce`")
    return NotImplemented


def _clamped(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    if low is not None and high is not None and x.dtype.is_floating and not low.is_const:
        low = select(low < high, low, _held(low))
    result = x if low is None else select(x < low, low, x)
    return result if high is None else select(result > high, high, result)


@_declare(_SUBSTITUTES, "clamp clip")
def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    def element(x: Expr, *bounds: Expr) -> Expr:
        return _clamped(x, None if low is None else bounds[0], None if high is None else bounds[-1])

    return map_elements(element, ANY_TYPE, x, *(b for b in (low, high) if b is not None))


_declare(_SUBSTITUTES, "clamp_min")(lambda x, low: _clamp(x, low, None))
_declare(_SUBSTITUTES, "clamp_max")(lambda x, high: _clamp(x, None, high))


def _max_pool(kind: str, rank: int, x: Tensor, *geometry: Any) -> tuple[Tensor, Tensor]:
    """Of a tie, only the element whose index is given gets the gradient."""
    operator, arguments = table.resolve(kind, [x, *geometry], {})
    _, indices = operator.define(*arguments)
    return x.flatten(-rank).gather(-1, indices.flatten(-rank)).view(indices.shape), indices


def _first(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)[0]


for _rank in (1, 2, 3):
    for _kind in (f"aten::max_pool{_rank}d_with_indices", f"aten::adaptive_max_pool{_rank}d"):
        _SUBSTITUTES[_kind] = partial(_max_pool, _kind, _rank)
    _kind = f"aten::max_pool{_rank}d"
    _SUBSTITUTES[_kind] = partial(_first, _SUBSTITUTES[f"{_kind}_with_indices"])

Cotangents = Sequence[Any]


@_declare(PULLBACKS, "pow")
def _pow(g: Cotangents, y: Sequence[Tensor], x: Any, p: Any) -> Any:
    if isinstance(p, Tensor):
        return NotImplemented
    return filled(x.shape, 0, x.dtype) if p == 0 else widened(g[0]) * (widened(x).pow(p - 1) * p)


@_declare(PULLBACKS, "softmax _softmax special_softmax _safe_softmax")
def _softmax(g: Cotangents, y: Sequence[Tensor], x: Tensor, dim: Size, _: Any) -> Tensor:
    cotangent, result = widened(g[0]), widened(y[0])
    return (cotangent - fold("sum", cotangent * result, chosen_dims(x, [dim]), True)) * result


@_declare(PULLBACKS, "log_softmax _log_softmax special_log_softmax")
def _log_softmax(g: Cotangents, y: Sequence[Tensor], x: Tensor, dim: Size, _: Any) -> Any:
    cotangent = widened(g[0])
    return cotangent - widened(y[0]).exp() * fold("sum", cotangent, chosen_dims(x, [dim]), True)


def _with_dims(reduced: Tensor, x: Tensor, dims: Dims) -> Tensor:
    over = chosen_dims(x, dims)
    return widened(reduced.reshape([1 if dim in over else n for dim, n in enumerate(x.shape)]))


@_declare(PULLBACKS, "logsumexp special_logsumexp")
def _logsumexp(g: Cotangents, y: Sequence[Tensor], x: Tensor, dims: Dims, _: bool) -> Any:
    return _with_dims(g[0], x, dims) * (widened(x) - _with_dims(y[0], x, dims)).exp()


@_declare(PULLBACKS, "max min")
def _extreme(g: Cotangents, y: Sequence[Tensor], x: Tensor, *along: Any) -> Any:
    if len(y) == 1 or x.rank == 0:
        return NotImplemented
    dim = wrap_dim(along[0], x.rank)
    positions = compute(x.shape, lambda *point: point[dim])
    return where(positions.eq(_with_dims(y[1], x, [dim])), _with_dims(g[0], x, [dim]), 0)


@_declare(PULLBACKS, "cumsum")
def _cumsum(g: Cotangents, y: Sequence[Tensor], x: Tensor, dim: Size, _: Any) -> Any:
    return g[0].flip([dim]).cumsum(dim).flip([dim]) if x.rank else g[0]


@_declare(PULLBACKS, "chunk unsafe_chunk split unsafe_split split_with_sizes")
def _split(g: Cotangents, y: Sequence[Tensor], x: Tensor, _: Any, dim: Size) -> Tensor:
    pairs = zip(g, y, strict=True)
    parts = [filled(part.shape, 0, x.dtype) if own is None else own for own, part in pairs]
    return concatenate(parts, wrap_dim(dim, x.rank))


@_declare(PULLBACKS, "unbind")
def _unbind(g: Cotangents, y: Sequence[Tensor], x: Tensor, dim: Size) -> Tensor:
    lifted = [None if own is None else own.unsqueeze(dim) for own in g]
    return _split(lifted, [part.unsqueeze(dim) for part in y], x, None, dim)


@_declare(PULLBACKS, "embedding")
def _embedding(g: Cotangents, y: Any, weight: Tensor, indices: Tensor, *options: Any) -> Any:
    padding, by_frequency, sparse = options
    require(not (by_frequency or sparse), "its gradient is sparse or scaled by frequency")
    rows = indices.reshape([indices.count])
    cotangent = g[0].reshape([indices.count, weight.shape[1]])
    if padding != -1:
        cotangent = where(rows.eq(padding).unsqueeze(1), 0, cotangent)
    return filled(weight.shape, 0, weight.dtype).index_add(0, rows, cotangent)
