"""The outcome of one call, found by running the operator's own definition on symbols.

No data is touched. Where a dtype or a rank is unknown, each possibility is tried in turn.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir.dtypes import CPU, Device, DType
from lampwork.ir.expr import ZERO, Expr, Var, as_expr
from lampwork.ir.expr.buffers import Buffer, Origin
from lampwork.ir.hints import TYPICAL_SIZE
from lampwork.ir.kinds import Kind
from lampwork.ir.loops.program import Exit, walk
from lampwork.ir.types import ANY, BOOL, FLOAT, INT, TensorType
from lampwork.ops.builtins.table import find_builtin
from lampwork.ops.custom import USER_DEFINED
from lampwork.ops.symbolic import table
from lampwork.ops.symbolic.emission import Failure, Trace
from lampwork.ops.symbolic.layout import dense_strides, is_dense
from lampwork.ops.symbolic.scalars import MAX_SIZE, Size, Sym
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.torch_size import Size as Shape
from lampwork.passes.analysis.behaviour import aten
from lampwork.passes.analysis.facts import (
    NEVER,
    Dim,
    Fact,
    Items,
    Known,
    TensorFact,
    has_known_layout,
    have_same_sizes,
    is_atom,
    is_constant,
    items_of,
    join,
    widen,
)

_MOST_VARIANTS = 48
_WIDEST_INT = 64
_LONGEST_CONSTANT = 4096
_OTHER_DEFAULTS = (DType.FLOAT64, DType.FLOAT16, DType.BFLOAT16)
_SCALAR_DTYPES = {INT: DType.INDEX, FLOAT: DType.FLOAT64, BOOL: DType.BOOL}
# Like elementwise operators, these succeed for every rank if they do for ranks 0 and 1.
_ANY_RANK = aten(
    "clone detach alias contiguous zeros_like ones_like full_like sum dim numel size to type_as"
    " float double"
)
_COMPOSED_ELEMENTWISE = aten("div divide pow rsub float_power nan_to_num hardshrink log_sigmoid")
# Whether these raise depends on strides.
_STRIDE_SENSITIVE = aten("view view_as as_strided")
_SIZE_QUERIES = aten("size dim numel len is_floating_point") | {Kind.DTYPE}
_TAKES_DEVICE_OF_OTHER = aten("to type_as")
_MOVES_TO = {"aten::cpu": CPU, "aten::cuda": Device("cuda")}
# A small argument can make these build something huge.
_GROWING = aten("pow pow_ mul mul_ __lshift__ __ilshift__ factorial center ljust rjust zfill")
_NEVER_FOLDED = aten("hash percentFormat expandtabs") | {Kind.FORMAT_VALUE, Kind.STR_FORMAT}


@dataclass(frozen=True, slots=True)
class Outcome:
    result: Fact = ANY
    infallible: bool = False


UNKNOWN = Outcome()


@dataclass(frozen=True, slots=True)
class Call:
    """`firsts` gives, for each argument, the first position at which the same value is passed."""

    kind: str
    arguments: tuple[Fact, ...]
    keywords: tuple[str, ...]
    firsts: tuple[int, ...]
    default_dtype: DType | None = None  # None if it may be any.

    def with_argument(self, position: int, fact: Fact) -> Call:
        pairs = zip(self.firsts, self.arguments, strict=True)
        first = self.firsts[position]
        return replace(self, arguments=tuple(fact if n == first else old for n, old in pairs))


def evaluate(call: Call) -> Outcome:
    # A user's definition may be edited, and must not be tried on dtypes that no call has.
    return UNKNOWN if call.kind in USER_DEFINED else _evaluate(call)


@lru_cache(8192)
def _evaluate(call: Call) -> Outcome:
    tensors = {
        position: fact
        for position, fact in enumerate(call.arguments)
        if isinstance(fact, TensorFact) and call.firsts[position] == position
    }
    if all(_is_complete(fact) for fact in tensors.values()):
        return _run_for_each_default(call)
    rankless = any(fact.type.sizes is None for fact in tensors.values())
    if rankless and call.kind not in _ANY_RANK and not is_elementwise(call.kind):
        return UNKNOWN
    choices = [_completions(fact) for fact in tensors.values()]
    if math.prod(map(len, choices)) > _MOST_VARIANTS:
        return UNKNOWN
    outcomes = []
    for chosen in itertools.product(*choices):
        variant = call
        for position, fact in zip(tensors, chosen, strict=True):
            variant = variant.with_argument(position, fact)
        outcomes.append(evaluate(variant))
    result = reduce(join, (outcome.result for outcome in outcomes))
    if rankless:
        result = widen(result)
    if rankless and isinstance(result, TensorFact):
        result = replace(result, type=replace(result.type, sizes=None, strides=None))
    infallible = all(outcome.infallible for outcome in outcomes)
    # Tensors of unknown rank may not broadcast, and what is really a number may divide by zero.
    divisor = call.arguments[1] if call.kind == "aten::div" and call.arguments[1:] else Known(1)
    divides = rankless and not (isinstance(divisor, Known) and divisor.value)
    return Outcome(result, infallible and not (rankless and len(tensors) > 1) and not divides)


def is_elementwise(kind: str) -> bool:
    """Whether each element of the result depends only on the corresponding ones of its operands."""
    operators = table.overloads(kind)
    marked = bool(operators) and all(operator.elementwise for operator in operators)
    return marked or kind in _COMPOSED_ELEMENTWISE


def _is_complete(fact: TensorFact) -> bool:
    return fact.type.dtype is not None and fact.type.sizes is not None


def _completions(fact: TensorFact) -> list[TensorFact]:
    shapes = [(), (None,)] if fact.type.sizes is None else [fact.type.sizes]
    return [
        TensorFact(replace(fact.type, sizes=sizes)).with_dtype(dtype)
        for dtype in sorted(fact.dtypes)
        for sizes in shapes
    ]


class _Symbols:
    """Turns facts into what definitions compute with, and back. It is the trace's host too."""

    def __init__(self, default_dtype: DType) -> None:
        self._default_dtype, self.has_read_default = default_dtype, False
        self.sizes: dict[int, Sym] = {}
        self.symbols: dict[Expr, int] = {}
        self.tensors: list[TensorType] = []

    def default_dtype(self) -> DType:
        self.has_read_default = True
        return self._default_dtype

    def encoding(self, weight: Buffer) -> None:
        return None

    def has_torch(self) -> bool:
        return True

    def generator(self, formula: str, given: object) -> Expr:
        return ZERO

    def may_fix(self, symbol: Var) -> bool:
        return False

    def exit_for(self, failure: Failure) -> Exit:
        return Exit(1, [])

    def size(self, size: int | None) -> Size:
        if size is not None and size >= 0:
            return size
        fresh = Sym(Var("size", hint=TYPICAL_SIZE, bounds=(0, MAX_SIZE)))
        if size is None:
            return fresh
        self.symbols[fresh.expr] = size
        return self.sizes.setdefault(size, fresh)

    def realise(self, fact: Fact) -> Any:
        match fact:
            case Known():
                return fact.value
            case Dim():
                return self.size(fact.symbol)
            case Items():
                return fact.container(map(self.realise, fact.items))
            case TensorFact(TensorType(dtype=DType() as dtype, sizes=tuple() as sizes) as type):
                if not dtype.is_native:
                    raise NotNative
                self.tensors.append(type)
                shape = tuple(map(self.size, sizes))
                # Dtypes and sizes never depend on strides, so any will do for unknown ones.
                strides: Any = type.strides if has_known_layout(type) else dense_strides(shape)
                extents, steps = tuple(map(as_expr, shape)), tuple(map(as_expr, strides))
                return Tensor.of(Buffer(Origin.ARGUMENT, dtype, extents, steps))
            case TensorFact():
                raise NotNative
        if fact not in _SCALAR_DTYPES:
            raise NotNative
        return Sym(Var("number", _SCALAR_DTYPES[fact], TYPICAL_SIZE))

    def describe(self, value: Any, device: Device | None, grad: bool | None) -> Fact:
        if isinstance(value, Tensor):
            sizes = tuple(
                size if isinstance(size, int) else self.symbols.get(size.expr)
                for size in value.shape
            )
            strides = tuple(n if isinstance(n, int) else None for n in value.strides)
            moved = any(type.device != device for type in self.tensors if type.sizes)
            certain = all(map(has_known_layout, self.tensors))
            if moved and not is_dense(value.shape, value.strides):
                certain = False
            layout = strides if certain or not sizes else None
            return TensorFact.of(TensorType(value.dtype, sizes, layout, device, grad))
        if isinstance(value, Sym):
            if value.expr in self.symbols:
                return Dim(self.symbols[value.expr])
            return next(type for type, dtype in _SCALAR_DTYPES.items() if dtype is value.expr.dtype)
        if type(value) in (list, tuple, Shape):
            items = tuple(self.describe(item, device, grad) for item in value)
            return items_of(type(value), items)
        return Known(value) if is_atom(value) and not _is_large(value) else ANY


def _run_for_each_default(call: Call) -> Outcome:
    symbols = _Symbols(DType.FLOAT32 if call.default_dtype is None else call.default_dtype)
    outcomes = [_run(call, symbols)]
    if call.default_dtype is None and symbols.has_read_default:
        outcomes += [_run(call, _Symbols(dtype)) for dtype in _OTHER_DEFAULTS]
    result = reduce(join, (outcome.result for outcome in outcomes))
    return Outcome(result, all(outcome.infallible for outcome in outcomes))


def _run(call: Call, symbols: _Symbols) -> Outcome:
    """A result of NEVER means that the call is sure to raise."""
    trace = Trace(symbols)
    with trace.active():
        try:
            values: list[Any] = []
            for position, (first, fact) in enumerate(zip(call.firsts, call.arguments, strict=True)):
                values.append(symbols.realise(fact) if first == position else values[first])
            count = len(values) - len(call.keywords)
            args, kwargs = values[:count], dict(zip(call.keywords, values[count:], strict=True))
            builtin = find_builtin(call.kind, args, lambda value: isinstance(value, Tensor))
            if builtin is None:
                outcome = _run_operator(call, symbols, args, kwargs)
            elif builtin.mutates or builtin.effect or symbols.tensors or _may_grow(call, args):
                return UNKNOWN
            else:
                result = builtin.function(*args, **kwargs)
                outcome = Outcome(symbols.describe(result, None, None), True)
        except Failure:
            return Outcome(NEVER)
        except (NotNative, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            return UNKNOWN  # Whatever a builtin raises here, it raises again when the graph runs.
    checked = any(isinstance(statement, Exit) for statement in walk(trace.program.body))
    return replace(outcome, infallible=False) if checked else outcome


def _run_operator(
    call: Call, symbols: _Symbols, args: list[Any], kwargs: dict[str, Any]
) -> Outcome:
    operator, arguments = table.resolve(
        "aten::cpu" if call.kind in _MOVES_TO else call.kind, args, kwargs
    )
    requested = [argument for argument in arguments if isinstance(argument, Device)]
    # Definitions are written for the CPU, and only the result's device differs elsewhere.
    result = operator.define(*(CPU if isinstance(a, Device) else a for a in arguments))
    if call.kind in ("aten::size", "aten::stride") and isinstance(result, tuple):
        result = list(result)
    tensors = symbols.tensors
    # A 0-dim tensor on the CPU may be used with those of any device.
    devices = {t.device for t in tensors if t.sizes or t.device != CPU} or {CPU}
    device = requested[0] if requested else _result_device(call.kind, tensors, devices)
    untracked = all(t.requires_grad is False for t in tensors) and "requires_grad" not in kwargs
    fact = symbols.describe(result, device, False if untracked and tensors else None)
    if is_constant(fact) and call.kind not in _SIZE_QUERIES:
        # The answer may have come from the strides or the device that stood in for the real ones.
        is_real = all(has_known_layout(type) and type.device == CPU for type in tensors)
        fact = fact if is_real else widen(fact)
    infallible = len(devices - {None}) <= 1 and set(requested) <= devices | {CPU}
    if call.kind in _STRIDE_SENSITIVE and not has_known_layout(tensors[0]):
        same = isinstance(fact, TensorFact) and have_same_sizes(fact.type, tensors[0])
        infallible = infallible and same and call.kind != "aten::as_strided"
    return Outcome(fact, infallible)


def _result_device(
    kind: str, tensors: list[TensorType], devices: set[Device | None]
) -> Device | None:
    if kind in _MOVES_TO:
        return _MOVES_TO[kind]
    if kind in _TAKES_DEVICE_OF_OTHER:
        return tensors[-1].device
    if tensors and kind.endswith(("_as", "_", "::copy")) and not kind.endswith("__"):
        return tensors[0].device
    # Indices may be on the CPU, whatever they index.
    others = devices - {CPU} or {CPU}
    return others.pop() if len(others) == 1 else None


def _may_grow(call: Call, args: list[Any]) -> bool:
    if call.kind in _NEVER_FOLDED:
        return True
    if call.kind not in _GROWING:
        return False
    counts = [abs(arg) for arg in args if type(arg) is int]
    if "mul" in call.kind:
        repeats = any(isinstance(arg, (str, list, tuple)) for arg in args)
        return repeats and max(counts, default=0) > _WIDEST_INT
    return bool(counts) and counts[-1] > _WIDEST_INT


def _is_large(value: object) -> bool:
    if isinstance(value, int):
        return value.bit_length() > _WIDEST_INT
    return isinstance(value, str) and len(value) > _LONGEST_CONSTANT
