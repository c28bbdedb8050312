"""Lowers the precision of a frozen module.

Precision belongs to weights. Each that a product uses is encoded, and the module keeps the numbers
that the encoding stands for. Graphs do not change: an operator that meets such a weight computes
with its encoding, and anything else, torch included, reads the floats.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from types import FunctionType
from typing import Any

import numpy as np

from lampwork.errors import CompileError, NotNative
from lampwork.formats.classes import ArchiveModule
from lampwork.frontend.lowering.function import Compiled, Function
from lampwork.hosts.torch.values import is_tensor, to_numpy
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Graph
from lampwork.precision.calibration import Examples, input_ranges, layer_errors
from lampwork.precision.layers import Search, named_members
from lampwork.runtime.arrays import describe
from lampwork.runtime.weights.encodings import CODECS, Encoded, as_float32, from_float32
from lampwork.runtime.weights.ownership import PrivateWeights

_FLOATS = (DType.FLOAT32, DType.FLOAT64, DType.FLOAT16, DType.BFLOAT16)
_CALLER_OF_FREEZE = 4


def lower(module: Any, precision: str, examples: Examples, keep: Sequence[str]) -> None:
    """Change the weights of a frozen module that nobody else has yet."""
    weights: PrivateWeights = module._lampwork_weights
    members = list(named_members(weights.root))
    candidates = weights.unshared() - _kept(members, keep)
    if examples:  # A trace may have to see one before it has a graph.
        input_ranges(module, examples[:1], {})
    search = Search()
    for graph, owner in _methods(module, members):
        search.in_method(graph, owner)
    candidates &= search.dims.keys()
    layers: dict[int, tuple[str, Any]] = {}
    for name, x in members:
        if id(x) in candidates and _gains(x, precision):
            layers.setdefault(id(x), (name.removesuffix(".weight"), x))
    if not layers and not keep:
        message = f"freeze found no layer to compute in {precision}, so the module is as it was"
        warnings.warn(message, RuntimeWarning, stacklevel=_CALLER_OF_FREEZE)
    rows = {key: np.moveaxis(to_numpy(x), search.dims[key], 0) for key, (_, x) in layers.items()}
    ranges = input_ranges(module, examples, rows) if examples and precision != "bfloat16" else {}
    encodings = {}
    for key, (name, _) in layers.items():
        # A table of tokens often scores them too, where no later layer evens out its error.
        is_delicate = precision == "int4" and key in search.tables
        takes = CODECS[precision].takes(rows[key].shape) and not is_delicate
        chosen = precision if takes else "int8"
        parts = CODECS[chosen].encode(np.ascontiguousarray(as_float32(rows[key])), ranges.get(key))
        encodings[key] = Encoded(chosen, search.dims[key], parts, name)
    errors = layer_errors(module, examples, rows, encodings) if examples else {}
    for key, (_, weight) in layers.items():
        array = to_numpy(weight)
        array[...] = from_float32(encodings[key].decoded(), array.dtype)
        weights.take_encodings([(weight, replace(encodings[key], error=errors.get(key)))])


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
    """Each graph to search, with its `self`. Without a trace, every submodule is a way in, since
    a loop or a call into Python may hide which is called."""
    traced: tuple[str, ...] = ()  # The paths of traces, whose graphs cover their submodules.
    for path, owner in [("", module), *members[1:]]:
        if is_tensor(owner) or path.startswith(traced):
            continue
        entries: dict[str, Any] = {"forward": None}
        if isinstance(owner, Compiled):
            owner, entries = owner._lampwork_saved_form()
        calls = [x for method in entries.values() for x in getattr(method, "variants", {}).values()]
        if traces := [x.graph for x in calls if x.has_traces()]:
            traced += (path and f"{path}.",)
            yield from ((graph, owner) for graph in traces)
            continue
        for name in getattr(owner, "__methods__", entries):
            with suppress(CompileError):
                if function := _method(owner, name):
                    yield function.graph, owner


def _method(owner: Any, name: str) -> Function | None:
    if isinstance(owner, ArchiveModule):
        function: Function = owner.__methods__[name]
        return function
    from lampwork.frontend.python.calls import compiled_form, restated

    method = restated(getattr(type(owner), name, None))
    return compiled_form(method) if isinstance(method, FunctionType) else None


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
