"""Lists of tensors or numbers whose length or contents are only known at run time."""

from __future__ import annotations

from typing import Any, NoReturn

from lampwork.errors import NotNative
from lampwork.ir.expr import ZERO, Var, as_expr
from lampwork.ir.hints import TYPICAL_SIZE
from lampwork.ir.program import ListEdit, ListRead, ListRef, Place, Target, Word
from lampwork.ops.joins import UNDEFINED, Join
from lampwork.ops.scalars import MAX_SIZE, Size, Sym, choose, is_scalar, unwrap
from lampwork.ops.table import kind_of
from lampwork.ops.tensor import Tensor
from lampwork.ops.trace import check, emit, fail, require


class NativeList:
    """`element` is what all that was ever stored has in common, or UNDEFINED.

    Only operators that say so take one of these for a list: see `Tensor[]` in `cat`.
    """

    def __init__(self) -> None:
        self.items = ListRef()
        self.element: Any = UNDEFINED
        self.stale_reads = 0  # How often `element` widened after code had relied on it.
        self._relied_on = False
        self._join = Join()
        emit(ListEdit("new", self.items, ZERO))

    @property
    def kind(self) -> str:
        self._relied_on = True
        return "Any[]" if self.element is UNDEFINED else f"{kind_of(self.element)}[]"

    def length(self) -> Size:
        length = Var("length", hint=TYPICAL_SIZE, bounds=(0, MAX_SIZE))
        emit(ListRead(self.items, None, [length]))
        return Sym(length)

    def position(self, index: Size) -> Size:
        """A checked index, counted from the front."""
        length = self.length()
        inside = (-length <= index) & (index < length)
        check(inside, IndexError, "index {} is out of range for a list of {}", index, length)
        position: Size = choose(index < 0, index + length, index)
        return position

    def read(self, position: Size) -> Any:
        self._relied_on = True
        if self.element is UNDEFINED:
            fail(IndexError, "the list is empty")
        value = self._join.refresh(self.element)
        targets: list[Target] = []
        for word, pattern in zip(_words(value), _words(self.element), strict=True):
            if isinstance(word, Place):
                targets.append(word.buffer)
            else:
                known = pattern not in self._join.own
                targets.append(Var("known", word.dtype) if known else word)  # type: ignore[arg-type]
        emit(ListRead(self.items, as_expr(position), targets))
        return value

    def write(self, action: str, position: Size, value: Any) -> None:
        """`action` is insert or set."""
        require(isinstance(value, Tensor) or is_scalar(value), "it is a list of other things")
        if self._join.match([self.element], [value]) is None:
            (self.element,) = self._join.merge_all([self.element], [value])
            self.stale_reads += self._relied_on
            self._relied_on = False
        words = _words(value)
        self.items.width = len(words) + isinstance(value, Tensor)
        emit(ListEdit(action, self.items, as_expr(position), words))

    def delete(self, position: Size) -> None:
        emit(ListEdit("delete", self.items, as_expr(position)))

    def _unknown(self, *_: object) -> NoReturn:
        raise NotNative("it needs the items of a list that is built at run time")

    __bool__ = __eq__ = __iter__ = __len__ = __getitem__ = __str__ = __repr__ = _unknown
    __hash__ = object.__hash__


def _words(value: Any) -> list[Word]:
    if not isinstance(value, Tensor):
        return [unwrap(value)]
    numbers = (value.role, *value.shape, *value.strides)
    return [Place(value.buffer, as_expr(value.offset)), *map(as_expr, numbers)]
