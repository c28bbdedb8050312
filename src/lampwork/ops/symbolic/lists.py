"""Lists of tensors or numbers whose length or contents are only known at run time."""

from __future__ import annotations

from typing import Any, NoReturn

from lampwork.errors import NotNative
from lampwork.ir.expr import ZERO, Expr, Var, as_expr, next_serial, substitute
from lampwork.ir.hints import TYPICAL_SIZE
from lampwork.ir.loops.program import ListAction, ListEdit, ListRead, ListRef, Place, Target, Word
from lampwork.ops.symbolic.emission import check, current, emit, fail, require
from lampwork.ops.symbolic.joins import UNDEFINED, Join, Mismatch
from lampwork.ops.symbolic.scalars import MAX_SIZE, Size, Sym, choose, is_scalar, unwrap
from lampwork.ops.symbolic.table import kind_of
from lampwork.ops.symbolic.tensor import Tensor


class NativeList:
    """`element` is what all that was ever stored has in common, or UNDEFINED.

    Only operators that say so take one of these for a list: see `Tensor[]` in `cat`.
    """

    def __init__(self) -> None:
        self.items = ListRef()
        self.element: Any = UNDEFINED
        self.is_tuple = False  # It stands for one, and so may be read but not changed or let out.
        self.fixed_length: Size | None = None
        self.resizings = 0  # How many statements that change its length have been written.
        self._serial = next_serial()
        self._relied_on = False
        self._join = Join()
        emit(ListEdit(ListAction.NEW, self.items, ZERO))

    @property
    def kind(self) -> str:
        self._relied_on = True
        return "Any[]" if self.element is UNDEFINED else f"{kind_of(self.element)}[]"

    @property
    def is_paired(self) -> bool:
        return isinstance(self.element, Tensor) and self.element.is_paired

    def length(self) -> Size:
        if self.fixed_length is not None:
            return self.fixed_length
        length = Var("length", hint=TYPICAL_SIZE, bounds=(0, MAX_SIZE))
        emit(ListRead(self.items, None, [length]))
        return Sym(length)

    def position(self, index: Size) -> Size:
        return checked_position(index, self.length())

    def read(self, position: Size) -> Any:
        self._relied_on = True
        if self.element is UNDEFINED:
            fail(IndexError, "the list is empty")
        value, fresh = self._join.refresh(self.element)
        targets: list[Target] = []
        for word in _words(value):
            if isinstance(word, Place):
                targets.append(word.buffer)
            else:
                # A word that follows from earlier ones is read, and then ignored. It may not agree
                # with them: a stride that is the next dim's size was stored as 1 if that was 0.
                targets.append(fresh.pop(word, Var("known", word.dtype)))
        emit(ListRead(self.items, as_expr(position), targets))
        return value

    def write(self, action: ListAction, position: Size, value: Any) -> None:
        """`action` is insert or set."""
        require(not self.is_tuple, "it changes a tuple")
        require(isinstance(value, Tensor) or is_scalar(value), "it is a list of other things")
        require(not (isinstance(value, Tensor) and value.is_conjugate), "it lists a conjugate")
        if (assignment := self._join.match([self.element], [value])) is None:
            (self.element,) = self._join.merge_all([self.element], [value])
            current().widened_lists += [self._serial] * self._relied_on
            self._relied_on = False
            if (assignment := self._join.match([self.element], [value])) is None:
                raise Mismatch("the tensors of a list are laid out in different ways")
        # Strides are stored as `element` has them: along a dim of size 1, the value's may differ.
        given = dict(zip(assignment.targets, assignment.words, strict=True))
        numbers = {v: x for v, x in given.items() if isinstance(v, Var) and isinstance(x, Expr)}
        words = [
            given[word.buffer] if isinstance(word, Place) else substitute(word, numbers)
            for word in _words(self.element)
        ]
        self.resizings += action is ListAction.INSERT
        self.items.width = len(words) + isinstance(value, Tensor)
        emit(ListEdit(action, self.items, as_expr(position), words))

    def delete(self, position: Size) -> None:
        require(not self.is_tuple, "it changes a tuple")
        self.resizings += 1
        emit(ListEdit(ListAction.DELETE, self.items, as_expr(position)))

    def _unknown(self, *_: object) -> NoReturn:
        raise NotNative("it needs the items of a list that is built at run time")

    __bool__ = __eq__ = __iter__ = __len__ = __getitem__ = __str__ = __repr__ = _unknown
    __hash__ = object.__hash__


def checked_position(index: Size, length: Size) -> Size:
    """An index into a list, counted from the front."""
    inside = (-length <= index) & (index < length)
    check(inside, IndexError, "index {} is out of range for a list of {}", index, length)
    position: Size = choose(index < 0, index + length, index)
    return position


def _words(value: Any) -> list[Word]:
    if not isinstance(value, Tensor):
        return [unwrap(value)]
    numbers = (value.role, *value.shape, *value.strides)
    return [Place(value.buffer, value.start), *map(as_expr, numbers)]
