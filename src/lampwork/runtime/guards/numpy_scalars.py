"""Answers questions about NumPy's scalars, by guards that convert them and calculate with them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from lampwork.ir.containers import map_leaves, parts
from lampwork.ops.builtins.table import builtin_named
from lampwork.ops.symbolic.host_objects import HostObject, NeverNative
from lampwork.runtime.guards.arguments import Access, Shown


def _unless_it_raises(function: Callable[..., object], *operands: object) -> object:
    """The program may never come to this calculation, so an error is only a guard that fails."""
    try:
        return function(*operands)
    except Exception:
        return None


class NumPyScalars(Shown):
    def number(self, scalar: HostObject) -> Any:
        def read() -> Any:
            access, number = self._access(scalar), scalar.value.item()
            expression = self.code.call(type(number), access.name)
            return self._child(number, access, "number", expression, access.fixed)

        return self._ask((id(scalar.value), "number", None), read)

    def calculate(self, kind: str, operands: Sequence[object]) -> Any:
        builtin = builtin_named(kind)
        assert builtin is not None

        def read() -> Any:
            real = map_leaves(operands, lambda x: x.value if isinstance(x, HostObject) else x)
            if (answer := _unless_it_raises(builtin.function, *real)) is None:
                raise NeverNative("a calculation with a NumPy scalar raises an error")
            scalars = (self._access(x) for x in parts(operands) if isinstance(x, HostObject))
            if all(access.fixed for access in scalars):
                return self._show(answer, self._fixed(answer, path))
            function = self.code.constant(builtin.function)
            call = self.code.call(_unless_it_raises, function, *map(self._spelled, operands))
            return self._show(answer, Access(self.code.local(call), path))

        path = kind, self._path(operands)
        return self._ask((kind, *map(self._spelled, operands)), read)

    def _spelled(self, operand: object) -> str:
        if isinstance(operand, HostObject):
            return self._access(operand).name
        if isinstance(operand, (list, tuple)):
            items = "".join(f"{self._spelled(item)}, " for item in operand)
            return f"[{items}]" if isinstance(operand, list) else f"({items})"
        return self.code.constant(operand)

    def _path(self, operand: object) -> Hashable:
        """A hash, so that a long chain of calculations does not make long paths."""
        if isinstance(operand, (list, tuple)):
            return hash(tuple(map(self._path, operand)))
        return self._access(operand).path if isinstance(operand, HostObject) else repr(operand)
