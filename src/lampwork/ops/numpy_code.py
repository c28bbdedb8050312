"""What a node means when its operand is a NumPy array that does not stand for a tensor.

In a call that passes arrays, every array is a tensor. In one that passes only torch's tensors, an
array that the program holds or makes is NumPy's, as it is in eager code: `table.std()` divides by
another count than torch's does, and `table.repeat(2)` repeats in another order.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial

import numpy as np

from lampwork.ir.graph import Node
from lampwork.ir.kinds import Kind
from lampwork.ops.builtins.table import OPERATORS, builtin_named

# Set while a call that passes only torch's tensors is compiled or interpreted.
arrays_are_numpys = ContextVar("arrays_are_numpys", default=False)

Test = Callable[[object], bool]

_BY_KIND: dict[str, Callable[..., object]] = {
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": operator.setitem,
    "aten::numpy_T": operator.attrgetter("T"),
    "aten::list": list,
    Kind.TUPLE: tuple,
    Kind.DTYPE: operator.attrgetter("dtype"),
}


def numpy_meaning(
    node: Node, args: Sequence[object], is_array: Test, is_tensor: Test
) -> Callable[..., object] | None:
    """The function that does the node, if it is NumPy's to do. An array passes `is_tensor` too."""
    kind = node.kind
    if kind in OPERATORS and not (node.written_as or node.method):
        tensors, builtin = [x for x in args if is_tensor(x)], builtin_named(kind)
        return builtin.function if builtin and tensors and all(map(is_array, tensors)) else None
    if (meaning := _on_an_array(node)) is None:
        return None
    return meaning if args and is_array(args[0]) else None


def _on_an_array(node: Node) -> Callable[..., object] | None:
    if node.kind == Kind.GET_ATTR:
        name = node.attributes["name"]
        return operator.attrgetter(name) if hasattr(np.ndarray, name) else None
    if node.kind == Kind.CALL_METHOD or node.method:
        name = node.method or node.attributes["name"]
        # A loop indexes what `__iter__` gives, which for an array is the array.
        is_numpys = name != "__iter__" and callable(getattr(np.ndarray, name, None))
        return partial(_call_method, name) if is_numpys else None
    if node.kind in (Kind.TUPLE_UNPACK, Kind.LIST_UNPACK):
        return list
    return _isinstance if node.kind == Kind.ISINSTANCE else _BY_KIND.get(node.kind)


def _call_method(name: str, array: object, /, *args: object, **kwargs: object) -> object:
    return getattr(array, name)(*args, **kwargs)


def _isinstance(array: object, classes: object) -> bool:
    """A graph may name the class of tensors by its type, which is no class."""
    options = classes if isinstance(classes, tuple) else getattr(classes, "__args__", None)
    if options is not None:
        return any(_isinstance(array, each) for each in options)
    return isinstance(classes, type) and isinstance(array, classes)
