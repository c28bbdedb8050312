"""Writes inferred types into a graph, and sets the input types that they are inferred from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from lampwork.errors import CompileError
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.literals import is_array, print_type, type_of_array
from lampwork.ir.types import ANY, TENSOR, NamedType, TensorType, Type, type_of_constant
from lampwork.passes.analysis import Analysis
from lampwork.passes.analysis.facts import Items, is_number, type_of


def propagate_shapes(graph: Graph) -> bool:
    """Give each value the type that follows from the inputs' types, whatever it declared.

    A value about which nothing follows, such as the result of an unknown operator, is left alone.
    """
    return _retype(graph, lambda declared, inferred: inferred)


def fixup_missing_shape_info(graph: Graph) -> bool:
    """Fill in those parts of tensor types that are missing and follow from the inputs' types."""
    return _retype(graph, _fill_in)


def _inner_values(graph: Graph) -> Iterator[Value]:
    for node in graph.walk():
        yield from node.outputs
        for block in node.blocks:
            yield from block.inputs


def _retype(graph: Graph, combine: Callable[[Type, Type], Type]) -> bool:
    facts = Analysis(graph, current_default=True).facts
    changed = False
    for value in _inner_values(graph):
        fact = facts.get(value, ANY)
        inferred = type_of(fact)
        is_tuple = isinstance(fact, Items) and fact.container is tuple
        if is_tuple or is_number(fact) or (isinstance(inferred, TensorType) and inferred != TENSOR):
            changed |= _set_type(value, combine(value.type, inferred))
    return changed


def _set_type(value: Value, type: Type) -> bool:
    if type == value.type:
        return False
    value.type = type
    value.node.touch()
    return True


def _fill_in(declared: Type, inferred: Type) -> Type:
    if not isinstance(declared, TensorType) or not isinstance(inferred, TensorType):
        return inferred if declared == ANY else declared
    sizes = _fill_each(declared.sizes, inferred.sizes)
    agrees = _fill_each(inferred.sizes, declared.sizes) == sizes
    return TensorType(
        inferred.dtype if declared.dtype is None else declared.dtype,
        sizes,
        _fill_each(declared.strides, inferred.strides) if agrees else declared.strides,
        declared.device or inferred.device,
        inferred.requires_grad if declared.requires_grad is None else declared.requires_grad,
    )


Numbers = tuple[int | None, ...] | None


def _fill_each(declared: Numbers, inferred: Numbers) -> Numbers:
    if declared is None or inferred is None or len(declared) != len(inferred):
        return inferred if declared is None else declared
    return tuple(b if a is None else a for a, b in zip(declared, inferred, strict=True))


def annotate_input_shapes(graph: Graph, example_inputs: Sequence[object]) -> bool:
    """Give each input the type of its example. An example of None leaves its input alone."""
    if len(example_inputs) != len(graph.inputs):
        raise CompileError(
            f"the graph has {len(graph.inputs)} inputs, but got {len(example_inputs)} examples",
            remedy="Pass None for an input such as `self`, or call remove_unused_self_argument.",
        )
    types: dict[Value, Type] = {}
    for value, example in zip(graph.inputs, example_inputs, strict=True):
        if is_array(example):
            if isinstance(value.type, NamedType) and value.type.name not in ("Any", "Optional"):
                wanted = print_type(value.type)
                raise CompileError(
                    f"input %{value.name} is a {wanted}, but its example is a tensor"
                )
            types[value] = type_of_array(example)
        elif isinstance(example, (bool, int, float)) and value.type in (TENSOR, ANY):
            types[value] = type_of_constant(example)
    graph.believe_inputs()
    graph.head.touch()
    changes = [_set_type(value, type) for value, type in types.items()]
    return any(changes)


def make_shapes_symbolic(graph: Graph, sizes: Iterable[int]) -> list[int]:
    """Turn every dim of each listed size into one symbol, and return the symbols in that order.

    Strides that depended on such a dim become unknown, and the other types are inferred again.
    """
    sizes = list(sizes)
    if not all(type(size) is int and size >= 0 for size in sizes):
        raise CompileError(f"sizes must be ints that are not negative, but got {sizes}")
    values = [*graph.inputs, *(v for v in _inner_values(graph) if v.node.kind != Kind.CONSTANT)]
    used = (n for v in values if isinstance(v.type, TensorType) for n in v.type.sizes or () if n)
    first = min([-1, *used]) - 1
    symbols = {size: first - n for n, size in enumerate(dict.fromkeys(sizes))}
    for value in values:
        _set_type(value, _with_symbols(value.type, symbols))
    propagate_shapes(graph)
    return [symbols[size] for size in sizes]


def _with_symbols(type: Type, symbols: dict[int, int]) -> Type:
    if isinstance(type, NamedType):
        return replace(type, parameters=tuple(_with_symbols(p, symbols) for p in type.parameters))
    freed = [dim for dim, size in enumerate(type.sizes or ()) if size in symbols]
    if not freed or type.sizes is None:
        return type
    sizes = tuple(symbols.get(size, size) if size is not None else None for size in type.sizes)
    if type.strides is None:
        return replace(type, sizes=sizes)
    # A stride depends on the sizes of the dims that lie inside it in memory.
    places = [(stride or 0, -dim) for dim, stride in enumerate(type.strides)]
    innermost = min((places[dim] for dim in freed if type.strides[dim] != 0), default=max(places))
    pairs = zip(type.strides, places, strict=True)
    strides = tuple(None if place > innermost else stride for stride, place in pairs)
    return replace(type, sizes=sizes, strides=strides)
