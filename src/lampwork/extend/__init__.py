"""Define a native operator from outside the package. docs/custom-operators.md is the manual."""

from lampwork.extend.definitions import Definition, operator
from lampwork.extend.elements import (
    ceil,
    cos,
    erf,
    exp,
    expm1,
    floor,
    log,
    log1p,
    sigmoid,
    sin,
    sqrt,
    tanh,
    to_element,
    to_index,
    trunc,
)
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Reduction, cast, maximum, minimum, select
from lampwork.ops.derivatives import zeros
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.primitives import (
    accumulate,
    blank,
    check_each,
    compute,
    concatenate,
    read_scalar,
    read_size,
    reduce_over,
    store,
    update,
)
from lampwork.ops.symbolic.scalars import Scalar, Size, choose, same
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.arguments import checked_shape
from lampwork.ops.toolkit.positions import checked_positions, reread
from lampwork.ops.toolkit.promotion import check_shape, shared_type

__all__ = [
    "DType",
    "Definition",
    "Expr",
    "Reduction",
    "Scalar",
    "Size",
    "Tensor",
    "accumulate",
    "blank",
    "cast",
    "ceil",
    "check",
    "check_each",
    "check_shape",
    "checked_positions",
    "checked_shape",
    "choose",
    "compute",
    "concatenate",
    "cos",
    "erf",
    "exp",
    "expm1",
    "floor",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "operator",
    "read_scalar",
    "read_size",
    "reduce_over",
    "require",
    "reread",
    "same",
    "select",
    "shared_type",
    "sigmoid",
    "sin",
    "sqrt",
    "store",
    "tanh",
    "to_element",
    "to_index",
    "trunc",
    "update",
    "zeros",
]
