"""Derivatives that are declared, because the derived one is slow or is not eager's at some edge.

A substitute stands in for an operator while a definition is being differentiated. It has the same
value, and a formula that takes eager's side at each kink. A pullback gives the cotangent of the
first argument outright, or of several in a dict by name. Either may decline with `NotImplemented`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, apply, as_expr, bitcast, maximum, select
from lampwork.ir.program import TINY
from lampwork.ops.derivatives import convolution
from lampwork.ops.elementwise import ANY_TYPE, FLOATING, as_type, map_elements, widened
from lampwork.ops.families.arithmetic import floor_divide, power_by_number
from lampwork.ops.families.factories import filled
from lampwork.ops.families.losses import _pointwise
from lampwork.ops.families.reductions import Dims, chosen_dims, fold
from lampwork.ops.families.selection import where
from lampwork.ops.families.transcendental import exp, exp2, log, log1p, xlog1py, xlogy
from lampwork.ops.primitives import compute, concatenate
from lampwork.ops.promotion import broadcast_shapes, broadcast_to, result_type, working_type
from lampwork.ops.scalars import Scalar, Size, same
from lampwork.ops.table import Definition
from lampwork.ops.tensor import Tensor, replaced, wrap_dim
from lampwork.ops.trace import require

Rules = dict[str, Callable[..., Any]]
_SUBSTITUTES: Rules = {}
_FLAT_AT_ZERO: Rules = {}
PULLBACKS: Rules = dict(convolution.PULLBACKS)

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


@_declare(_SUBSTITUTES, "logaddexp2")
def _logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    def element(a: Expr, b: Expr) -> Expr:
        return select(a < b, b, a) + log1p(exp2(select(a < b, a - b, b - a))) / math.log(2)

    return map_elements(element, FLOATING, a, b)


@_declare(_SUBSTITUTES, "smooth_l1_loss")
def _smooth_l1(x: Tensor, target: Tensor, reduction: Size, beta: Scalar) -> Any:
    """The square of `abs` would have no curvature at zero."""

    def loss(a: Expr, b: Expr) -> Expr:
        return select(abs(a - b) < beta, 0.5 * (a - b) * (a - b) / beta, abs(a - b) - 0.5 * beta)

    return _pointwise(loss, reduction, x, target)


@_declare(_SUBSTITUTES, "huber_loss")
def _huber(x: Tensor, target: Tensor, reduction: Size, delta: Scalar) -> Any:
    def loss(a: Expr, b: Expr) -> Expr:
        far = (abs(a - b) - 0.5 * delta) * delta
        return select(abs(a - b) < delta, 0.5 * (a - b) * (a - b), far)

    return _pointwise(loss, reduction, x, target)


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


@_declare(_SUBSTITUTES, "cdist _cdist_forward pdist _pdist_forward")
def _distances(*arguments: Any) -> Any:
    is_greatest = any(isinstance(p, float) and p == math.inf for p in arguments)
    require(not is_greatest, "eager gives each of a tie the whole gradient")
    return NotImplemented


@_declare(_SUBSTITUTES, "cat concat concatenate")
def _cat(parts: Sequence[Tensor], *_: Any) -> Any:
    is_void = all(part.rank == 1 and same(part.count, 0) for part in parts)
    require(not is_void, "eager gives the gradients of empty vectors no history")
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


Cotangents = Sequence[Any]


@_declare(PULLBACKS, "pow")
def _pow(g: Cotangents, y: Sequence[Tensor], x: Any, p: Any) -> Any:
    if isinstance(p, Tensor):
        return NotImplemented
    return filled(x.shape, 0, x.dtype) if p == 0 else widened(g[0]) * (widened(x).pow(p - 1) * p)


def _max_pool_pullback(rank: int, g: Cotangents, y: Sequence[Tensor], x: Tensor, *_: Any) -> Any:
    """Of a tie, only the element whose index is given gets the gradient."""
    zeros = filled([*x.shape[:-rank], math.prod(x.shape[-rank:])], 0, working_type(x.dtype))
    return zeros.scatter_add(-1, y[1].flatten(-rank), widened(g[0]).flatten(-rank)).view(x.shape)


for _rank in (1, 2, 3):
    _declare(PULLBACKS, f"max_pool{_rank}d_with_indices adaptive_max_pool{_rank}d")(
        partial(_max_pool_pullback, _rank)
    )


@_declare(PULLBACKS, "angle")
def _angle_pullback(g: Cotangents, y: Any, x: Tensor) -> Tensor:
    return filled(x.shape, 0, x.dtype)


@_declare(PULLBACKS, "zero fill")
def _fill_pullback(g: Cotangents, y: Any, x: Tensor, *_: Any) -> Tensor:
    return filled(x.shape, 0, x.dtype)


@_declare(PULLBACKS, "relu")
def _relu_pullback(g: Cotangents, y: Sequence[Tensor], _: Tensor) -> Tensor:
    return where(y[0] <= 0, 0, g[0])


@_declare(PULLBACKS, "exp")
def _exp_pullback(g: Cotangents, y: Sequence[Tensor], _: Tensor) -> Any:
    return g[0] * y[0]


@_declare(PULLBACKS, "tanh")
def _tanh_pullback(g: Cotangents, y: Sequence[Tensor], _: Tensor) -> Tensor:
    return map_elements(lambda g, y: g * (1 - y * y), FLOATING, g[0], y[0])


@_declare(PULLBACKS, "sigmoid special_expit")
def _sigmoid_pullback(g: Cotangents, y: Sequence[Tensor], _: Tensor) -> Tensor:
    return map_elements(lambda g, y: g * (1 - y) * y, FLOATING, g[0], y[0])


@_declare(PULLBACKS, "logit special_logit")
def _logit_pullback(g: Cotangents, y: Any, x: Tensor, eps: Scalar | None) -> Tensor:
    low, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)

    def element(g: Expr, x: Expr) -> Expr:
        return select((x < low) | (x > 1 - as_expr(low, x.dtype)), outside, g / (x * (1 - x)))

    return map_elements(element, FLOATING, g[0], x)


def _xlog_pullback(shift: int, g: Cotangents, _: Any, x: Any, y: Any) -> dict[str, Tensor]:
    def by_factor(g: Expr, x: Expr, y: Expr) -> Expr:
        logarithm, product = (log1p(y), xlog1py) if shift else (log(y), xlogy)
        slope = select(abs(logarithm) < math.inf, g * logarithm, product(g, y))
        return select(x.eq(0) & (y <= -shift), 0, slope)

    slopes = {"self": (x, by_factor), "other": (y, lambda g, x, y: g * x / (y + shift))}
    return {
        name: map_elements(slope, FLOATING, g[0], x, y).sum_to_size(list(own.shape))
        for name, (own, slope) in slopes.items()
        if isinstance(own, Tensor)
    }


_declare(PULLBACKS, "xlogy special_xlogy")(partial(_xlog_pullback, 0))
_declare(PULLBACKS, "special_xlog1py")(partial(_xlog_pullback, 1))


@_declare(PULLBACKS, "special_entr")
def _entr_pullback(g: Cotangents, _: Any, x: Tensor) -> Tensor:
    return map_elements(lambda g, x: g * -(1 + log(x)), FLOATING, g[0], x)


def _spread(g: Tensor, x: Tensor, weight: Tensor | None, reduction: Size) -> Any:
    """The cotangent of each element's own loss."""
    each = widened(g) / x.count if reduction == 1 else widened(g)
    return each if weight is None else each * weight


@_declare(PULLBACKS, "binary_cross_entropy")
def _entropy_pullback(g: Cotangents, y: Any, x: Tensor, target: Tensor, *options: Any) -> Any:
    each, p = _spread(g[0], x, *options), widened(x)
    floor = 9.999999960041972e-13  # Eager's 1e-12 is a float32.
    return {
        "self": each * (p - target) / ((1 - p) * p).clamp_min(floor),
        "target": each * -p.logit(),
    }


@_declare(PULLBACKS, "binary_cross_entropy_with_logits")
def _logits_pullback(g: Cotangents, y: Any, x: Tensor, target: Tensor, *options: Any) -> Any:
    weight, boost, reduction = options
    each, x, target = _spread(g[0], x, weight, reduction), widened(x), widened(target)
    if boost is None:
        return {"self": each * (x.sigmoid() - target), "target": each * -x}
    boosted = boost * target
    return {
        "self": each * ((boosted + 1 - target) * x.sigmoid() - boosted),
        "target": each * ((-x).log_sigmoid() - boost * x.log_sigmoid()),
    }


@_declare(PULLBACKS, "prod")
def _product_pullback(g: Cotangents, y: Sequence[Tensor], x: Tensor, *options: Any) -> Any:
    """A quotient, unless there is a zero. Then it is the products on either side."""
    if x.rank == 0:
        return g[0]
    dims = options[:1] if len(options) > 1 else None
    rows = widened(x if dims else x.reshape([x.count]))
    dim = wrap_dim(dims[0], x.rank) if dims else 0
    require(rows.shape[dim] != 0, "it multiplies no elements")

    def before(terms: Tensor) -> Any:
        ones = filled(replaced(terms.shape, dim, 1), 1, terms.dtype)
        return concatenate([ones, terms.slice(dim, 0, -1)], dim).cumprod(dim)

    others = (before(rows) * before(rows.flip([dim])).flip([dim])).reshape(x.shape)
    has_zero = x.eq(0).any()
    quotient = _with_dims(y[0], x, dims) / where(has_zero, 1, x)
    return _with_dims(g[0], x, dims) * where(has_zero, others, quotient)


@_declare(PULLBACKS, "cumprod")
def _cumprod_pullback(g: Cotangents, y: Sequence[Tensor], x: Tensor, dim: Size, _: Any) -> Any:
    """Quotients up to the first zero. That gets the products without it, and the rest nothing."""
    length = x.shape[wrap_dim(dim, x.rank)] if x.rank else 1
    if isinstance(length, int) and length <= TINY:
        return g[0] if length < 2 else NotImplemented

    def from_here_on(terms: Tensor) -> Any:
        return terms.flip([dim]).cumsum(dim).flip([dim])

    cotangent, x = widened(g[0]), widened(x)
    zeros = x.eq(0).cumsum(dim)
    is_first = x.eq(0) & zeros.eq(1)
    at_first = from_here_on(cotangent * where(is_first, 1, x).cumprod(dim))
    quotients = from_here_on(where(zeros.eq(0), cotangent * y[0], 0)) / x
    return where(zeros.eq(0), quotients, where(is_first, at_first, 0))


@_declare(PULLBACKS, "scatter_reduce")
def _scatter_pullback(
    g: Cotangents, y: Sequence[Tensor], x: Tensor, dim: Size, index: Tensor, *rest: Any
) -> Any:
    source, kind, include_self = rest
    require(index.shape == source.shape, "its source is larger than its index")
    if kind in ("sum", "mean"):
        return NotImplemented

    def scattered(target: Tensor, values: Tensor) -> Any:
        return target.scatter_reduce(dim, index, values, kind, include_self=include_self)

    if kind == "prod":
        nonzero, is_zero = where(x.eq(0), 1, x), source.eq(0)
        own = g[0] * scattered(nonzero, source) / nonzero
        zeros = filled(x.shape, 0, x.dtype).scatter_add(dim, index, as_type(is_zero, x.dtype))
        is_sole = is_zero & zeros.gather(dim, index).eq(1)
        without = (g[0] * scattered(x, where(is_sole, 1, source))).gather(dim, index)
        parts = where(
            is_sole, without, (g[0] * y[0]).gather(dim, index) / where(is_zero, 1, source)
        )
    else:
        stays, wins = x.eq(y[0]), source.eq(y[0].gather(dim, index))
        share = g[0] / as_type(stays, x.dtype).scatter_add(dim, index, as_type(wins, x.dtype))
        own, parts = stays * share, wins * share.gather(dim, index)
    return {"self": own if include_self else own.scatter(dim, index, 0), "src": parts}


@_declare(PULLBACKS, "index_reduce")
def _index_pullback(g: Cotangents, y: Any, x: Tensor, dim: Size, index: Tensor, *rest: Any) -> Any:
    source = rest[0]
    require(x.rank > 0, "it has no dims")
    along = index.reshape(replaced([1] * x.rank, wrap_dim(dim, x.rank), index.count))
    found = _scatter_pullback(g, y, x, dim, along.expand(source.shape), *rest)
    return found if found is NotImplemented else {"self": found["self"], "source": found["src"]}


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
