"""Lowers the precision of a frozen module.

Precision belongs to weights. Each that a product uses is encoded, and the module keeps the numbers
that the encoding stands for. Graphs do not change: an operator that meets such a weight computes
with its encoding, and anything else, torch included, reads the floats.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from types import FunctionType
from typing import Any

import numpy as np

from lampwork.errors import CompileError, NotNative
from lampwork.frontend.resolve import resolve_call
from lampwork.hosts.torch.values import is_tensor, to_numpy
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Graph
from lampwork.precision import calibration
from lampwork.precision.layers import Search, named_members
from lampwork.runtime.arrays import describe
from lampwork.runtime.weights.encodings import CODECS, Encoded, as_float32, from_float32
from lampwork.runtime.weights.ownership import PrivateWeights

_FLOATS = (DType.FLOAT32, DType.FLOAT64, DType.FLOAT16, DType.BFLOAT16)


def checked_examples(given: Iterable[object] | None) -> calibration.Examples:
    """An example that is not a tuple is the only argument."""
    if given is None:
        return []
    if is_tensor(given) or not isinstance(given, Iterable):
        raise TypeError("calibration takes a list of argument tuples, such as [(x,), (y,)]")
    examples = [item if isinstance(item, tuple) else (item,) for item in given]
    if not examples:
        raise ValueError("calibration holds no examples; leave it out to do without")
    return examples


def lower(module: Any, precision: str, examples: calibration.Examples, keep: Sequence[str]) -> None:
    """Change the weights of a frozen module that nobody else has yet."""
    weights: PrivateWeights = module._lampwork_weights
    members = list(named_members(weights.root))
    kept = _kept(members, keep)
    if examples:  # A trace may have to see them before it has a graph.
        calibration.input_ranges(module, examples[:1], {})
    search = Search()
    for graph, owner in _methods(module, members):
        search.in_method(graph, owner)
    dims, alone = search.dims, weights.unshared()
    tensors = {
        id(x): (name, x)
        for name, x in reversed(members)
        if id(x) in dims and id(x) in alone and id(x) not in kept and _gains(x, precision)
    }
    rows = {key: np.moveaxis(to_numpy(x), dims[key], 0) for key, (_, x) in tensors.items()}
    needs_ranges = examples and precision != "bfloat16"
    ranges = calibration.input_ranges(module, examples, rows) if needs_ranges else {}
    encodings = {}
    for key, (name, _) in tensors.items():
        # A table of tokens often scores them too, where no later layer evens out its error.
        is_delicate = precision == "int4" and key in search.tables
        takes = CODECS[precision].takes(rows[key].shape) and not is_delicate
        chosen = precision if takes else "int8"
        parts = CODECS[chosen].encode(np.ascontiguousarray(as_float32(rows[key])), ranges.get(key))
        encodings[key] = Encoded(chosen, dims[key], parts, name.removesuffix(".weight"))
    errors = calibration.layer_errors(module, examples, rows, encodings) if examples else {}
    for key in dict.fromkeys(id(x) for _, x in members if id(x) in tensors):
        array = to_numpy(tensor := tensors[key][1])
        array[...] = from_float32(encodings[key].decoded(), array.dtype)
        weights.encodings[key] = tensor, replace(encodings[key], error=errors.get(key))


def _kept(members: Sequence[tuple[str, Any]], patterns: Sequence[str]) -> set[int]:
    kept: set[int] = set()
    for pattern in patterns:
        forms = pattern, f"{pattern}.*"
        found = {id(x) for name, x in members if any(fnmatchcase(name, form) for form in forms)}
        if not found:
            raise ValueError(f"keep_float32 names {pattern!r}, but no layer or weight is so called")
        kept |= found
    return kept


def _methods(module: Any, members: Sequence[tuple[str, Any]]) -> Iterator[tuple[Graph, object]]:
    """A submodule counts as a way in too, since a loop may hide which one is called."""
    root, entries = module._lampwork_saved_form()
    traces = [
        x.graph for calls in entries.values() for x in getattr(calls, "variants", {}).values()
    ]
    yield from ((graph, root) for graph in traces)
    if any(graph.name != "untraced" for graph in traces):
        return
    for owner in (x for _, x in members if not is_tensor(x)):
        names = getattr(owner, "__methods__", entries if owner is root else ["forward"])
        for name in names:
            with suppress(CompileError):
                yield _graph_of(owner, name), owner


def _graph_of(owner: Any, name: str) -> Graph:
    graph: Graph = (
        owner.__methods__[name].graph
        if hasattr(owner, "__methods__")
        else _method_graph(owner, name)
    )
    return graph


def _method_graph(owner: Any, name: str) -> Graph:
    from lampwork.frontend.python.calls import compiled_form

    method = getattr(type(owner), name, None)
    function = compiled_form(method) if isinstance(method, FunctionType) else None
    return function.graph if function else resolve_call(owner, name, 1)


def _gains(weight: Any, precision: str) -> bool:
    """A filter over one channel has too few terms to fill an instruction, and is small anyway."""
    try:
        array = describe(weight)
    except NotNative:
        return False
    if array is None or array.dtype not in _FLOATS or not all(array.shape):
        return False
    if len(array.span) != math.prod(array.shape) * array.dtype.itemsize:
        return False
    is_narrower = precision != "bfloat16" or not array.dtype.is_half
    is_deep = len(array.shape) == 2 or array.shape[1] > 1
    return is_narrower and is_deep and bool(np.isfinite(as_float32(to_numpy(weight))).all())
