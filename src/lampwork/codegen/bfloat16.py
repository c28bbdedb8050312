"""The widening dot of pairs of bfloat16 numbers: its instructions, and its formula without them."""

from __future__ import annotations

from lampwork.codegen import access
from lampwork.codegen.builder import Function, Value, lanes_of, vector
from lampwork.codegen.target import Target
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, WideningDot, bitcast

FEWEST_LANES = 4
_HALF_BITS = 16


def formula(dot: WideningDot) -> Expr:
    """A bfloat16 is the high half of a float32."""
    (a_low, a_high), (b_low, b_high) = (
        [bitcast(half, DType.FLOAT32) for half in (word << _HALF_BITS, word & -(1 << _HALF_BITS))]
        for word in dot.args
    )
    return a_high * b_high + a_low * b_low


def add_pairs(function: Function, target: Target, total: Value, a: Value, b: Value) -> Value:
    """`a` and `b` hold a pair in each lane. The instructions take one register at a time."""
    count = lanes_of(total.type)
    lanes = min(count, target.vector_bytes // 4)
    name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
    name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}" if target.is_x86 else name
    sums = []
    for start in range(0, count, lanes):
        own, *words = (function.shuffle(x, range(start, start + lanes)) for x in (total, a, b))
        pairs = (function.convert("bitcast", x, vector("bfloat", 2 * lanes)) for x in words)
        sums.append(function.call(name, own.type, own, *pairs))
    return access.concatenate(function, sums)
