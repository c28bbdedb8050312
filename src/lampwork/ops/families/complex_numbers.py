"""Making complex tensors and taking them apart, and which other operators accept them.

An element of a complex tensor is a pair of expressions that adds, multiplies and converts like any
other. So most operators need nothing but to be listed here, once their definition has been checked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from lampwork.errors import NotNative
from lampwork.ir.expr import Expr, Op, apply, const, pair, select
from lampwork.ir.expr.pairs import (
    conjugate,
    is_infinite,
    modulus,
    phase,
    product_keeping_infinities,
    scale,
)
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents
from lampwork.ops.families import arithmetic, views
from lampwork.ops.families.arithmetic import Operand
from lampwork.ops.families.norms import linalg_norm, norm, vector_norm
from lampwork.ops.families.reductions import Dims
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.layout import row_major
from lampwork.ops.symbolic.scalars import Scalar, Sym, same
from lampwork.ops.symbolic.table import on_complex, op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import ANY_TYPE, map_elements, map_unpromoted
from lampwork.ops.toolkit.mutation import clone, write_result
from lampwork.ops.toolkit.promotion import check_fits, complex_type, result_type

_QUERIES = """
can_cast dim element_size is_contiguous is_floating_point is_neg is_same_size len ndimension
nelement numel promote_types result_type size stride sym_is_contiguous sym_numel sym_size sym_stride
_assert_tensor_metadata get_device
"""
_VIEWS = """
__getitem__ _unsafe_view alias atleast_1d atleast_2d atleast_3d broadcast_tensors broadcast_to chunk
detach diagonal expand expand_as flatten linalg_diagonal mT moveaxis movedim narrow numpy_T permute
ravel reshape reshape_as select slice split split_with_sizes squeeze swapaxes swapdims t transpose
unbind unflatten unfold unsqueeze view view_as
"""
_COPIES = """
_set_item _to_copy as_tensor clone contiguous copy copy_ cpu fill fill_ lift_fresh lift_fresh_copy
resolve_neg to type_as zero zero_
"""
_FACTORIES = """
empty empty_like eye full full_like new_empty new_full new_ones new_tensor new_zeros ones ones_like
scalar_tensor tensor zeros zeros_like
"""
_MOVES = """
_pad_circular cat concat concatenate constant_pad_nd diag diag_embed dstack fft_fftshift
fft_ifftshift flip fliplr flipud gather hstack index index_put index_put_ index_select masked_fill
masked_fill_ pad reflection_pad1d reflection_pad2d repeat replication_pad1d replication_pad2d roll
stack tile tril triu vstack where
"""
_SUMS = """
bmm diff dot einsum ger kron linalg_matmul linear matmul mean mm mv outer rsub sum tensordot trace
"""
_ELEMENTWISE = """
add div divide eq exp log mul multiply ne neg negative not_equal reciprocal rsqrt sigmoid sqrt
square sub subtract true_divide
"""
on_complex(
    *(f"prim::{name}" for name in ("data", "device", "dtype", "layout", "shape", "itemsize")),
    *(f"prim::is_{name}" for name in ("cpu", "cuda", "meta", "mps", "nested", "sparse")),
    *(f"aten::{name}" for name in (_QUERIES + _VIEWS + _COPIES + _FACTORIES + _MOVES).split()),
    *(f"aten::{name}" for name in _SUMS.split()),
    *(f"aten::{name}{suffix}" for name in _ELEMENTWISE.split() for suffix in ("", "_")),
)(None)
on_complex("aten::is_complex")(lambda z: True)
on_complex("aten::is_conj")(lambda z: z.is_conjugate)
on_complex("aten::real")(lambda z: z.pairs.select(-1, 0))
on_complex("aten::resolve_conj")(lambda z: clone(z) if z.is_conjugate else z)


@on_complex("aten::conj")
@on_complex("aten::_conj")
@op("aten::_conj(Tensor(a) self) -> Tensor(a)")
def conjugated(z: Tensor) -> Tensor:
    """As in eager, it shares the memory whose imaginary parts it negates."""
    require(z.is_paired, "its tensor is not complex")
    return replace(views.alias(z), is_conjugate=not z.is_conjugate)


on_complex("aten::mH", "aten::adjoint")(lambda z: conjugated(views.transpose_matrices(z)))
on_complex("aten::matrix_H")(lambda z: conjugated(views.transpose_matrix(z)))
on_complex("aten::vdot")(lambda a, b: a.conj().dot(b))


@op("aten::imag(Tensor(a) self) -> Tensor(a)")
@op("aten::view_as_real(Tensor(a) self) -> Tensor(a)")
def _needs_complex(x: Tensor) -> NoReturn:
    raise NotNative("its tensor is not complex")


@on_complex("aten::view_as_real")
def view_as_real(z: Tensor) -> Tensor:
    require(not z.is_conjugate, "its tensor has a pending conjugation")
    return z.pairs


on_complex("aten::imag")(lambda z: view_as_real(z).select(-1, 1))


@op("aten::view_as_complex(Tensor(a) self) -> Tensor(a)")
def view_as_complex(x: Tensor) -> Tensor:
    complex_type(x.dtype)
    are_pairs = x.rank > 0 and x.shape[-1] == 2 and x.strides[-1] == 1
    check(are_pairs, RuntimeError, "the last dim must have size 2 and stride 1")
    require(all(n % 2 == 0 for n in (x.offset, *x.strides[:-1])), "its pairs are not aligned")
    view = x.restride(x.shape[:-1], (stride // 2 for stride in x.strides[:-1]))
    return replace(view, offset=x.offset // 2, is_paired=True)


def _define_unary(formula: Callable[[Expr], Expr], *names: str) -> None:
    on_complex(*(f"aten::{name}" for name in names))(lambda z: map_unpromoted(formula, z))


_define_unary(modulus, "abs", "absolute")
_define_unary(phase, "angle")
_define_unary(conjugate, "conj_physical")
_define_unary(lambda z: z.ne(z), "isnan")
_define_unary(is_infinite, "isinf")
_define_unary(lambda z: z.eq(z) & ~is_infinite(z), "isfinite")
_define_unary(lambda z: z.args[1].eq(0), "isreal")


def _define_norm(name: str, of_real: Callable[..., Tensor]) -> None:
    """A norm of vectors, or one that sums a matrix's rows or columns, is that of the moduli."""

    @on_complex(f"aten::{name}")
    def of_complex(z: Tensor, p: Any, dims: Dims, keep: bool, dtype: object) -> Tensor:
        require(
            dtype is None and not isinstance(p, complex), "it is given a dtype or complex order"
        )
        is_of_matrix = of_real is linalg_norm and (z.rank if dims is None else len(dims)) == 2
        is_spectral = p == "nuc" or (is_of_matrix and p in (2, -2))
        require(not is_spectral, "it needs the singular values of a complex matrix")
        return of_real(z.abs(), p, dims, keep, None)


_define_norm("norm", norm)
_define_norm("linalg_norm", linalg_norm)
_define_norm("linalg_vector_norm", vector_norm)


def _from_halves(formula: Callable[[Expr, Expr], Expr], a: Tensor, b: Tensor) -> Tensor:
    complex_type(a.dtype)
    check(a.dtype is b.dtype, RuntimeError, "its tensors are of {} and {}", a.dtype, b.dtype)
    return map_unpromoted(formula, a, b)


@op("aten::complex(Tensor real, Tensor imag) -> Tensor")
def from_parts(real: Tensor, imaginary: Tensor) -> Tensor:
    return _from_halves(pair, real, imaginary)


@op("aten::polar(Tensor abs, Tensor angle) -> Tensor")
def polar(radius: Tensor, angle: Tensor) -> Tensor:
    def element(r: Expr, t: Expr) -> Expr:
        return pair(r * apply(Op.COS, t), r * apply(Op.SIN, t))

    return _from_halves(element, radius, angle)


@on_complex("aten::add")
def add(a: Operand, b: Operand, alpha: Scalar) -> Tensor:
    """Python turns `number + tensor` round, which decides where an infinity makes a NaN."""
    if not isinstance(a, Tensor) and isinstance(b, Tensor) and same(alpha, 1):
        a, b = b, a
    check_fits(result_type(a, b), alpha)
    return map_elements(partial(arithmetic.add, alpha=alpha), arithmetic.ADDITION, a, b)


@on_complex("aten::div")
def divide(a: Operand, b: Operand, mode: str | None = None) -> Tensor:
    if mode is None and not isinstance(a, Tensor) and isinstance(b, Tensor):
        quotient: Tensor = b.reciprocal() * a  # As Python's `number / tensor` has it.
        return quotient
    return arithmetic.div_with_rounding(a, b, mode)


def _power(base: Expr, exponent: Expr) -> Expr:
    return apply(Op.EXP, product_keeping_infinities(exponent, apply(Op.LOG, base)))


# The exponents for which eager takes no logarithm.
_PLAIN_POWERS: dict[complex, Callable[[Expr], Expr]] = {
    0: lambda z: const(1, z.dtype),
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    0.5: lambda z: apply(Op.SQRT, z),
    -0.5: lambda z: 1 / apply(Op.SQRT, z),
    -1: lambda z: 1 / z,
    -2: lambda z: 1 / (z * z),
}


@on_complex("aten::pow")
def power(base: Operand, exponent: Operand) -> Tensor:
    number = exponent if isinstance(base, Tensor) else base
    require(not isinstance(number, Sym), "its number is only known at run time")
    if not isinstance(base, Tensor):
        assert isinstance(exponent, Tensor)
        formula = (lambda one, _: one) if base == 1 else _power
        return map_elements(formula, ANY_TYPE, base, exponent, order=row_major(exponent.rank))
    if isinstance(exponent, (Tensor, Sym)):
        return map_elements(_power, ANY_TYPE, base, exponent)
    check_fits(result_type(base, exponent), exponent)
    plain = _PLAIN_POWERS.get(exponent)
    rule = replace(ANY_TYPE, wraps_numbers=False)
    return map_elements(lambda z, p: plain(z) if plain else _power(z, p), rule, base, exponent)


on_complex("aten::pow_")(lambda z, exponent: write_result(z, power(z, exponent), exponent))


def _define_slope(names: str, formula: Callable[[Expr, Expr, Expr], Expr]) -> None:
    """`formula` takes the cotangent, the result and the operand. It is for where the selects that
    a definition needs for its special values would give a wrong slope."""

    @derivatives.complex_pullback(names)
    def pull_back(g: Cotangents, results: Sequence[Tensor], z: Tensor) -> Tensor:
        return map_unpromoted(formula, g[0], results[0], z)


def _angle_slope(g: Expr, _: Expr, z: Expr) -> Expr:
    (real, imaginary), radius = z.args, modulus(z)
    return select(z.eq(0), 0, scale(pair(-imaginary, real), g / (radius * radius)))


def _modulus_slope(g: Expr, radius: Expr, z: Expr) -> Expr:
    return scale(select(z.eq(0), 0, pair(*(part / radius for part in z.args))), g)


_define_slope("abs absolute", _modulus_slope)
_define_slope("angle", _angle_slope)
_define_slope("exp", lambda g, y, z: g * conjugate(y))
_define_slope("log", lambda g, y, z: g / conjugate(z))
_define_slope("sqrt", lambda g, y, z: g / (2 * conjugate(y)))
_define_slope("rsqrt", lambda g, y, z: -0.5 * g * conjugate(y * y * y))
_define_slope("reciprocal", lambda g, y, z: -g * conjugate(y * y))
_define_slope("sigmoid", lambda g, y, z: g * conjugate((1 - y) * y))


@derivatives.complex_pullback("pow")
def _power_pullback(g: Cotangents, _: object, z: Operand, exponent: Operand) -> Tensor:
    is_by_number = isinstance(exponent, (int, float, complex)) and exponent != 0
    require(is_by_number and isinstance(z, Tensor) and z.is_paired, "it has no native derivative")
    gradient: Tensor = g[0] * (power(z, exponent - 1) * exponent).conj()
    return gradient


@derivatives.complex_pullback("polar")
def _polar_pullback(
    g: Cotangents, y: Sequence[Tensor], radius: Tensor, angle: Tensor
) -> dict[str, Tensor]:
    """Eager takes the direction from the result, which a radius of zero or less does not keep."""
    turned, size = g[0] * y[0].conj(), y[0].abs()
    outward = (turned.real() / size).masked_fill(size.eq(0), 0)
    return {
        "abs": outward.sum_to_size(radius.shape),
        "angle": turned.imag().sum_to_size(angle.shape),
    }


derivatives.declare(
    "_conj complex conj conj_physical imag polar real resolve_conj view_as_complex view_as_real"
)
derivatives.declare_complex(f"""
{_VIEWS} {_COPIES} {_MOVES} {_SUMS} _conj add adjoint complex conj conj_physical div divide imag mH
matrix_H mul multiply neg negative real resolve_conj square sub subtract true_divide vdot
view_as_complex view_as_real
""")
