"""Making complex tensors, taking them apart, and the arithmetic that is done on spectra."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from lampwork.errors import NotNative
from lampwork.ir.expr import BOOL
from lampwork.ops.symbolic.complex import Complex, complex_type
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.layout import result_order
from lampwork.ops.symbolic.scalars import Scalar, same, scalar_dtype
from lampwork.ops.symbolic.table import on_complex, op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import as_type
from lampwork.ops.toolkit.promotion import broadcast_shapes, broadcast_to, result_type

Parts = tuple[Any, Any]

# Their definitions work on sizes and strides alone, or refuse as soon as they read an element.
on_complex(
    *("prim::dtype", "prim::device", "prim::shape"),
    *(
        f"aten::{name}"
        for name in (
            "size", "stride", "dim", "numel", "len", "is_contiguous", "is_floating_point",
            "__getitem__", "select", "slice", "narrow", "transpose", "t", "mT", "numpy_T",
            "permute", "movedim", "squeeze", "unsqueeze", "expand", "reshape", "flatten",
            "unflatten", "unbind", "split", "split_with_sizes", "chunk",
        )
    ),
)(None)  # fmt: skip
on_complex("aten::is_complex")(lambda z: True)
on_complex("aten::is_conj")(lambda z: z.is_conjugate)
on_complex("aten::conj")(lambda z: replace(z, is_conjugate=not z.is_conjugate))
on_complex("aten::real")(lambda z: z.pairs.select(-1, 0))


@op("aten::imag(Tensor(a) self) -> Tensor(a)")
@op("aten::view_as_real(Tensor(a) self) -> Tensor(a)")
def _needs_complex(x: Tensor) -> NoReturn:
    raise NotNative("its tensor is not complex")


@on_complex("aten::view_as_real")
def view_as_real(z: Complex) -> Tensor:
    require(not z.is_conjugate, "its tensor has a pending conjugation")
    return z.pairs


on_complex("aten::imag")(lambda z: view_as_real(z).select(-1, 1))


@op("aten::view_as_complex(Tensor(a) self) -> Tensor(a)")
def view_as_complex(x: Tensor) -> Complex:
    complex_type(x.dtype)
    are_pairs = x.rank > 0 and x.shape[-1] == 2 and x.strides[-1] == 1
    check(are_pairs, RuntimeError, "the last dim must have size 2 and stride 1")
    require(all(n % 2 == 0 for n in (x.offset, *x.strides[:-1])), "its pairs are not aligned")
    return Complex.viewing(x)


@on_complex("aten::abs", "aten::absolute")
def magnitude(z: Complex) -> Tensor:
    real, imaginary = z.pairs.unbind(-1)
    result: Tensor = real.hypot(imaginary)
    return result


@on_complex("aten::angle")
def angle(z: Complex) -> Tensor:
    real, imaginary = z.parts()
    result: Tensor = imaginary.atan2(real)
    return result


def _joined(parts: Parts, *operands: Tensor | Scalar) -> Complex:
    """The result of an elementwise operator, laid out as its operands are."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    shape = broadcast_shapes(x.shape for x in tensors)
    real, imaginary = (broadcast_to(part, shape) for part in parts)
    order = result_order(shape, [(x.shape, x.strides) for x in tensors])
    return Complex.computed(shape, real.at, imaginary.at, order)


def _check_halves(a: Tensor, b: Tensor) -> None:
    complex_type(a.dtype)
    check(a.dtype is b.dtype, RuntimeError, "its tensors are of {} and {}", a.dtype, b.dtype)


@op("aten::complex(Tensor real, Tensor imag) -> Tensor")
def from_parts(real: Tensor, imaginary: Tensor) -> Complex:
    _check_halves(real, imaginary)
    return _joined((real, imaginary), real, imaginary)


@op("aten::polar(Tensor abs, Tensor angle) -> Tensor")
def polar(radius: Tensor, angle: Tensor) -> Complex:
    _check_halves(radius, angle)
    return _joined((radius * angle.cos(), radius * angle.sin()), radius, angle)


def _combined(formula: Callable[..., Parts], *operands: Tensor | Scalar) -> Complex:
    """`formula` takes the two parts of each operand, and gives those of the result."""
    parts = [x.parts() if isinstance(x, Complex) else (x, 0.0) for x in operands]
    dtype = result_type(*(real for real, _ in parts))
    is_kept = all(x.dtype is complex_type(dtype) for x in operands if isinstance(x, Complex))
    require(is_kept, "it changes the precision of a complex tensor")
    flat = (as_type(x, dtype) if isinstance(x, Tensor) else x for pair in parts for x in pair)
    return _joined(formula(*flat), *operands)


@on_complex("aten::neg", "aten::negative")
def negative(z: Complex) -> Complex:
    return _combined(lambda a, b: (-a, -b), z)


@on_complex("aten::add")
def add(x: Tensor | Scalar, y: Tensor | Scalar, alpha: Scalar = 1) -> Complex:
    require(same(alpha, 1), "it scales a complex tensor")
    return _combined(lambda a, b, c, d: (a + c, b + d), x, y)


@on_complex("aten::sub")
def subtract(x: Tensor | Scalar, y: Tensor | Scalar, alpha: Scalar = 1) -> Complex:
    require(same(alpha, 1), "it scales a complex tensor")
    dtypes = (n.dtype if isinstance(n, Tensor) else scalar_dtype(n) for n in (x, y))
    check(BOOL not in dtypes, RuntimeError, "bools cannot be subtracted")
    return _combined(lambda a, b, c, d: (a - c, b - d), x, y)


@on_complex("aten::mul", "aten::multiply")
def multiply(x: Tensor | Scalar, y: Tensor | Scalar) -> Complex:
    return _combined(lambda a, b, c, d: (a * c - b * d, a * d + b * c), x, y)


@on_complex("aten::div", "aten::true_divide")
def divide(x: Tensor | Scalar, y: Tensor | Scalar, rounding: str | None = None) -> Complex:
    require(rounding is None and not isinstance(y, Complex), "it rounds, or its divisor is complex")
    return _combined(lambda a, b, c, _: (a / c, b / c), x, y)
