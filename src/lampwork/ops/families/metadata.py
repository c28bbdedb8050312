"""What a program can ask of a tensor: its shape, layout and type, and its one value as a number."""

from __future__ import annotations

from typing import Any

from lampwork.ir.dtypes import CPU, DType, Layout, MemoryFormat
from lampwork.ir.expr import BOOL, INDEX, cast
from lampwork.ir.kinds import Kind
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.layout import Sizes, format_order, lies_in_order
from lampwork.ops.symbolic.primitives import read_scalar
from lampwork.ops.symbolic.scalars import FLOAT, Scalar, Size, unwrap, wrap
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, wrap_dim
from lampwork.ops.toolkit.arguments import equal_shapes
from lampwork.ops.toolkit.promotion import category, promote_types, result_type
from lampwork.ops.torch_size import Size as Shape

_MOST_LISTED = 64  # Each element of a Python list is a variable of its own.

_CONSTANT_FACTS = {
    "prim::device(Tensor self) -> Device": CPU,
    "prim::layout(Tensor self) -> Layout": Layout.STRIDED,
    "prim::is_cpu(Tensor self) -> bool": True,
    "aten::get_device(Tensor self) -> int": -1,
    "aten::is_complex(Tensor self) -> bool": False,
    "aten::is_conj(Tensor self) -> bool": False,
    "aten::is_neg(Tensor self) -> bool": False,
    **{
        f"prim::is_{name}(Tensor self) -> bool": False
        for name in (
            "cuda",
            "xpu",
            "mps",
            "meta",
            "mkldnn",
            "nested",
            "quantized",
            "sparse",
            "sparse_csr",
        )
    },
}
for _signature, _fact in _CONSTANT_FACTS.items():
    op(_signature)(lambda x, fact=_fact: fact)


def _existing_dim(x: Tensor, dim: Size) -> int:
    check(x.rank > 0, IndexError, "dim {} was asked of a tensor with no dims", dim)
    return wrap_dim(dim, x.rank)


@op("aten::size.int(Tensor self, int dim) -> int", "aten::sym_size")
def size(x: Tensor, dim: Size) -> Size:
    return x.shape[_existing_dim(x, dim)]


@op("aten::size(Tensor self) -> int[]", "aten::sym_size", Kind.SHAPE)
def shape(x: Tensor) -> Shape:
    return Shape(x.shape)


@op("aten::stride.int(Tensor self, int dim) -> int", "aten::sym_stride")
def stride(x: Tensor, dim: Size) -> Size:
    return x.strides[_existing_dim(x, dim)]


@op("aten::stride(Tensor self) -> int[]", "aten::sym_stride")
def strides(x: Tensor) -> tuple[Size, ...]:
    return x.strides


@op("aten::dim(Tensor self) -> int", "aten::ndimension")
def rank(x: Tensor) -> int:
    return x.rank


@op("aten::numel(Tensor self) -> int", "aten::sym_numel", "aten::nelement")
def numel(x: Tensor) -> Size:
    return x.count


@op("aten::len.Tensor(Tensor t) -> int")
def length(x: Tensor) -> Size:
    check(x.rank > 0, TypeError, "a tensor with no dims has no len()")
    return x.shape[0]


@op("prim::dtype(Tensor self) -> ScalarType")
def dtype(x: Tensor) -> DType:
    return x.dtype


@op("aten::element_size(Tensor self) -> int", "prim::itemsize")
def element_size(x: Tensor) -> int:
    return x.dtype.itemsize


@op("aten::is_floating_point(Tensor self) -> bool")
def is_floating_point(x: Tensor) -> bool:
    return x.dtype.is_floating


@op("aten::is_signed(Tensor self) -> bool")
def is_signed(x: Tensor) -> bool:
    return x.dtype.is_signed


@op(
    "aten::is_contiguous(Tensor self, MemoryFormat memory_format=contiguous_format) -> bool",
    "aten::sym_is_contiguous",
)
def is_contiguous(x: Tensor, memory_format: MemoryFormat) -> Any:
    if memory_format is MemoryFormat.PRESERVE_FORMAT:
        memory_format = MemoryFormat.CONTIGUOUS_FORMAT
    order = format_order(x.shape, x.strides, memory_format)
    return order is not None and lies_in_order(x.shape, x.strides, order)


@op("aten::is_same_size(Tensor self, Tensor other) -> bool")
def is_same_size(a: Tensor, b: Tensor) -> Any:
    return equal_shapes(a.shape, b.shape)


@op(
    "aten::_assert_tensor_metadata(Tensor a, int[]? size=None, int[]? stride=None,"
    " ScalarType? dtype=None, *, Device? device=None, Layout? layout=None) -> ()"
)
def assert_metadata(x: Tensor, sizes: Sizes | None, steps: Sizes | None, *kinds: object) -> None:
    """An exported graph has this where it left out a conversion that its example did not need."""
    for actual, wanted in ((x.shape, sizes), (x.strides, steps)):
        holds = wanted is None or equal_shapes(actual, wanted)
        check(holds, RuntimeError, "a tensor has other sizes or strides than were exported")
    for own, kind in zip((x.dtype, CPU, Layout.STRIDED), kinds, strict=True):
        message = "the program was exported for a tensor of {}, and has one of {}"
        check(kind is None or kind == own, RuntimeError, message, kind, own)


@op("aten::_assert_async(Tensor self, str assert_msg='an assertion failed') -> ()")
def assert_true(x: Tensor, message: str) -> None:
    check(to_bool(x), RuntimeError, "{}", message)


@op("aten::result_type(Operand tensor, Operand other) -> ScalarType")
def promoted_type(a: Tensor | Scalar, b: Tensor | Scalar) -> DType:
    return result_type(a, b)


op("aten::promote_types(ScalarType type1, ScalarType type2) -> ScalarType")(promote_types)


@op("aten::can_cast(ScalarType from_, ScalarType to) -> bool")
def can_cast(source: DType, target: DType) -> bool:
    return category(source) <= category(target)


def only_value(x: Tensor, error: type[Exception] = RuntimeError) -> Any:
    message = "a tensor of {} elements cannot be converted to one Python value"
    check(x.count == 1, error, message, x.count)
    return read_scalar(x.at(*[0] * x.rank))


@op("aten::item(Tensor self) -> Scalar", "aten::_local_scalar_dense", "aten::ScalarImplicit")
def item(x: Tensor) -> Any:
    return only_value(x)


@op("aten::Bool.Tensor(Tensor a) -> bool", "aten::is_nonzero")
def to_bool(x: Tensor) -> Any:
    return wrap(cast(unwrap(only_value(x)), BOOL))


@op("aten::__contains__(Tensor self, Operand item) -> bool")
def contains(x: Tensor, item: Tensor | Scalar) -> Any:
    return to_bool(x.eq(item).any())


@op("aten::__not__(Tensor self) -> bool")
def is_zero(x: Tensor) -> Any:
    return wrap(~unwrap(to_bool(x)))


@op("aten::Float.Tensor(Tensor a) -> float", "aten::FloatImplicit")
def to_float(x: Tensor) -> Any:
    return wrap(cast(unwrap(only_value(x, ValueError)), FLOAT))


@op("aten::Int.Tensor(Tensor a) -> int")
def to_int(x: Tensor) -> Any:
    value = only_value(x, ValueError)
    if x.dtype.is_floating:
        check(value == value, ValueError, "NaN cannot be converted to an int")
        fits = (value >= -(2.0**63)) & (value < 2.0**63)
        check(fits, OverflowError, "{} cannot be converted to an int of 64 bits", value)
    return wrap(cast(unwrap(value), INDEX))


@op("aten::IntImplicit(Tensor a) -> int")
def to_index(x: Tensor) -> Any:
    check(not x.dtype.is_floating, TypeError, "a tensor of type {} cannot be an index", x.dtype)
    return wrap(cast(unwrap(only_value(x, TypeError)), INDEX))


@op("aten::tolist(Tensor self) -> Any")
def to_list(x: Tensor) -> Any:
    is_short = all(isinstance(size, int) and size <= _MOST_LISTED for size in (*x.shape, x.count))
    require(is_short, f"its tensor may have more than {_MOST_LISTED} elements")
    return [to_list(row) for row in x.unbind(0)] if x.rank else item(x)
