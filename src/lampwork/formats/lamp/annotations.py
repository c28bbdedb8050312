"""Tests, in a file's own code, whether arguments fit the annotations that a graph has believed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from lampwork.frontend.lowering.builder import Builder
from lampwork.ir.assumptions import ANNOTATED_CLASSES
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import NONE, TENSOR, NamedType, TensorType, Type

Test = Callable[[], Value]


def annotation_test(builder: Builder, original: Graph, inputs: Sequence[Value]) -> Value | None:
    """What `Assumptions.describes` gives for these inputs. None if it is always true."""
    annotations = original.assumptions.annotations.items()
    tests = [test for at, type in annotations if (test := _test(builder, inputs[at], type))]
    if not tests:
        return None
    fits = tests[0]()
    for test in tests[1:]:
        fits = builder.operator("aten::__and__", fits, test())
    return fits


def _test(builder: Builder, value: Value, declared: Type) -> Test | None:
    def asks(kind: str, cls: object) -> Value:
        return builder.emit(kind, value, builder.constant(cls))

    def either(first: Test | None, second: Test | None) -> Test | None:
        if first is None or second is None:
            return None
        return lambda: builder.operator("aten::__or__", first(), second())

    match declared:
        case TensorType():
            return partial(asks, Kind.ISINSTANCE, TENSOR)
        case NamedType("Optional", (inner,)):
            return either(_test(builder, value, NONE), _test(builder, value, inner))
        case NamedType("Tuple"):
            return partial(asks, Kind.ISINSTANCE, tuple)
        case NamedType("List"):
            return either(partial(asks, Kind.HAS_TYPE, list), partial(asks, Kind.ISINSTANCE, tuple))
        case NamedType(name) if name in ANNOTATED_CLASSES:
            return partial(asks, Kind.HAS_TYPE, ANNOTATED_CLASSES[name])
    return None
