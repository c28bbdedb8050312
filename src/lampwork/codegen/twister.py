"""A `Draw` statement: the Mersenne Twister MT19937, on a generator that is laid out as torch's."""

from __future__ import annotations

import math
from contextlib import nullcontext
from functools import partial

from lampwork.codegen import counting
from lampwork.codegen.abi import TWISTER_WORDS, Context, Generator
from lampwork.codegen.builder import (
    I8,
    I32,
    I64,
    PTR,
    VOID,
    Function,
    Module,
    Operand,
    Value,
    constant,
    lanes_of,
    vector,
)
from lampwork.codegen.frame import Frame
from lampwork.codegen.support.seeding import mutex_of
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import ZERO
from lampwork.ir.loops.program import Draw

_DOUBLE = "double"
_LANES = 16
_MIDDLE, _MATRIX = 397, 0x9908B0DF
_TEMPERING = (("lshr", 11, -1), ("shl", 7, 0x9D2C5680), ("shl", 15, 0xEFC60000), ("lshr", 18, -1))


def emit_draw(frame: Frame, draw: Draw) -> None:
    f, dtype = frame.f, draw.buffer.dtype
    if draw.generator is ZERO:
        generator = counting.service(f, frame.context, Context.GENERATOR, PTR)
    else:
        generator = f.convert("inttoptr", frame.evaluator.value(draw.generator), PTR)
    if dtype is DType.FLOAT64:
        fill, count = _draw_normals(frame.module), draw.count
    else:
        fill, count = _draw_words(frame.module), draw.count * (dtype.itemsize // 4)
    lock = frame.target.system.holding(f, mutex_of(f, generator, frame.target))
    with lock if frame.module.shares_generators else nullcontext():
        f.call(fill, VOID, generator, frame.pointer(draw.buffer), frame.evaluator.value(count))


def _twist(f: Function, state: Value) -> None:
    """Replace every word, in order, by a mix of itself, the next and one from further on."""

    def step(position: Operand, following: int, far: int, lanes: int) -> None:
        own, next, other = (
            f.load(vector(I32, lanes), f.offset(state, f.add(position, distance), I32))
            for distance in (0, following, far)
        )
        mixed = f.binary("or", f.binary("and", own, 1 << 31), f.binary("and", next, (1 << 31) - 1))
        if_odd = f.binary("and", f.sub(0, f.binary("and", next, 1)), _MATRIX)
        word = f.binary("xor", other, f.binary("xor", f.binary("lshr", mixed, 1), if_odd))
        f.store(word, f.offset(state, position, I32))

    wrap, last = TWISTER_WORDS - _MIDDLE, TWISTER_WORDS - 1
    for start, stop, far in ((0, wrap, _MIDDLE), (wrap, last, -wrap)):
        rest = stop - (stop - start) % _LANES
        with f.loop(start, rest, _LANES) as position:
            step(position, 1, far, _LANES)
        step(rest, 1, far, stop - rest)
    step(last, -last, -wrap, 1)


def _temper(f: Function, type: str, source: Value, target: Value, position: Value) -> None:
    word = f.load(type, f.offset(source, position, I32))
    for shift, bits, mask in _TEMPERING:
        word = f.binary("xor", word, f.binary("and", f.binary(shift, word, bits), mask))
    f.store(word, f.offset(target, position, I32))


def _draw_words(module: Module) -> str:
    """`void (generator, i32* words, i64 count)`"""
    if (name := "draw_words") in module.functions:
        return name
    f = Function(module, name, VOID, (PTR, PTR, I64), attributes="noinline")
    generator, words, count = f.parameters
    left, next, state = (
        f.offset(generator, field) for field in (Generator.LEFT, Generator.NEXT, Generator.STATE)
    )
    done = f.variable(0)
    with f.forever() as end:
        f.jump_unless(f.compare("slt", done.get(), count), end)
        with f.when(f.compare("sle", f.load(I32, left), 1)):
            _twist(f, state)
            f.store(constant(I32, TWISTER_WORDS + 1), left)
            f.store(constant(I32, 0), next)
        unused, first = (f.convert("zext", f.load(I32, field), I64) for field in (left, next))
        taken = f.intrinsic("smin", f.sub(unused, 1), f.sub(count, done.get()))
        source, target = f.offset(state, first, I32), f.offset(words, done.get(), I32)
        whole = f.binary("and", taken, -_LANES)
        for start, stop, type in ((0, whole, vector(I32, _LANES)), (whole, taken, I32)):
            with f.loop(start, stop, lanes_of(type)) as position:
                _temper(f, type, source, target, position)
        f.store(f.convert("trunc", f.sub(unused, taken), I32), left)
        f.store(f.convert("trunc", f.add(first, taken), I32), next)
        done.set(f.add(done.get(), taken))
    f.leave()
    module.add(f)
    return name


def _draw_normals(module: Module) -> str:
    """`void (generator, double* samples, i64 count)`, by the Box-Muller transform.

    The second of each pair waits in the generator. It is made by the C library's functions, so that
    the generator's state is eager's to the last bit.
    """
    if (name := "draw_normals") in module.functions:
        return name
    f = Function(module, name, VOID, (PTR, PTR, I64), attributes="noinline")
    generator, samples, count = f.parameters
    spare, has_spare = (f.offset(generator, n) for n in (Generator.SPARE, Generator.HAS_SPARE))
    words, times, number = f.stack(16), partial(f.binary, "fmul"), partial(constant, _DOUBLE)

    def uniform(position: int) -> Value:
        pair = f.load_word(I64, words, position)
        bits = f.binary("and", f.intrinsic("fshl", pair, pair, 32), (1 << 53) - 1)
        return times(f.convert("sitofp", bits, _DOUBLE), number(2.0**-53))

    with f.loop(0, count) as position:
        sample, had_spare = f.offset(samples, position, _DOUBLE), f.load(I8, has_spare)
        f.store(f.load(_DOUBLE, spare), sample)
        f.store(f.binary("xor", had_spare, 1), has_spare)
        with f.when(f.compare("eq", had_spare, 0)):
            f.call(_draw_words(module), VOID, generator, words, 4)
            angle = times(uniform(0), number(math.tau))
            logarithm = f.call("log1p", _DOUBLE, times(uniform(1), number(-1)))
            radius = f.intrinsic("sqrt", times(logarithm, number(-2)))
            f.store(times(radius, f.intrinsic("cos", angle)), sample)
            f.store(times(radius, f.intrinsic("sin", angle)), spare)
    f.leave()
    module.add(f)
    return name
