"""Holds the arguments of a graph to the input types that passes have believed.

The questions asked here become guards like any others. Where the answer is no, the interpreter
makes the call, and raises.
"""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.ir.declared_types import believed_inputs, fits, tensor_fits
from lampwork.ir.dtypes import CPU, DType
from lampwork.ir.graph import Graph
from lampwork.ir.types import BOOL, FLOAT, INT, TensorType, Type
from lampwork.ops.symbolic.emission import require
from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract

_NUMBER_TYPES = {DType.INDEX: INT, DType.FLOAT64: FLOAT, DType.BOOL: BOOL}


def require_declared_types(graph: Graph, args: Sequence[Abstract]) -> None:
    require(len(args) == len(graph.inputs), "its graph takes other arguments")
    symbols: dict[int, int] = {}
    for position in believed_inputs(graph):
        value = graph.inputs[position]
        is_declared = _has_type(args[position], value.type, symbols)
        require(is_declared, f"`{value.name}` does not have the type that its graph declares")


def _has_type(argument: Abstract, declared: Type, symbols: dict[int, int]) -> bool:
    if isinstance(argument, Tensor):
        layout: Abstract = argument.shape, argument.strides
        actual = TensorType(argument.dtype, layout[0], layout[1], CPU)
        return isinstance(declared, TensorType) and tensor_fits(actual, declared, symbols)
    if isinstance(argument, Sym):
        return _NUMBER_TYPES.get(argument.expr.dtype) == declared
    # The interpreter turns an int into the float that was declared.
    return type(argument) is float if declared == FLOAT else fits(argument, declared, symbols)
