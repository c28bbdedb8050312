"""Loss functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import INDEX, Expr, cast, const, maximum, minimum, select
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents
from lampwork.ops.families.activations import log_sigmoid
from lampwork.ops.families.norms import pairwise_distance
from lampwork.ops.families.selection import where
from lampwork.ops.families.transcendental import exp, log, log1p, xlogy
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.primitives import check_each, compute
from lampwork.ops.symbolic.scalars import Scalar, Size
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, replaced
from lampwork.ops.toolkit.elementwise import FLOATING, as_type, map_elements, widened
from lampwork.ops.toolkit.promotion import broadcast_to, check_shape, floating_type

_NONE, _MEAN, _SUM = range(3)
_PAIR = "Tensor self, Tensor target"


def _reduced(losses: Tensor, reduction: Size) -> Tensor:
    require(_NONE <= reduction <= _SUM, "its reduction is unknown")
    if reduction != _NONE:
        losses = losses.mean() if reduction == _MEAN else losses.sum()
    return losses


def _pointwise(formula: Callable[..., Expr], reduction: Size, *tensors: Tensor) -> Tensor:
    require(all(x.dtype is tensors[0].dtype for x in tensors), "its tensors differ in dtype")
    dtype = floating_type(*tensors)
    return as_type(
        _reduced(map_elements(formula, FLOATING, *map(widened, tensors)), reduction), dtype
    )


@op(f"aten::mse_loss({_PAIR}, int reduction=Mean) -> Tensor")
def mse_loss(x: Tensor, target: Tensor, reduction: Size) -> Tensor:
    return _pointwise(lambda a, b: (a - b) * (a - b), reduction, x, target)


@op(f"aten::l1_loss({_PAIR}, int reduction=Mean) -> Tensor")
def l1_loss(x: Tensor, target: Tensor, reduction: Size) -> Tensor:
    return _reduced((x - target).abs(), reduction)


@op(f"aten::smooth_l1_loss({_PAIR}, int reduction=Mean, float beta=1.0) -> Tensor")
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: Size, beta: Scalar) -> Tensor:
    check(beta >= 0, RuntimeError, "beta cannot be negative, but is {}", beta)

    def loss(a: Expr, b: Expr) -> Expr:
        gap = abs(a - b)
        return select(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta)

    return _pointwise(loss, reduction, x, target)


@derivatives.substitute("smooth_l1_loss")
def _smooth_l1_substitute(x: Tensor, target: Tensor, reduction: Size, beta: Scalar) -> Tensor:
    """The square of `abs` would have no curvature at zero, and `abs` no slope at NaN."""

    def loss(a: Expr, b: Expr) -> Expr:
        return select(abs(a - b) >= beta, abs(a - b) - 0.5 * beta, 0.5 * (a - b) * (a - b) / beta)

    return _pointwise(loss, reduction, x, target)


@op(f"aten::huber_loss({_PAIR}, int reduction=Mean, float delta=1.0) -> Tensor")
def huber_loss(x: Tensor, target: Tensor, reduction: Size, delta: Scalar) -> Tensor:
    check(delta > 0, RuntimeError, "delta must be positive, but is {}", delta)

    def loss(a: Expr, b: Expr) -> Expr:
        gap = abs(a - b)
        return select(gap < delta, 0.5 * gap * gap, (gap - 0.5 * delta) * delta)

    return _pointwise(loss, reduction, x, target)


@derivatives.substitute("huber_loss")
def _huber_substitute(x: Tensor, target: Tensor, reduction: Size, delta: Scalar) -> Tensor:
    def loss(a: Expr, b: Expr) -> Expr:
        far = (abs(a - b) - 0.5 * delta) * delta
        return select(abs(a - b) >= delta, far, 0.5 * (a - b) * (a - b))

    return _pointwise(loss, reduction, x, target)


@op(f"aten::soft_margin_loss({_PAIR}, int reduction=Mean) -> Tensor")
def soft_margin_loss(x: Tensor, target: Tensor, reduction: Size) -> Tensor:
    require(x.dtype is not DType.FLOAT16, "eager's steps overflow in half precision")
    target = broadcast_to(target, x.shape)
    return _pointwise(lambda a, b: log1p(exp(-a * b)), reduction, x, target)


@op(f"aten::kl_div({_PAIR}, int reduction=Mean, *, bool log_target=False) -> Tensor")
def kl_div(x: Tensor, target: Tensor, reduction: Size, log_target: bool) -> Tensor:
    def loss(wanted: Expr, given: Expr) -> Expr:
        return (
            exp(wanted) * (wanted - given) if log_target else xlogy(wanted, wanted) - wanted * given
        )

    return _pointwise(loss, reduction, target, x)


def _weights(x: Tensor, weight: Tensor | None) -> list[Tensor]:
    return [] if weight is None else [broadcast_to(weight, x.shape)]


@op(f"aten::binary_cross_entropy({_PAIR}, Tensor? weight=None, int reduction=Mean) -> Tensor")
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: Size
) -> Tensor:
    require(x.shape == target.shape, "its shapes differ")
    for tensor in (x, target):
        floating_type(tensor)
        inside = (tensor >= 0) & (tensor <= 1)
        check_each(x.shape, inside.at, RuntimeError, "a probability must be from 0 to 1")

    def loss(p: Expr, wanted: Expr, scale: Expr | float = 1) -> Expr:
        return ((wanted - 1) * maximum(log1p(-p), -100) - wanted * maximum(log(p), -100)) * scale

    return _pointwise(loss, reduction, x, target, *_weights(x, weight))


def _spread(g: Tensor, x: Tensor, weight: Tensor | None, reduction: Size) -> Tensor:
    """The cotangent of each element's own loss."""
    each = widened(g) / x.count if reduction == _MEAN else widened(g)
    return each if weight is None else each * weight


@derivatives.pullback("binary_cross_entropy")
def _entropy_pullback(
    g: Cotangents, y: Sequence[Tensor], x: Tensor, target: Tensor, *options: Any
) -> Any:
    each, p = _spread(g[0], x, *options), widened(x)
    floor = 9.999999960041972e-13  # Eager's 1e-12 is a float32.
    return {
        "self": each * (p - target) / ((1 - p) * p).clamp_min(floor),
        "target": each * -p.logit(),
    }


@op(
    f"aten::binary_cross_entropy_with_logits({_PAIR}, Tensor? weight=None,"
    " Tensor? pos_weight=None, int reduction=Mean) -> Tensor"
)
def binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None, boost: Tensor | None, reduction: Size
) -> Tensor:
    require(x.shape == target.shape, "its shapes differ")

    def loss(wanted: Expr, logit: Expr, *weights: Expr) -> Expr:
        likelihood = log_sigmoid(logit)
        if boost is not None:
            likelihood *= (weights[-1] - 1) * wanted + 1
        return ((1 - wanted) * logit - likelihood) * (1 if weight is None else weights[0])

    return _pointwise(loss, reduction, target, x, *_weights(x, weight), *_weights(x, boost))


@derivatives.pullback("binary_cross_entropy_with_logits")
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


@op(
    "aten::poisson_nll_loss(Tensor input, Tensor target, bool log_input, bool full, float eps,"
    " int reduction) -> Tensor"
)
def poisson_nll_loss(
    x: Tensor, target: Tensor, log_input: bool, full: bool, eps: Scalar, reduction: Size
) -> Tensor:
    def loss(rate: Expr, count: Expr) -> Expr:
        result = exp(rate) - count * rate if log_input else rate - count * log(rate + eps)
        stirling = count * log(count) - count + 0.5 * log(2 * math.pi * count)
        return result + select(count <= 1, 0, stirling) if full else result

    return _pointwise(loss, reduction, x, target)


@op(
    "aten::margin_ranking_loss(Tensor input1, Tensor input2, Tensor target, float margin=0.0,"
    " int reduction=Mean) -> Tensor"
)
def margin_ranking_loss(
    a: Tensor, b: Tensor, sign: Tensor, margin: Scalar, reduction: Size
) -> Tensor:
    check(a.rank == b.rank == sign.rank, RuntimeError, "the tensors must have equally many dims")
    return _reduced((-sign * (a - b) + margin * 1.0).clamp_min(0), reduction)


@op(f"aten::hinge_embedding_loss({_PAIR}, float margin=1.0, int reduction=Mean) -> Tensor")
def hinge_embedding_loss(x: Tensor, target: Tensor, margin: Scalar, reduction: Size) -> Tensor:
    floating_type(x)
    apart = where(target.ne(1), (margin - x).clamp_min(0), 0)
    return _reduced(apart + where(target.ne(-1), x, 0), reduction)


@op(
    "aten::cosine_embedding_loss(Tensor input1, Tensor input2, Tensor target, float margin=0.0,"
    " int reduction=Mean) -> Tensor"
)
def cosine_embedding_loss(
    a: Tensor, b: Tensor, sign: Tensor, margin: Scalar, reduction: Size
) -> Tensor:
    require(a.dtype.is_floating and a.dtype is b.dtype, "its inputs are not of one float type")
    fits = a.rank == b.rank == sign.rank + 1 <= 2
    check(fits, RuntimeError, "expected vectors or batches of them, with a target for each")
    lengths = ((a * a).sum(-1) + 1e-12) * ((b * b).sum(-1) + 1e-12)
    cosine = (a * b).sum(-1) / lengths.sqrt()
    apart = where(sign.eq(-1), (cosine - margin).clamp_min(0), 0)
    return _reduced(where(sign.eq(1), 1 - cosine, 0) + apart, reduction)


@op(
    "aten::triplet_margin_loss(Tensor anchor, Tensor positive, Tensor negative, float margin=1.0,"
    " float p=2.0, float eps=1e-06, bool swap=False, int reduction=Mean) -> Tensor"
)
def triplet_margin_loss(anchor: Tensor, like: Tensor, unlike: Tensor, *options: Any) -> Tensor:
    margin, p, eps, swap, reduction = options
    fits = anchor.rank == like.rank == unlike.rank
    check(fits, RuntimeError, "the tensors must have equally many dims")
    near, far = (pairwise_distance(anchor, x, p, eps, False) for x in (like, unlike))
    if swap:
        far = far.minimum(pairwise_distance(like, unlike, p, eps, False))
    return _reduced((margin + near - far).clamp_min(0), reduction)


def _class_dim(x: Tensor, weight: Tensor | None) -> int:
    floating_type(x)
    require(weight is None or weight.dtype is x.dtype, "its weight has another dtype")
    require(x.rank > 0, "it has no classes")
    dim = min(x.rank - 1, 1)
    require(x.shape[dim] != 0, "it has no classes")
    if weight is not None:
        check_shape("the weight", weight.shape, [x.shape[dim]])
    return dim


def _pick(x: Tensor, target: Tensor, dim: int, ignored: Size) -> Tensor:
    """The element of each target's class, or zero where the target is ignored."""

    def element(*i: Expr) -> Expr:
        label = cast(target.at(*i), INDEX)
        inside = minimum(maximum(label, 0), x.shape[dim] - 1)
        return select(label.eq(ignored), 0, x.at(*i[:dim], inside, *i[dim:]))

    return compute(target.shape, element)


def _class_weights(x: Tensor, weight: Tensor | None, dim: int) -> Tensor:
    """The weight of each element's class."""
    if weight is None:
        return compute(x.shape, lambda *i: const(1, x.dtype))
    return compute(x.shape, lambda *i: cast(weight.at(i[dim]), x.dtype))


def _check_labels(x: Tensor, target: Tensor, dim: int, ignored: Size) -> None:
    require(target.dtype is DType.INT64, "its targets are not int64")
    require(target.rank == x.rank - 1, "its targets have another rank")
    if dim:
        message = "a batch of {} cannot take {} targets"
        check(x.shape[0] == target.shape[0], ValueError, message, x.shape[0], target.shape[0])
    check_shape("the targets", target.shape, replaced(x.shape, dim))
    valid = target.eq(ignored) | ((target >= 0) & (target < x.shape[dim]))
    check_each(
        target.shape, valid.at, IndexError, "a target is not one of {} classes", x.shape[dim]
    )


def _weighted_mean(losses: Tensor, weights: Tensor, reduction: Size) -> Tensor:
    return losses.sum() / weights.sum() if reduction == _MEAN else _reduced(losses, reduction)


_CLASSES = f"{_PAIR}, Tensor? weight=None, int reduction=Mean, int ignore_index=-100"


@op(f"aten::nll_loss_nd({_CLASSES}) -> Tensor")
def nll_loss_nd(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: Size, ignored: Size
) -> Tensor:
    dim, wide = _class_dim(x, weight), widened(x)
    _check_labels(x, target, dim, ignored)
    weights = _pick(_class_weights(wide, weight, dim), target, dim, ignored)
    losses = _pick(-wide, target, dim, ignored) * weights
    return as_type(_weighted_mean(losses, weights, reduction), x.dtype)


@op(f"aten::nll_loss({_CLASSES}) -> Tensor")
def nll_loss(x: Tensor, *rest: Any) -> Tensor:
    require(x.rank <= 2, "its input has more than two dims")
    return nll_loss_nd(x, *rest)


@op(f"aten::cross_entropy_loss({_CLASSES}, float label_smoothing=0.0) -> Tensor")
def cross_entropy_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: Size,
    ignored: Size,
    smoothing: Scalar,
) -> Tensor:
    dim = _class_dim(x, weight)
    require(0 <= smoothing <= 1, "its smoothing is not a fraction")
    surprise, classes = -widened(x).log_softmax(dim), x.shape[dim]
    weights = _class_weights(surprise, weight, dim)
    if target.rank == x.rank and target.shape == x.shape:
        require(target.dtype is x.dtype and ignored < 0, "its targets are not probabilities")
        wanted = widened(target) * (1 - smoothing) + smoothing / classes
        return as_type(_reduced((surprise * wanted * weights).sum(dim), reduction), x.dtype)
    _check_labels(x, target, dim, ignored)
    picked = _pick(weights, target, dim, ignored)
    losses = _pick(surprise, target, dim, ignored) * picked
    if smoothing > 0:
        spread = where(target.eq(ignored), 0, (surprise * weights).sum(dim))
        losses = losses * (1 - smoothing) + spread * (smoothing / classes)
    return as_type(_weighted_mean(losses, picked, reduction), x.dtype)


@op(
    f"aten::multi_margin_loss({_PAIR}, Scalar p=1, Scalar margin=1, Tensor? weight=None,"
    " int reduction=Mean) -> Tensor"
)
def multi_margin_loss(
    x: Tensor, target: Tensor, p: Scalar, margin: Scalar, weight: Tensor | None, reduction: Size
) -> Tensor:
    require(x.rank <= 2 and target.rank <= 1 and p in (1, 2), "its arguments are out of range")
    require(target.count == math.prod(x.shape[:-1]), "it lacks a target for each row")
    require(target.count != 0, "eager leaves the loss of no rows unwritten")
    require(not x.dtype.is_half and target.dtype is DType.INT64, "it has other dtypes")
    scores = x.reshape([target.count, math.prod(x.shape[-1:])])
    labels, classes = target.reshape([target.count, 1]), scores.shape[_class_dim(scores, weight)]
    others = compute([classes], lambda label: label).ne(labels)
    excess = margin - scores.gather(1, labels) + scores
    losses = excess.pow(p) if weight is None else excess.pow(p) * weight.take(labels)
    rows = where(others & (excess > 0), losses, 0).sum(1) / classes
    return _reduced(rows if target.rank else rows.squeeze(0), reduction)


@op(f"aten::multilabel_margin_loss({_PAIR}, int reduction=Mean) -> Tensor")
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: Size) -> Tensor:
    """Each row of `target` lists classes, as far as its first -1."""
    require(1 <= x.rank <= 2 and x.count != 0, "its input is not one or more rows")
    require(x.dtype.is_floating and not x.dtype.is_half, f"it has no native form for {x.dtype}")
    require(target.dtype is DType.INT64, "its labels are not int64")
    check_shape("the target", target.shape, x.shape)
    classes, message = x.shape[-1], "a label must be -1, or one of {} classes"
    check(((target >= -1) & (target < classes)).all().item(), RuntimeError, message, classes)
    is_listed, labels = (target < 0).cumsum(-1).eq(0), target.clamp_min(0)
    is_other = labels.new_zeros(x.shape).scatter_add(-1, labels, is_listed.to(DType.INT64)).eq(0)
    excess = 1 - x.gather(-1, labels).unsqueeze(-1) + x.unsqueeze(-2)
    counts = is_listed.unsqueeze(-1) & is_other.unsqueeze(-2) & (excess > 0)
    return _reduced(where(counts, excess, 0).sum([-2, -1]) / classes, reduction)


derivatives.declare("huber_loss l1_loss margin_ranking_loss mse_loss smooth_l1_loss")
derivatives.declare("multilabel_margin_loss")
derivatives.declare("triplet_margin_loss", is_norm=True)
derivatives.declare("binary_cross_entropy_with_logits", not_by="pos_weight weight")
derivatives.declare(
    "cosine_embedding_loss hinge_embedding_loss kl_div poisson_nll_loss soft_margin_loss",
    not_by="target",
)
derivatives.declare("cross_entropy_loss multi_margin_loss nll_loss nll_loss_nd", not_by="weight")
derivatives.declare("binary_cross_entropy", not_by="weight", once=True)
