"""The methods that `dataclasses` writes. They have no source to compile, so they are made again."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from lampwork.formats.lamp.python_graphs import function_of, positional
from lampwork.frontend.lowering.builder import Builder
from lampwork.frontend.lowering.function import Function
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind

_COMPARISONS = ("__eq__", "__lt__", "__le__", "__gt__", "__ge__")


def generated_method(cls: type, member: object, saved: type) -> Function | None:
    """`member` as a method of `saved`, which stands for `cls`. None unless it was generated."""
    code = getattr(getattr(member, "__wrapped__", member), "__code__", None)
    if code is None or code.co_filename != "<string>":
        return None
    name = code.co_name
    owner = next((base for base in cls.__mro__ if vars(base).get(name) is member), None)
    if owner is None or not dataclasses.is_dataclass(owner):
        return None
    fields = dataclasses.fields(owner)

    def values(builder: Builder, instance: Value, names: Sequence[str]) -> list[Value]:
        return [builder.get_attribute(instance, field) for field in names]

    def compare(builder: Builder, *instances: Value) -> Value:
        names = [field.name for field in fields if field.compare]

        def by_fields() -> Value:
            tuples = (builder.tuple(values(builder, x, names)) for x in instances)
            return builder.operator(f"aten::{name.strip('_')}", *tuples)

        is_alike = builder.emit(Kind.HAS_TYPE, instances[1], builder.constant(saved))
        return builder.choose(is_alike, by_fields, lambda: builder.constant(NotImplemented))

    def hashed(builder: Builder, instance: Value) -> Value:
        names = [f.name for f in fields if (f.compare if f.hash is None else f.hash)]
        return builder.operator("aten::hash", builder.tuple(values(builder, instance, names)))

    def shown(builder: Builder, instance: Value) -> Value:
        names = [field.name for field in fields if field.repr]
        template = f"{cls.__qualname__}({', '.join(f'{field}={{}}' for field in names)})"
        texts = (builder.operator(Kind.REPR, x) for x in values(builder, instance, names))
        return builder.operator("aten::format", builder.constant(template), *texts)

    if name in _COMPARISONS:
        return function_of(name, positional("self", "other"), compare)
    emit = {"__hash__": hashed, "__repr__": shown}.get(name)
    return function_of(name, positional("self"), emit) if emit else None
