"""Shrinks a graph for as long as it still shows some fault."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lampwork.api.compiling import compile
from lampwork.errors import CompileError
from lampwork.hosts.torch.values import to_numpy
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.literals import print_type
from lampwork.ir.types import ANY, TENSOR, NamedType, TensorType, Type
from lampwork.passes import Analysis, run_pass
from lampwork.passes.analysis.behaviour import CONSTRUCTS, OPERANDS
from lampwork.passes.analysis.facts import type_of
from lampwork.passes.edits import splice
from lampwork.passes.interface import trim_graph
from lampwork.runtime.fallback.interpreter import Interpreter

Edit = Callable[[Graph], object]

_EXAMPLES: dict[str, Any] = {
    "int": 3, "float": 1.5, "Scalar": 1.5, "bool": True, "str": "", "NoneType": None,
}  # fmt: skip
_UNKNOWN_SIZE = 4


def reduce_graph(graph: Graph, still_fails: Callable[[Graph], bool]) -> Graph:
    """A graph for which `still_fails` holds, and from which no one edit can take any more.

    Large cuts are tried before small ones. `graph` is left as it was.
    """
    while True:
        before = _size(graph)
        for edits in (_trims, _output_drops, _bypasses, _flattenings, _input_drops):
            for edit in edits(graph):
                candidate = graph.copy()
                edit(candidate)
                _sweep(candidate)
                if _size(candidate) < _size(graph) and still_fails(candidate.copy()):
                    graph = candidate
        if _size(graph) == before:
            return graph


def _operators(graph: Graph) -> list[Node]:
    return [node for node in graph.walk() if node.kind not in OPERANDS]


def _size(graph: Graph) -> tuple[int, ...]:
    nodes = list(graph.walk())
    edges = sum(len(node.inputs) for node in (*nodes, graph.tail))
    return len(_operators(graph)), len(nodes), edges, len(graph.inputs)


def _sweep(graph: Graph) -> None:
    for node in reversed(list(graph.walk())):
        if node.kind in OPERANDS and not node.output.uses:
            node.remove()


def _halvings(count: int) -> Iterator[int]:
    while count > 1:
        count = (count + 1) // 2
        yield count
    yield 1


# Each edit is made to a copy of the smallest graph so far, so it names things by position. Going
# backwards keeps the positions still to come valid, and one that is past the end does nothing.


def _trims(graph: Graph) -> Iterator[Edit]:
    return (partial(trim_graph, iters=count) for count in _halvings(len(graph.nodes())))


def _output_drops(graph: Graph) -> Iterator[Edit]:
    def drop(position: int, graph: Graph) -> None:
        outputs = graph.outputs
        graph.set_outputs((outputs[:position] + outputs[position + 1 :]) or outputs)

    return (partial(drop, position) for position in reversed(range(len(graph.outputs))))


def _input_drops(graph: Graph) -> Iterator[Edit]:
    def drop(position: int, graph: Graph) -> None:
        if not graph.inputs[position].uses:
            del graph.inputs[position]

    return (partial(drop, position) for position in reversed(range(len(graph.inputs))))


def _flattenings(graph: Graph) -> Iterator[Edit]:
    def flatten(position: int, branch: int, graph: Graph) -> None:
        for node in _operators(graph)[position : position + 1]:
            if node.kind == Kind.IF:
                splice(node.blocks[branch], node)

    branches = [n for n, node in enumerate(_operators(graph)) if node.kind == Kind.IF]
    return (partial(flatten, position, side) for position in branches[::-1] for side in (0, 1))


def _bypasses(graph: Graph) -> Iterator[Edit]:
    count = len(_operators(graph))
    for length in _halvings(count):
        for start in reversed(range(0, count, length)):
            for by_operand in (True, False):
                yield partial(_bypass, slice(start, start + length), by_operand)


def _bypass(span: slice, by_operand: bool, graph: Graph) -> None:
    """Remove some nodes. What used them gets one of their operands, or else a new input."""
    facts = Analysis(graph, current_default=True).facts
    for node in reversed(_operators(graph)[span]):
        for output in (value for value in node.outputs if value.uses):
            inferred = type_of(facts.get(output, ANY))
            type = output.type if inferred in (ANY, TENSOR) else inferred
            operand = _operand_like(node, type) if by_operand else None
            output.replace_uses(operand or graph.add_input(type, output.name))
        node.remove()


def _operand_like(node: Node, type: Type) -> Value | None:
    operands = node.inputs[2:] if node.kind == Kind.LOOP else node.inputs
    items = [item for v in operands if v.node.kind in CONSTRUCTS for item in v.node.inputs]
    for value in (*operands, *items):
        if value.type == type or all(isinstance(t, TensorType) for t in (value.type, type)):
            return value
    return None


def disagreement(graph: Graph, passes: Sequence[str] = (), seed: int = 0) -> str:
    """How compiling `graph`, after any `passes`, differs from interpreting it; "" if it does not.

    The arguments are made up from the inputs' types. Results, errors and what becomes of the
    arguments are all compared.
    """

    def compiled(*args: object) -> Any:
        edited = graph.copy()
        for name in passes:
            run_pass(name, edited)
        return compile(edited)(*args)

    expected = _observe(lambda *args: Interpreter().call(graph, args), graph, seed)
    actual = _observe(compiled, graph, seed)
    wanted, got = (type(x).__name__ if isinstance(x, Exception) else "" for x in (expected, actual))
    if wanted or got:
        outcomes = (f"raises {error}" if error else "returns" for error in (wanted, got))
        return "" if wanted == got else "the interpreter {}, but compiled code {}".format(*outcomes)
    return "" if _agree(expected, actual) else "the results differ"


def _observe(function: Callable[..., Any], graph: Graph, seed: int) -> Any:
    import torch

    args = example_arguments(graph, seed)
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(seed)
        try:
            return to_numpy((function(*args), args))
        except Exception as error:
            return error


def _agree(a: object, b: object) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        a, b = list(a.items()), list(b.items())
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(_agree, a, b))
    if not isinstance(a, (np.ndarray, float)) or not isinstance(b, (np.ndarray, float)):
        return type(a) is type(b) and bool(a == b)
    a, b = np.asarray(a), np.asarray(b)
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.dtype == DType.BFLOAT16.numpy:
        a, b = ((x.view(np.uint16).astype(np.uint32) << 16).view(np.float32) for x in (a, b))
        return np.allclose(a, b, 2.0**-4, 2.0**-4, equal_nan=True)
    # Rounding may differ, so only half of the digits are compared.
    tolerance = float(np.finfo(a.dtype).eps) ** 0.5 if a.dtype.kind in "fc" else 0
    return (
        np.allclose(a, b, tolerance, tolerance, equal_nan=True)
        if tolerance
        else np.array_equal(a, b)
    )


def example_arguments(graph: Graph, seed: int = 0) -> list[Any]:
    """An input's argument depends on its name alone, so it survives the removal of others."""
    return [
        _example(value.type, np.random.default_rng([seed, zlib.crc32(value.name.encode())]))
        for value in graph.inputs
    ]


def _example(type: Type, random: np.random.Generator) -> Any:
    match type:
        case TensorType(dtype=dtype) if dtype is None or dtype.is_native:
            return _example_array(type, random)
        case NamedType("List", [element]):
            return [_example(element, random) for _ in range(2)]
        case NamedType("Optional", [element]):
            return _example(element, random)
        case NamedType("Tuple", elements):
            return tuple(_example(element, random) for element in elements)
        case NamedType(name) if name in _EXAMPLES:
            return _EXAMPLES[name]
    raise CompileError(f"cannot make up an argument of type {print_type(type)}")


def _example_array(type: TensorType, random: np.random.Generator) -> Any:
    sizes = (None,) if type.sizes is None else type.sizes
    shape = [_UNKNOWN_SIZE if size is None or size < 0 else size for size in sizes]
    strides: list[int] = []
    inner = 1
    for size, stride in zip(shape[::-1], (type.strides or [None] * len(shape))[::-1], strict=True):
        strides.insert(0, inner if stride is None else abs(stride))
        inner = max(inner, strides[0] * size)
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    dtype = DType.FLOAT32 if type.dtype is None else type.dtype
    if dtype is DType.BFLOAT16:
        bits = random.standard_normal(span, np.float32).view(np.uint32) >> 16
        storage = bits.astype(np.uint16).view(dtype.numpy)
    elif dtype.is_floating:
        storage = random.standard_normal(span).astype(dtype.numpy)
    else:
        storage = random.integers(0, 2 if dtype is DType.BOOL else _UNKNOWN_SIZE, span).astype(
            dtype.numpy
        )
    return np.ndarray(shape, dtype.numpy, storage, 0, [n * dtype.itemsize for n in strides])
