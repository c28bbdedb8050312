"""What is known of a value that comes from one of several places: a branch, a loop or a list.

`Join.merge` finds the most exact value that two others are both instances of, by putting a fresh
variable wherever they differ. `Join.match` then says what those variables are on each path.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, INDEX, Expr, Operand, Var, as_expr, next_serial, substitute
from lampwork.ir.expr.buffers import Buffer, Origin
from lampwork.ir.hints import TYPICAL_SIZE, hint
from lampwork.ir.loops.program import Assign, If, Place, Target, Word
from lampwork.ops.symbolic.emission import current, emit, require
from lampwork.ops.symbolic.layout import Sizes, dense_strides, is_dense, stride_order, typical
from lampwork.ops.symbolic.scalars import (
    MAX_SIZE,
    Size,
    Sym,
    is_scalar,
    same,
    scalar_dtype,
    unwrap,
    wrap,
)
from lampwork.ops.symbolic.table import kind_of
from lampwork.ops.symbolic.tensor import Tensor


class _Undefined:
    """The value of a variable on a path that never reads it."""


UNDEFINED = _Undefined()


class Mismatch(NotNative):
    """Two paths give values that native code cannot hold in one variable."""


class Join:
    def __init__(self, since: int | None = None) -> None:
        # Variables made after this do not outlive the paths.
        self._start = next_serial() if since is None else since
        self.own: dict[Target, None] = {}
        self._merged: dict[tuple[Expr, Expr], Var] = {}
        self._tensors: dict[tuple[int, int], Tensor] = {}
        self._matched: dict[Buffer, Tensor] = {}

    def merge_all(self, first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
        """Merge pairwise. Values that are one and the same on both paths stay so."""
        self._merged, self._tensors = {}, {}
        return [self._merge(a, b) for a, b in zip(first, second, strict=True)]

    def _merge(self, a: Any, b: Any) -> Any:
        if a is b and not (isinstance(a, Tensor) and a.buffer in self.own):
            return a
        if a is UNDEFINED or b is UNDEFINED:
            return self._detached(b if a is UNDEFINED else a)
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return self._tensor(a, b)
        if is_scalar(a) and is_scalar(b) and scalar_dtype(a) is scalar_dtype(b):
            return self._number(unwrap(a), unwrap(b), _bounds(unwrap(a), unwrap(b)))
        if isinstance(a, tuple) and type(a) is type(b) and len(a) == len(b):
            return tuple.__new__(type(a), map(self._merge, a, b))
        if _equal_constants(a, b):
            return a
        raise Mismatch(f"a value is {describe(a)} on one path and {describe(b)} on another")

    def _detached(self, value: Any) -> Any:
        """`value`, with nothing that belongs to one path."""
        if isinstance(value, Tensor):
            return self._tensor(value, value)
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(self._detached, value))
        if isinstance(value, Sym):
            # Its formula would be taken for known on the other path too, which never computes it.
            return self._variable(value.expr, value.expr, _bounds(value.expr))
        if isinstance(value, (list, dict)) or kind_of(value).endswith("[]"):
            raise Mismatch(f"{describe(value)} is made on one path only")
        return value

    def _number(self, a: Expr, b: Expr, bounds: tuple[int, int]) -> Any:
        if a is b and all(variable.serial < self._start for variable in a.free):
            return wrap(a)
        return self._variable(a, b, bounds)

    def _variable(self, a: Expr, b: Expr, bounds: tuple[int, int]) -> Any:
        if (a, b) not in self._merged:
            usual = max(hint(a), hint(b), 2) if a.dtype is INDEX else 0
            self._merged[a, b] = Var("joined", a.dtype, usual, bounds)
            self.own[self._merged[a, b]] = None
        return wrap(self._merged[a, b])

    def _size(self, a: Size, b: Size, least: int = 0) -> Size:
        size: Size = self._number(as_expr(a), as_expr(b), (least, MAX_SIZE))
        return size

    def _tensor(self, a: Tensor, b: Tensor) -> Tensor:
        if (id(a), id(b)) not in self._tensors:
            self._tensors[id(a), id(b)] = self._reference(a, b)
        return self._tensors[id(a), id(b)]

    def _reference(self, a: Tensor, b: Tensor) -> Tensor:
        if _form(a) != _form(b):
            raise Mismatch(f"a value is {describe(a)} on one path and {describe(b)} on another")
        shape = tuple(map(self._size, a.shape, b.shape))
        for order in (stride_order(a.strides), stride_order(b.strides)):
            if all(is_dense(x.shape, x.strides, order) for x in (a, b)):
                strides = dense_strides(shape, order)
                break
        else:
            if _layout(a, shape) != _layout(b, shape):
                raise Mismatch("a tensor's dims lie in a different order in memory on each path")
            strides = tuple(
                self._size(s, t, -MAX_SIZE if min(typical(s), typical(t)) < 0 else 0)
                for s, t in zip(a.strides, b.strides, strict=True)
            )
        role = a.role if same(a.role, b.role) and isinstance(a.role, int) else self._role()
        merged = _referring(a, shape, strides, role)
        self.own[merged.buffer] = None
        a.buffer.shared = b.buffer.shared = True
        return replace(merged, grad_sources=a.grad_sources | b.grad_sources)

    def _role(self) -> Any:
        variable = Var("role", hint=TYPICAL_SIZE, bounds=(0, 2))
        self.own[variable] = None
        return wrap(variable)

    def match(self, merged: Sequence[Any], values: Sequence[Any]) -> Assign | None:
        """What makes `merged` stand for `values`; None if they are not an instance of it."""
        words: dict[Target, Word] = {}
        self._matched = {}
        if all(self._match(a, b, words) for a, b in zip(merged, values, strict=True)):
            return Assign(list(words), list(words.values()))
        return None

    def _match(self, merged: Any, value: Any, words: dict[Target, Word]) -> bool:
        if value is UNDEFINED:
            return True
        if isinstance(merged, Tensor) and merged.buffer in self.own:
            return isinstance(value, Tensor) and self._match_tensor(merged, value, words)
        if is_scalar(merged) and is_scalar(value):
            pattern, x = unwrap(merged), unwrap(value)
            if pattern not in self.own or pattern.dtype is not x.dtype:
                return pattern is x
            assert isinstance(pattern, Var)
            # Sizes and strides keep their bounds by construction. Other ints must show it.
            in_bounds = pattern.high <= MAX_SIZE or x.low >= 0 or pattern.low < 0
            return in_bounds and words.setdefault(pattern, x) is x
        if isinstance(merged, tuple) and type(merged) is type(value) and len(merged) == len(value):
            return all(self._match(a, b, words) for a, b in zip(merged, value, strict=True))
        return merged is value or _equal_constants(merged, value)

    def _match_tensor(self, merged: Tensor, value: Tensor, words: dict[Target, Word]) -> bool:
        if _form(merged) != _form(value):
            return False
        if self._matched.setdefault(merged.buffer, value) is not value:
            return False
        if not self._match((*merged.shape, merged.role), (*value.shape, value.role), words):
            return False
        order = stride_order(merged.strides)
        if is_dense(merged.shape, merged.strides, order):
            agree = is_dense(value.shape, value.strides, order)
        else:
            agree = _layout(merged, merged.shape) == _layout(value, merged.shape)
            agree = agree and self._match(merged.strides, value.strides, words)
        value.buffer.shared = True
        words[merged.buffer] = Place(value.buffer, value.start)
        return agree and value.grad_sources <= merged.grad_sources

    def loosened(self, merged: Any, value: Any) -> Any:
        """Something that differs from `value` just where `merged` has this join's variables."""
        if value is UNDEFINED or (is_scalar(merged) and unwrap(merged) in self.own):
            return merged
        if isinstance(merged, tuple) and type(merged) is type(value) and len(merged) == len(value):
            return tuple.__new__(type(value), map(self.loosened, merged, value))
        is_reference = isinstance(merged, Tensor) and merged.buffer in self.own
        if not is_reference or describe(merged) != describe(value):
            return value
        shape = self.loosened(merged.shape, value.shape)
        if is_dense(merged.shape, merged.strides):
            strides = dense_strides(shape, stride_order(merged.strides))
        else:
            strides = self.loosened(merged.strides, value.strides)
        role = self.loosened(merged.role, value.role)
        return replace(merged, shape=shape, strides=strides, role=role)

    def refresh(self, merged: Any) -> tuple[Any, dict[Expr, Var]]:
        """A merged tensor or number over variables of its own, and those variables."""
        is_tensor = isinstance(merged, Tensor)
        numbers = (merged.role, *merged.shape, *merged.strides) if is_tensor else (merged,)
        fresh = {
            old: Var(old.name, old.dtype, old.hint, (old.low, old.high))
            for old in map(unwrap, numbers)
            if isinstance(old, Var) and old in self.own
        }
        made: dict[Expr, Var] = {variable: variable for variable in fresh.values()}

        def renew(number: Any) -> Any:
            return wrap(substitute(unwrap(number), fresh))

        if not is_tensor:
            return renew(merged), made
        shape, strides = tuple(map(renew, merged.shape)), tuple(map(renew, merged.strides))
        return _referring(merged, shape, strides, renew(merged.role)), made


def view_or_copy(is_view: Operand, view: Tensor, make_copy: Callable[[], Tensor]) -> Tensor:
    """`view` if a condition on sizes that data decide holds, and otherwise a copy."""
    require(not view.is_conjugate, "whether its result is a conjugate depends on data")
    join, test = Join(), as_expr(is_view, BOOL)
    with current().nested(~test) as copying:
        copy = make_copy()
    merged = join.merge_all([view], [copy])
    keep, take_copy = join.match(merged, [view]), join.match(merged, [copy])
    if keep is None or take_copy is None:
        raise NotNative("its result's layout depends on a size that depends on data")
    emit(If(test, [keep], [*copying, take_copy]))
    result: Tensor = merged[0]
    return result


def _form(x: Tensor) -> tuple[DType, int, bool]:
    """What must be the same on every path."""
    return x.dtype, x.rank, x.is_conjugate


def _referring(like: Tensor, shape: Sizes, strides: Sizes, role: Size) -> Tensor:
    """A tensor of the same form, whose memory is chosen at run time."""
    sizes, steps = tuple(map(as_expr, shape)), tuple(map(as_expr, strides))
    buffer = Buffer.holding(Origin.REFERENCE, like.dtype, sizes, steps)
    buffer.shared = True
    return replace(
        like, buffer=buffer, shape=tuple(shape), strides=tuple(strides), offset=0, role=role
    )


def may_be_one(a: Tensor, b: Tensor) -> bool:
    """Whether two symbolic tensors may turn out to be the same object."""
    roles_differ = isinstance(a.role, int) and isinstance(b.role, int) and a.role != b.role
    is_joined = Origin.REFERENCE in (a.buffer.origin, b.buffer.origin)
    # A view picked from evenly spaced ones by a run-time index may be any of them.
    is_joined |= a.buffer is b.buffer and not as_expr(a.offset - b.offset).is_const
    return is_joined and (a.dtype, a.rank) == (b.dtype, b.rank) and not roles_differ


def _bounds(*numbers: Expr) -> tuple[int, int]:
    return 0 if all(x.low >= 0 for x in numbers) else INDEX.limits[0], INDEX.limits[1]


def _layout(x: Tensor, shape: Sequence[Size]) -> list[tuple[int, int]]:
    """The order of the dims that matter, each with the sign of its stride."""
    signs = [(typical(stride) > 0) - (typical(stride) < 0) for stride in x.strides]
    return [(dim, signs[dim]) for dim in stride_order(x.strides) if not same(shape[dim], 1)]


def _equal_constants(a: Any, b: Any) -> bool:
    return type(a) is type(b) and kind_of(a) in ("str", "Device") and bool(a == b)


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {'conjugated ' * value.is_conjugate}{value.dtype} tensor with {value.rank} dims"
    return "None" if value is None else f"of type {kind_of(value) or type(value).__name__}"
