"""What a family of operators says about their derivatives, beside their definitions.

Almost every derivative is derived from the definition (`derived`). But a definition that gives
eager's values can have another slope at a tie or an edge. So an operator is differentiated natively
only if it is `declare`d, once `make conformance` finds it right. Where it is not,
or is slow, a `formula`, a `substitute` or a `pullback` takes over. Each may decline a call with
`NotImplemented`, or leave it to torch by `require`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, bitcast, const
from lampwork.ir.schema import parse_schema
from lampwork.ops.custom import is_custom
from lampwork.ops.symbolic.layout import Sizes
from lampwork.ops.symbolic.primitives import compute
from lampwork.ops.symbolic.table import Definition, call, op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import FLOATING, map_elements

PULLBACK = "pullback of "  # Before an operator's name, this names its derivative.
Cotangents = Sequence[Any]  # For each result a tensor, or None if no gradient reaches it.
Call = Callable[..., Any]  # Calls an operator by name, as `table.call` does.
Rules = dict[str, Callable[..., Any]]


@dataclass(frozen=True, slots=True)
class Traits:
    """What eager's autograd does with an operator."""

    not_by: str = ""  # The parameters by which it is left to torch.
    is_constant: bool = False  # It reads only the sizes and dtypes of its operands.
    by_first_only: bool = False  # That is so of all but the first.
    gives_statistics: bool = False  # Only its first result has a gradient.
    constant_results: tuple[int, ...] = ()  # Or else the positions of those that have none.
    saves_result: bool = False  # Its backward raises if the result has been changed in place.
    is_norm: bool = False  # Its slope is zero where the root in it has none.
    once: bool = False  # Its second derivative, which is odd at some edge, is left to torch.
    in_place: bool = True  # Whether its form with a trailing underscore has a derivative too.


_traits: dict[str, Traits] = {}
_substitutes: Rules = {}
_substitutes_in_norms: Rules = {}
PULLBACKS: Rules = {}
COMPOSITES: Rules = {}
# For a call with a complex tensor. Its cotangent is that of the real part plus i times the other.
COMPLEX_PULLBACKS: Rules = {}
_complex_kinds: set[str] = set()


def _kinds(names: str) -> list[str]:
    return [name if "::" in name else f"aten::{name}" for name in names.split()]


def declare(names: str, **traits: Any) -> None:
    """Let these operators be differentiated natively."""
    _traits.update(dict.fromkeys(_kinds(names), Traits(**traits)))


def withdraw(kind: str) -> None:
    """Forget what was said of an operator that is being defined again."""
    _traits.pop(kind, None)
    PULLBACKS.pop(kind, None)


def declare_complex(names: str) -> None:
    """Let these operators, which are also declared, be differentiated on complex tensors too."""
    _complex_kinds.update(_kinds(names))


def _rule(rules: Rules, names: str) -> Callable[[Definition], Definition]:
    def add(function: Definition) -> Definition:
        rules.update(dict.fromkeys(_kinds(names), function))
        return function

    return add


def pullback(names: str) -> Callable[[Definition], Definition]:
    """It takes the cotangents, the results and the arguments. It gives the first argument's
    cotangent, or those of several in a dict by the parameters' names."""
    return _rule(PULLBACKS, names)


def composite(signature: str) -> Callable[[Definition], Definition]:
    """Define an operator by a function that takes a `Call` first, and makes every tensor by it.

    Its parts are then differentiated one by one. An operator that draws must be split like this,
    since a derived derivative runs the definition again.
    """

    def define(function: Definition) -> Definition:
        op(signature)(partial(function, call))
        COMPOSITES[parse_schema(signature).name] = function
        return function

    return define


def complex_pullback(names: str) -> Callable[[Definition], Definition]:
    declare_complex(names)
    return _rule(COMPLEX_PULLBACKS, names)


def substitute(names: str, in_norms: bool = False) -> Callable[[Definition], Definition]:
    """It stands in for the operator while any definition is being differentiated. It has the same
    value, and takes eager's side at each kink."""
    return _rule(_substitutes_in_norms if in_norms else _substitutes, names)


def formula(names: str, in_norms: bool = False) -> Callable[[Definition], Definition]:
    """A substitute, by its formula on one tensor's element and the other arguments."""

    def add(function: Definition) -> Definition:
        def on_tensor(x: Tensor, *others: object) -> Any:
            if not isinstance(x, Tensor) or not x.dtype.is_floating:
                return NotImplemented
            return map_elements(lambda element: function(element, *others), FLOATING, x)

        substitute(names, in_norms)(on_tensor)
        return function

    return add


def zeros(shape: Sizes, dtype: DType) -> Tensor:
    return compute(shape, lambda *_: const(0, dtype))


def or_zeros(cotangents: Cotangents, results: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(cotangents, results, strict=True)
    return [zeros(y.shape, y.dtype) if g is None else g for g, y in pairs]


def held(x: Expr) -> Expr:
    """The same value, with no slope."""
    return bitcast(bitcast(x, DType.INT64 if x.dtype is DType.FLOAT64 else DType.INT32), x.dtype)


def traits_of(kind: str) -> Traits:
    return _traits.get(kind) or Traits()


def substitutes_within(kind: str) -> Mapping[str, Callable[..., Any]]:
    return _substitutes | _substitutes_in_norms if traits_of(kind).is_norm else _substitutes


def is_declared(kind: str, parameters: Set[str], is_complex: bool = False) -> bool:
    """Whether it can be differentiated by these parameters."""
    twin = kind if is_custom(kind) else kind.removesuffix("_")
    if is_complex and _complex_kinds.isdisjoint((kind, twin)):
        return False
    if (traits := _traits.get(kind) or _traits.get(twin)) is None:
        return kind.startswith(PULLBACK) and not traits_of(kind.removeprefix(PULLBACK)).once
    return parameters.isdisjoint(traits.not_by.split())


def depends_on(kind: str, result: int, operand: int) -> bool:
    traits = traits_of(kind)
    is_statistic = (traits.gives_statistics and result > 0) or result in traits.constant_results
    return not (traits.is_constant or is_statistic or (traits.by_first_only and operand > 0))
