"""Widening dots of words: each processor's instructions for them, and their formula without any.

No form saturates. That rules out `pmaddubsw`, whose sums of two products are only 16 bits wide.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from lampwork.codegen import access
from lampwork.codegen.builder import I8, I32, Function, Value, constant, lanes_of, vector
from lampwork.codegen.target import Target
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Op, WideningDot, bitcast

# Adds to a register of sums the dots of two registers of words.
Instruction = Callable[[Function, Value, Value, Value], Value]

FEWEST_LANES = 4
_HALF_BITS, _BYTE_BITS, _WORD_BITS = 16, 8, 32
_SIGN_BITS = 0x80808080


def formula(dot: WideningDot) -> Expr:
    a, b = dot.args
    if dot.narrow is DType.BFLOAT16:
        (a_low, a_high), (b_low, b_high) = _halves(a), _halves(b)
        return a_high * b_high + a_low * b_low
    pairs = zip(_bytes(a, dot.narrow is DType.INT8), _bytes(b, True), strict=True)
    first, *rest = (x * y for x, y in pairs)
    return sum(rest, first)


def _halves(word: Expr) -> list[Expr]:
    """A bfloat16 is the high half of a float32."""
    return [bitcast(x, DType.FLOAT32) for x in (word << _HALF_BITS, word & -(1 << _HALF_BITS))]


def _bytes(word: Expr, are_signed: bool) -> list[Expr]:
    top, starts = _WORD_BITS - _BYTE_BITS, range(0, _WORD_BITS, _BYTE_BITS)
    if are_signed:
        return [word << top - start >> top for start in starts]
    return [word >> start & 0xFF for start in starts]


def instruction_for(dot: WideningDot, target: Target) -> Instruction | None:
    if dot.narrow is DType.BFLOAT16:
        if not target.multiplies_bfloat16:
            return None
        return _dpbf16ps if target.is_x86 else _bfdot
    is_either_sign = _has_no_sign_bits(dot.args[0])
    if not target.is_x86:
        if target.byte_dot is None:
            return None
        return _sdot if dot.narrow is DType.INT8 or is_either_sign else _sdot_of_unsigned
    if target.has_vnni and (dot.narrow is DType.UINT8 or is_either_sign):
        return _vpdpbusd
    return partial(_pmaddwd, dot.narrow is DType.INT8)


def _has_no_sign_bits(word: Expr) -> bool:
    """Such are nibbles, once they have been masked."""
    masks = (x.integer for x in word.args if x.is_const) if word.op is Op.AND else ()
    return any(not mask & _SIGN_BITS for mask in masks)


def accumulate(
    function: Function, target: Target, instruction: Instruction, total: Value, a: Value, b: Value
) -> Value:
    """`total` plus the dot of each lane's words. The instructions take one register at a time.

    `a` or `b` may be a single word, for all the lanes.
    """
    count = lanes_of(total.type)
    if instruction is _sdot:
        a, b = sorted((a, b), key=lambda words: -lanes_of(words.type))
        b = _from_first_lane(function, b, count) if lanes_of(b.type) == 1 else b
    a, b = function.splat(a, count), function.splat(b, count)
    lanes = min(count, target.vector_bytes // 4)
    sums = [
        instruction(function, *(function.shuffle(x, range(n, n + lanes)) for x in (total, a, b)))
        for n in range(0, count, lanes)
    ]
    return access.concatenate(function, sums)


def _from_first_lane(function: Function, word: Value, count: int) -> Value:
    """`sdot` can repeat one lane of its second operand for nothing. LLVM would repeat the
    word as it loads it, which takes a turn of the same units, unless a fence keeps the two apart.
    """
    type, number = vector("float", 4), function.convert("bitcast", word, "float")
    register = function.emit(type, f"insertelement {type} poison, {number}, i32 0")
    fenced = function.intrinsic("arithmetic.fence", register)
    return function.shuffle(function.convert("bitcast", fenced, vector(I32, 4)), [0] * count)


def _split(function: Function, words: Value, element: str, count: int) -> Value:
    return function.convert("bitcast", words, vector(element, count * lanes_of(words.type)))


def _call(
    function: Function, name: str, element: str, count: int, total: Value, *words: Value
) -> Value:
    """An intrinsic that takes the sums, and then each word as `count` elements."""
    parts = (_split(function, x, element, count) for x in words)
    return function.call(name, total.type, total, *parts)


def _dpbf16ps(function: Function, total: Value, a: Value, b: Value) -> Value:
    name = f"llvm.x86.avx512bf16.dpbf16ps.{_WORD_BITS * lanes_of(total.type)}"
    return _call(function, name, "bfloat", 2, total, a, b)


def _bfdot(function: Function, total: Value, a: Value, b: Value) -> Value:
    return _call(function, "llvm.aarch64.neon.bfdot.v4f32.v8bf16", "bfloat", 2, total, a, b)


def _vpdpbusd(function: Function, total: Value, a: Value, b: Value) -> Value:
    """AVX-VNNI's instructions go by the names of AVX-512's."""
    name = f"llvm.x86.avx512.vpdpbusd.{_WORD_BITS * lanes_of(total.type)}"
    return _call(function, name, I8, 4, total, a, b)


def _sdot(function: Function, total: Value, a: Value, b: Value) -> Value:
    return _call(function, "llvm.aarch64.neon.sdot.v4i32.v16i8", I8, 4, total, a, b)


def _sdot_of_unsigned(function: Function, total: Value, a: Value, b: Value) -> Value:
    """A byte's top bit, read as signed, is the negation of what it is worth."""
    signs = _SIGN_BITS - (1 << _WORD_BITS)
    low, top = (function.binary("and", a, mask) for mask in (~signs, signs))
    lost = _sdot(function, constant(total.type, 0), top, b)
    return function.sub(_sdot(function, total, low, b), lost)


_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def _pmaddwd(is_signed: bool, function: Function, total: Value, a: Value, b: Value) -> Value:
    """The even bytes and then the odd ones, each widened to 16 bits where it lies."""

    def widened(words: Value, are_signed: bool) -> list[Value]:
        shorts = _split(function, words, "i16", 2)
        raised = function.binary("shl", shorts, _BYTE_BITS)
        shift = "ashr" if are_signed else "lshr"
        return [function.binary(shift, x, _BYTE_BITS) for x in (raised, shorts)]

    lanes = lanes_of(total.type)
    for x, y in zip(widened(a, is_signed), widened(b, True), strict=True):
        dots = function.call(f"llvm.x86.{_PMADDWD[lanes]}", vector(I32, lanes), x, y)
        total = function.add(total, dots)
    return total
