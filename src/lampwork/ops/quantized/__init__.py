"""Operators on quantized tensors, each written as operators on ordinary ones.

The specialiser holds a quantized tensor as a `Quantized`, and runs the form of an operator that is
given one. So the specialised graph, the passes and the loops see only integers, floats and the
primitives of `families/quantized_layers.py`.
"""

from lampwork.ops.quantized import layers, tensors
from lampwork.ops.quantized.forms import FORMS, MAKERS, Run

__all__ = ["FORMS", "MAKERS", "Run", "layers", "tensors"]
