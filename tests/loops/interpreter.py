"""Runs a loop program with NumPy, at any stage, as a reference for the passes and the emitted code.

A loop nest is evaluated at all of its points at once: each axis is an array with an entry for each.
"""

import functools
import itertools
import math

import numpy as np

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    INDEX,
    Const,
    Op,
    Polynomial,
    Reduce,
    Running,
    Var,
    WideningDot,
    neutral,
)
from lampwork.ir.expr.buffers import Access, Load
from lampwork.ir.loops.program import (
    Assign,
    Define,
    Exit,
    If,
    Kernel,
    Place,
    Release,
    Store,
    TensorResult,
    Update,
    While,
)

_FUNCTIONS = {
    Op.FLUSHABLE: lambda x: x,
    Op.TANHP1: lambda x: np.tanh(x) + 1,
    Op.SUB: np.subtract, Op.MUL: np.multiply, Op.DIV: np.divide, Op.MIN: np.minimum,
    Op.MAX: np.maximum, Op.NEG: np.negative, Op.LT: np.less, Op.LE: np.less_equal, Op.EQ: np.equal,
    Op.FLOORDIV: np.floor_divide, Op.AND: np.bitwise_and, Op.OR: np.bitwise_or, Op.NOT: np.invert,
    Op.XOR: np.bitwise_xor, Op.SHR: np.right_shift,
    Op.SHL: np.left_shift, Op.SELECT: np.where, Op.BELOW: lambda index, size: index,
}  # fmt: skip


def function_of(op):
    return _FUNCTIONS.get(op) or getattr(np, op)


def storage_type(dtype):
    return {INDEX: np.int64, DType.BFLOAT16: np.uint16}.get(dtype) or dtype.numpy


def from_bfloat16(bits):
    return (np.asarray(bits).astype(np.uint32) << 16).view(np.float32)


class Left(Exception):
    """The program has reached an exit."""


class Interpreter:
    """`memory` holds a flat array for each argument and constant."""

    def __init__(self, numbers, memory):
        self.numbers, self.memory = dict(numbers), dict(memory)

    def run(self, program):
        """The exit's code and results, or None if a guard fails."""
        if not all(map(self.scalar, program.guards)):
            return None
        for store in (store for kernel in program.preparation for store in kernel.stores):
            self.allocate(store.buffer)
        try:
            self.block([*program.preparation, *program.body])
        except Left as left:
            return left.args

    def allocate(self, buffer):
        """What has not been written is NaN, so that reading it shows."""
        size = max(self.scalar(buffer.size), 0) * buffer.dtype.itemsize
        self.memory[buffer] = np.full(size, 255, np.uint8).view(storage_type(buffer.dtype))

    def block(self, block):
        for s in block:
            match s:
                case Define():
                    self.define(s)
                case Update():
                    self.nest(s.axes, [Store(s.buffer, s.address, s.value)], s.ordered)
                case Kernel():
                    self.nest(s.axes, s.stores, s.ordered, s.schedule)
                case Assign():
                    for target, word in zip(s.targets, [*map(self.result, s.words)], strict=True):
                        (self.numbers if isinstance(target, Var) else self.memory)[target] = word
                case If():
                    self.block(s.then if self.scalar(s.condition) else s.otherwise)
                case While():
                    while self.scalar(s.condition):
                        self.block(s.body)
                case Release():
                    self.memory.pop(s.held, None)
                case Exit():
                    raise Left(s.code, *map(self.result, s.results))
                case _:
                    raise NotImplementedError(type(s).__name__)

    def result(self, value):
        if isinstance(value, Place):
            return self.memory[value.buffer][self.scalar(value.offset) :]
        if isinstance(value, TensorResult):
            return self.view(self.result(value.place), value.shape, value.strides)
        return self.scalar(value)

    def view(self, flat, shape, strides):
        steps = [self.scalar(stride) * flat.itemsize for stride in strides]
        return np.ndarray([*map(self.scalar, shape)], flat.dtype, flat, 0, steps)

    def define(self, define):
        self.allocate(define.buffer)
        start = 0
        for piece in define.pieces:
            indices = [a + start * (dim == define.dim) for dim, a in enumerate(piece.axes)]
            steps = (index * stride for index, stride in zip(indices, define.strides, strict=True))
            address = sum(steps, define.buffer.size * 0)
            self.nest(piece.axes, [Store(define.buffer, address, piece.body)])
            start += self.scalar(piece.axes[define.dim].extent) if piece.axes else 0

    def nest(self, axes, stores, ordered=(), schedule=None):
        points, owners = self.expand({}, 1, axes, [a.extent for a in axes])
        if schedule and schedule.tile_start is not None:
            (vector,) = (a for a in axes if a in schedule.lanes)
            points[schedule.tile_start] = points[vector] - points[vector] % schedule.lanes[vector]
        self.totals = {}
        for step in itertools.product(*(np.unique(points[a]) for a in ordered)):
            chosen = np.ones(len(owners), bool)
            for variable, index in zip(ordered, step, strict=True):
                chosen &= points[variable] == index
            value = self.evaluator({a: x[chosen] for a, x in points.items()}, chosen.sum())
            writes = [(s.buffer, value(s.address), value(s.value)) for s in stores]
            for buffer, address, elements in writes:
                assert (address >= 0).all()
                self.memory[buffer][address] = elements

    def expand(self, points, count, axes, extents):
        """Each point once for every step of the axes, and the number of the point that it was."""
        owners = np.arange(count)
        for variable, extent in zip(axes, extents, strict=True):
            lengths = np.maximum(self.evaluator(points, len(owners))(extent), 0)
            points = {a: np.repeat(x, lengths) for a, x in points.items()}
            owners, starts = (np.repeat(x, lengths) for x in (owners, lengths.cumsum() - lengths))
            points[variable] = np.arange(len(owners)) - starts
        return points, owners

    def scalar(self, x):
        return self.evaluator({}, 1)(x)[0].item()

    def evaluator(self, points, count):
        @functools.cache
        def value(x):
            found = np.asarray(self.evaluate(x, value, points, count), storage_type(x.dtype))
            return np.broadcast_to(found, count)

        return value

    def evaluate(self, x, value, points, count):
        match x:
            case Const():
                return x.value
            case Var():
                return points[x] if x in points else self.numbers[x]
            case Polynomial():
                return sum(math.prod(map(value, atoms)) * scale for atoms, scale in x.summands)
            case Load():
                assert (value(x.address) >= 0).all()
                memory = self.memory[x.buffer]
                if x.is_word:
                    memory = memory[: memory.nbytes // 4 * 4 // memory.itemsize].view(np.int32)
                return memory[value(x.address)]
            case Access():
                return self.memory[x.buffer].ctypes.data
            case Reduce():
                return self.reduce(x, points, count)
            case Running():
                before = self.totals.get(x, value(neutral(x.combines, x.dtype)))
                self.totals[x] = function_of(x.combines)(before, value(x.args[0]))
                return self.totals[x]
            case WideningDot() if x.narrow is not DType.BFLOAT16:
                a, b = (value(word).copy() for word in x.args)
                terms = a.view(x.narrow.numpy).astype(np.int32) * b.view(np.int8)
                return terms.reshape(-1, 4).sum(1, dtype=np.int32)
            case WideningDot():
                a, b = (from_bfloat16(value(word).copy().view(np.uint16)) for word in x.args)
                return (a * b).reshape(-1, 2).sum(1)
        if x.op is Op.ELEMENT:
            row, position = x.args[0], value(x.args[1])
            assert (position < row.capacity).all()
            return self.evaluator({**points, row.axes[0]: position}, count)(row.body)
        operands = [value(arg) for arg in x.args]
        if x.op is Op.BITCAST:
            return operands[0].view(storage_type(x.dtype))
        if x.op is Op.CAST:
            return from_bfloat16(*operands) if x.args[0].dtype is DType.BFLOAT16 else operands[0]
        return function_of(x.op)(*operands)

    def reduce(self, x, points, count):
        # It is worked out once for each combination of the axes that it depends on.
        keys = np.zeros(count, np.int64)
        for variable in x.free.intersection(points):
            keys = keys * (points[variable].max(initial=0) + 1) + points[variable]
        _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
        distinct = {a: indices[firsts] for a, indices in points.items() if a in x.free}
        inside, owners = self.expand(distinct, len(firsts), x.axes, x.extents)
        wide = np.float64 if x.dtype.is_floating else storage_type(x.dtype)
        totals = np.full(len(firsts), neutral(x.kind.combines, x.dtype).value, wide)
        terms = self.evaluator(inside, len(owners))(x.body).astype(wide)
        assert not x.kind.finds_position
        function_of(x.kind.combines).at(totals, owners, terms)
        return totals[places]
