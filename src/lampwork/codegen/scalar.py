"""LLVM for one scalar operation, on any number of lanes.

Masked-off lanes hold garbage, so no operation traps or is undefined, whatever its operands.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from lampwork.codegen import maths
from lampwork.codegen.builder import (
    I1,
    I8,
    Function,
    Value,
    constant,
    element_of,
    lanes_of,
    mangle,
    vector,
)
from lampwork.codegen.maths import emulation, instructions
from lampwork.codegen.target import Target
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, INDEX, Const, Expr, Op, Polynomial

_UNSIGNED = (BOOL, DType.UINT8)
_REGISTER_TYPES = {BOOL: I1, DType.FLOAT32: "float", DType.FLOAT64: "double"}


def register_type(dtype: DType) -> str:
    """Half types are held as their bit patterns."""
    return _REGISTER_TYPES.get(dtype) or f"i{8 * dtype.itemsize}"


def memory_type(dtype: DType) -> str:
    return I8 if dtype is BOOL else register_type(dtype)


def constant_value(x: Expr) -> Value:
    assert isinstance(x, Const)
    return constant(register_type(x.dtype), x.value)


def emit_operation(function: Function, target: Target, x: Expr, operands: Sequence[Value]) -> Value:
    """The node `x`, given the values of `x.args`, which all have the same number of lanes."""
    if isinstance(x, Polynomial):
        return _polynomial(function, x, operands)
    if isinstance(x, instructions.Instruction):
        return instructions.emit(function, x, operands)
    match x.op:
        case Op.CONST:
            return constant_value(x)
        case Op.SELECT:
            return function.select(*operands)
        case Op.BITCAST if BOOL not in (x.dtype, x.args[0].dtype):
            return function.convert("bitcast", operands[0], _type_like(operands[0], x.dtype))
        case Op.FLUSHABLE:
            return operands[0]
        case Op.CAST if _may_flush(x, target, lanes := lanes_of(operands[0].type)):
            rounded = function.convert("fptrunc", operands[0], vector("bfloat", lanes))
            return function.convert("bitcast", rounded, _type_like(rounded, x.dtype))
        case Op.CAST | Op.BITCAST:
            return _cast(function, target, operands[0], x.args[0].dtype, x.dtype)
    if x.args[0].dtype.is_floating:
        return _float_operation(function, target, x, operands)
    return _integer_operation(function, x, operands)


def _may_flush(x: Expr, target: Target, lanes: int) -> bool:
    """AVX-512 rounds a vector to bfloat16 in one instruction, which flushes subnormals."""
    is_allowed = x.dtype is DType.BFLOAT16 and x.args[0].op is Op.FLUSHABLE
    return is_allowed and "avx512bf16" in target.features and lanes >= 8


def _type_like(value: Value, dtype: DType) -> str:
    return vector(register_type(dtype), lanes_of(value.type))


def _polynomial(function: Function, x: Polynomial, operands: Sequence[Value]) -> Value:
    value_of = dict(zip(x.args, operands, strict=True))
    summands = []
    for monomial, coefficient in x.summands:
        factors = [value_of[atom] for atom in monomial]
        if coefficient != 1 or not factors:
            factors.append(constant(operands[0].type, coefficient))
        summands.append(reduce(function.mul, factors))
    return reduce(function.add, summands)


def _integer_operation(function: Function, x: Expr, operands: Sequence[Value]) -> Value:
    dtype = x.args[0].dtype
    sign = "u" if dtype in _UNSIGNED else "s"
    match x.op, operands:
        case Op.ADD | Op.SUB | Op.MUL | Op.AND | Op.OR | Op.XOR, [a, b]:
            return function.binary(x.op, a, b)
        case Op.NOT, [a]:
            return function.binary("xor", a, -1)
        case Op.NEG, [a]:
            return function.sub(0, a)
        case Op.ABS, [a]:
            return a if sign == "u" else function.intrinsic("smax", a, function.sub(0, a))
        case Op.MIN | Op.MAX, [a, b]:
            return function.intrinsic(sign + x.op, a, b)
        case Op.LT | Op.LE | Op.EQ, [a, b]:
            return function.compare("eq" if x.op is Op.EQ else sign + x.op, a, b)
        case Op.SHL | Op.SHR, [a, b]:
            opcode = "shl" if x.op is Op.SHL else "lshr" if sign == "u" else "ashr"
            last = 8 * dtype.itemsize - 1
            count = (
                x.args[1].integer & last if x.args[1].is_const else function.binary("and", b, last)
            )
            return function.binary(opcode, a, count)
        case Op.FLOORDIV, [a, b]:
            return _floor_divide(function, x, a, b)
        case Op.MOD, [a, b]:
            return function.sub(a, function.mul(_floor_divide(function, x, a, b), b))
    raise NotImplementedError(f"there is no operation {x.op} on {dtype}")


def _is_natural(x: Expr) -> bool:
    if x.is_const:
        return x.integer >= 0
    return x.dtype in _UNSIGNED or (x.dtype is INDEX and x.low >= 0)


def _floor_divide(function: Function, x: Expr, a: Value, b: Value) -> Value:
    """Only unsigned division is emitted, by at least one, because that cannot trap."""
    dividend, divisor = x.args
    if divisor.is_const and divisor.integer > 0 and divisor.integer.bit_count() == 1:
        opcode = "lshr" if _is_natural(dividend) else "ashr"
        return function.binary(opcode, a, divisor.integer.bit_length() - 1)

    def quotient(a: Value, b: Value) -> Value:
        # LLVM turns a division into a multiplication only if it sees the constant itself.
        known = abs(divisor.integer) if divisor.is_const else 0
        return function.binary("udiv", a, known or function.intrinsic("umax", b, 1))

    if _is_natural(dividend) and _is_natural(divisor):
        return quotient(a, b)
    # A negative quotient is the complement of (-a - 1) // b, taking b as positive.
    negative = function.compare("slt", a, 0)
    if not _is_natural(divisor):
        flip = function.compare("slt", b, 0)
        negative = function.select(flip, function.compare("sgt", a, 0), negative)
        a, b = (function.select(flip, function.sub(0, value), value) for value in (a, b))
    mask = function.convert("sext", negative, a.type)
    return function.binary("xor", quotient(function.binary("xor", a, mask), b), mask)


def _float_operation(
    function: Function, target: Target, x: Expr, operands: Sequence[Value]
) -> Value:
    match x.op, operands:
        case Op.ADD | Op.SUB | Op.MUL | Op.DIV, [a, b]:
            return function.binary("f" + x.op, a, b)
        case Op.NEG, [a]:
            return function.emit(a.type, f"fneg {a}")
        case Op.ABS, [a]:
            return function.intrinsic("fabs", a)
        case Op.SQRT | Op.COPYSIGN, _:
            return function.intrinsic(x.op, *operands)
        case Op.LT | Op.LE | Op.EQ, [a, b]:
            return function.compare("o" + x.op, a, b)
        case Op.MIN | Op.MAX, [a, b]:
            return _extremum(function, target, x, a, b)
        case Op.FMA, [a, b, c]:
            if target.has_fma:
                return function.intrinsic("fma", a, b, c)
            return function.binary("fadd", function.binary("fmul", a, b), c)
        case Op.FLOOR | Op.CEIL | Op.TRUNC | Op.ROUND, [a]:
            if target.is_x86 and "sse4.1" not in target.features:
                return _inline(function, target, emulation.ROUNDINGS[x.op], x.dtype, operands)
            return function.intrinsic("roundeven" if x.op is Op.ROUND else x.op, a)
    if x.op in maths.TABULATED and "avx512bw" in target.features:
        return _inline(function, target, maths.TABULATED[x.op], x.dtype, operands)
    if x.op in maths.FORMULAS:
        return _inline(function, target, maths.FORMULAS[x.op], x.dtype, operands)
    if x.op in maths.NAMES:
        return _call_libm(function, target, x.op, operands)
    raise NotImplementedError(f"there is no operation {x.op} on {x.dtype}")


def _extremum(function: Function, target: Target, x: Expr, a: Value, b: Value) -> Value:
    if not target.is_x86:
        return function.intrinsic(x.op + "imum", a, b)
    # `a > b ? a : b` is one x86 instruction, which passes on a NaN in `b` but not in `a`.
    first, second = (isinstance(arg, Const) and not math.isnan(arg.value) for arg in x.args)
    if second:
        a, b = b, a
    chosen = function.select(function.compare("ogt" if x.op is Op.MAX else "olt", a, b), a, b)
    return chosen if first or second else function.select(function.compare("uno", a, a), a, chosen)


def _cast(function: Function, target: Target, value: Value, source: DType, dtype: DType) -> Value:
    type = _type_like(value, dtype)
    if dtype is BOOL:
        return function.compare("une" if source.is_floating else "ne", value, 0)
    if source.is_half or dtype.is_half:
        if DType.BFLOAT16 in (source, dtype) or (target.is_x86 and "f16c" not in target.features):
            return _inline(function, target, emulation.CASTS[source, dtype], source, [value])
        half = vector("half", lanes_of(type))
        if source.is_half:
            return function.convert("fpext", function.convert("bitcast", value, half), type)
        return function.convert("bitcast", function.convert("fptrunc", value, half), type)
    widens = source is BOOL or dtype.itemsize > source.itemsize
    if source.is_floating and dtype.is_floating:
        return function.convert("fpext" if widens else "fptrunc", value, type)
    if source.is_floating:
        whole = _float_to_integer(function, target, value, source, dtype)
        return function.convert("trunc", whole, type)
    if dtype.is_floating:
        return function.convert("uitofp" if source in _UNSIGNED else "sitofp", value, type)
    extend = "zext" if source in _UNSIGNED else "sext"
    return function.convert(extend if widens else "trunc", value, type)


def _float_to_integer(
    function: Function, target: Target, value: Value, source: DType, dtype: DType
) -> Value:
    """The 32 or 64 bits that eager's conversion goes through, out of range too."""
    # Eager takes uint8 through int64. On x86 a float32 past 2**31 gives zero by either way.
    long_way = dtype is DType.UINT8 and not (target.is_x86 and source is DType.FLOAT32)
    wide = DType.INT64 if dtype.itemsize == 8 or long_way else DType.INT32
    type = _type_like(value, wide)
    if not target.is_x86:
        return function.call(f"llvm.fptosi.sat.{mangle(type)}.{mangle(value.type)}", type, value)
    least = wide.limits[0]
    fits = function.compare("olt", function.intrinsic("fabs", value), -least)
    return function.select(fits, function.convert("fptosi", value, type), least)


def _inline(
    function: Function,
    target: Target,
    formula: maths.Formula,
    dtype: DType,
    operands: Sequence[Value],
) -> Value:
    expansion = maths.expand(formula, dtype, len(operands), target.has_fma)
    lanes = lanes_of(operands[0].type)
    values = dict(zip(expansion.parameters, operands, strict=True))
    for x in expansion.steps:
        value = emit_operation(function, target, x, [values[arg] for arg in x.args])
        values[x] = function.splat(value, lanes)
    if expansion.rare is None:
        return values[expansion.value]
    result = function.variable(values[expansion.value])
    rare = values[expansion.rare]
    rare = function.emit(rare.type, f"freeze {rare}")
    bits = function.convert("bitcast", rare, f"i{lanes}")
    with function.when(function.compare("ne", bits, 0), rare=True):
        exact = _call_libm(function, target, formula.__name__, operands)
        result.set(function.select(rare, exact, result.get()))
    return result.get()


def _call_libm(function: Function, target: Target, name: str, operands: Sequence[Value]) -> Value:
    type = operands[0].type
    element, lanes = element_of(type), lanes_of(type)
    symbol = name + "f" * (element == "float")
    if lanes == 1:
        return target.system.call_libm(function, symbol, *operands)
    arrays = [function.scratch(("lanes", n), 8 * lanes, align=8) for n in range(len(operands))]
    for operand, array in zip(operands, arrays, strict=True):
        function.store(operand, array)
    with function.loop(0, lanes) as lane:
        places = [function.offset(array, lane, element) for array in arrays]
        scalars = [function.load(element, place) for place in places]
        function.store(target.system.call_libm(function, symbol, *scalars), places[0])
    return function.load(type, arrays[0])
