"""What TorchScript does with a declared type at run time: tests for it, and converts to it."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence

from lampwork.frontend.lowering.builder import Builder
from lampwork.ir.dtypes import Device
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import INT, TENSOR

# Finds the archive's class that an annotation such as `__torch__.Pair` names.
FindClass = Callable[[ast.expr], type | None]

_CLASSES: dict[str, object] = {
    "Tensor": TENSOR, "int": int, "float": float, "bool": bool, "str": str, "complex": complex,
    "NoneType": type(None), "Device": Device, "List": list, "list": list, "Tuple": tuple,
    "tuple": tuple, "Dict": dict, "dict": dict, "Any": object, "number": (int, float, complex),
}  # fmt: skip
_CONVERSIONS = {
    "float": "aten::Float", "bool": "aten::Bool", "complex": "aten::Complex",
    "Device": "aten::device",
}  # fmt: skip
# A list of these is only copied: converting each item would cost a step for each.
_ITEMS_AS_GIVEN = ("Tensor", "int", "bool", "str", "Any")


def _parts(annotation: ast.expr | None) -> tuple[str, Sequence[ast.expr]]:
    """`Dict[str, int]` is "Dict" and its two parameters. A class of the archive's has no name."""
    match annotation:
        case ast.Name(name):
            return name, ()
        case ast.Constant(None):
            return "NoneType", ()
        case ast.Subscript(ast.Name(name), ast.Tuple(items)):
            return name, items
        case ast.Subscript(ast.Name(name), item):
            return name, [item]
        case ast.Tuple(items):
            return "Union", items
    return "", ()


def _all(builder: Builder, tests: Sequence[Callable[[], Value]], goal: bool = True) -> Value:
    """Whether every test holds, or with a `goal` of False, whether any does."""
    if len(tests) == 1:
        return tests[0]()
    arms = (lambda: _all(builder, tests[1:], goal), lambda: builder.constant(not goal))
    return builder.choose(tests[0](), *(arms if goal else arms[::-1]))


def is_instance(builder: Builder, value: Value, annotation: ast.expr, find: FindClass) -> Value:
    """Containers have no element type here, so the first item speaks for all."""
    name, parameters = _parts(annotation)

    def test(item: Callable[[], Value], syntax: ast.expr) -> Callable[[], Value]:
        return lambda: is_instance(builder, item(), syntax, find)

    def item_of(sequence: Value, position: int) -> Callable[[], Value]:
        return lambda: builder.emit("aten::__getitem__", sequence, builder.constant(position))

    def starts_with(view: str, syntax: ast.expr) -> Value:
        items = builder.emit(view, value) if view else value
        is_empty = builder.negate(builder.truth(builder.length(items)))
        return _all(builder, [lambda: is_empty, test(item_of(items, 0), syntax)], False)

    def is_a(cls: object) -> Value:
        return builder.operator(Kind.ISINSTANCE, value, builder.constant(cls))

    if name in ("Union", "Optional") and parameters:
        choices = [*parameters, ast.Constant(None)] if name == "Optional" else parameters
        return _all(builder, [test(lambda: value, choice) for choice in choices], False)
    if (cls := _CLASSES.get(name) or find(annotation)) is None:
        builder.refuse("this type cannot be tested for")
    tests: list[Callable[[], Value]] = [lambda: is_a(cls)]
    match name, parameters:
        case "int", _:
            tests.append(lambda: builder.negate(is_a(bool)))
        case "List", [item]:
            tests.append(lambda: starts_with("", item))
        case "Dict", [key, item]:
            tests.append(lambda: starts_with("aten::keys", key))
            tests.append(lambda: starts_with("aten::values", item))
        case "Tuple", _ if isinstance(annotation, ast.Subscript):
            count = builder.constant(len(parameters))
            tests.append(lambda: builder.operator("aten::eq", builder.length(value), count))
            tests += (test(item_of(value, n), item) for n, item in enumerate(parameters))
    return _all(builder, tests)


def needs_conversion(annotation: ast.expr | None) -> bool:
    name, parameters = _parts(annotation)
    if name == "Optional":
        return any(map(needs_conversion, parameters))
    is_class = isinstance(annotation, ast.Attribute)
    return is_class or name in ("int", "List", "Dict", "Tuple", *_CONVERSIONS)


def converted(
    builder: Builder, value: Value, annotation: ast.expr | None, find: FindClass
) -> Value:
    """A value from Python as TorchScript takes it. It works on its own copies of containers."""

    def convert(item: Value, syntax: ast.expr) -> Value:
        return converted(builder, item, syntax, find)

    match _parts(annotation):
        case name, () if name in _CONVERSIONS:
            return builder.operator(_CONVERSIONS[name], value)
        case "int", ():
            is_wrong = builder.operator(Kind.ISINSTANCE, value, builder.constant((float, str)))
            return builder.choose(
                is_wrong,
                lambda: builder.raise_error(f"`{value.name}` must be an int", RuntimeError),
                lambda: builder.operator("aten::Int", value),
            )
        case "Optional", [inner] if needs_conversion(inner):
            is_none = builder.operator("aten::__is__", value, builder.constant(None))
            return builder.choose(is_none, lambda: value, lambda: convert(value, inner))
        case "Tuple", items:
            return builder.tuple([*map(convert, builder.unpack(value, len(items)), items)])
        case "List", [item]:
            return _converted_items(builder, value, item, convert)
        case "Dict", [_, item] if _parts(item)[0] in _ITEMS_AS_GIVEN:
            return builder.emit("aten::dict", value)
        case "Dict", [_, item]:
            keys, values = (builder.emit(view, value) for view in ("aten::keys", "aten::values"))
            columns = builder.tuple([keys, _converted_items(builder, values, item, convert)])
            pairs = builder.emit(Kind.ZIP, columns, builder.constant(False))
            return builder.emit("aten::dict", pairs)
    cls = find(annotation) if annotation else None
    if cls and issubclass(cls, tuple):
        fields = builder.unpack(value, len(vars(cls.__mro__[1])["_fields"]))
        return builder.emit(Kind.NAMED_TUPLE, builder.constant(cls), *fields)
    return value


def _converted_items(
    builder: Builder,
    items: Value,
    annotation: ast.expr,
    convert: Callable[[Value, ast.expr], Value],
) -> Value:
    if _parts(annotation)[0] in _ITEMS_AS_GIVEN:
        return builder.emit("aten::list", items)
    result, true = builder.list([]), builder.constant(True)
    body = builder.node(Kind.LOOP, builder.length(items), true).add_block()
    with builder.inside(body):
        item = builder.emit("aten::__getitem__", items, body.add_input(INT))
        builder.emit("aten::append", result, convert(item, annotation))
        body.set_outputs([true])
    return result
