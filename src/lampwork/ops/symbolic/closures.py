"""Definitions that a pass puts into a graph. They are data, so that they can be stored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lampwork.ops.custom import is_custom


@dataclass(frozen=True, eq=False, repr=False)
class Closure:
    """`define(tensors, numbers, *data)` gives new tensors, and writes to none of its operands.
    It is a function at the top of its module, and `data` holds no symbol."""

    name: str  # It ends with the operator that it stands for, if there is one.
    define: Callable[..., Any]
    data: tuple[Any, ...] = ()

    @property
    def is_ours(self) -> bool:
        """Whether it cannot run a definition of the user's."""
        operator = self.name.rpartition(" ")[2]
        return "::" not in operator or not is_custom(operator)

    def __repr__(self) -> str:
        return f"<{self.name}>"
