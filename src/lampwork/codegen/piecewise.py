"""Vector expressions that are quicker to emit in pieces: addresses by lane, logic by register."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lampwork.codegen import access
from lampwork.codegen.builder import Value, as_value
from lampwork.codegen.scalar import emit_operation, memory_type
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, COMPARISONS, Expr, Op, Polynomial, polynomial, post_order, terms
from lampwork.ir.expr.buffers import Load
from lampwork.loops.analysis.affine import coefficient

if TYPE_CHECKING:
    from lampwork.codegen.evaluator import Evaluator


def lane_pointers(
    evaluator: Evaluator, base: Value, address: Expr, dtype: DType, rereads: bool
) -> list[Value]:
    """Where each lane's element lies. A lane that is masked off at run time gets the first's.

    Taking a vector of pointers apart costs more than working each one out, so if it `rereads`,
    even an index is loaded again on its own.
    """
    f, lanes, element = evaluator.function, evaluator.lanes, memory_type(dtype)
    assert lanes is not None
    each, step = range(lanes.active or lanes.count), coefficient(address, lanes.axis)

    def or_first(values: list[Value]) -> list[Value]:
        if lanes.left is None:
            return values
        later = enumerate(values[1:], 1)
        return [
            values[0],
            *(f.select(f.compare("sgt", lanes.left, n), v, values[0]) for n, v in later),
        ]

    if step is not None and step.is_const:
        first = evaluator.first_pointer(base, address, dtype)
        offsets = or_first([as_value(lane * step.integer) for lane in each])
        return [f.offset(first, offset, element) for offset in offsets]
    if step is not None:
        stride, rest = evaluator.values([step, address - step * lanes.axis])
        first = f.offset(base, f.add(rest, f.mul(lanes.first, stride)), element)
        return [f.offset(first, n, element) for n in or_first([f.mul(stride, n) for n in each])]

    def by_lane(x: Expr) -> list[Value]:
        if not evaluator.is_vector(x):
            return [evaluator.value(x) for _ in each]
        if x is lanes.axis:
            return or_first([f.add(lanes.first, lane) for lane in each])
        if x.op is Op.BELOW:
            return by_lane(x.args[0])
        if isinstance(x, Polynomial) or (x.op is Op.CAST and x.args[0].dtype.is_integer):
            operands = zip(*map(by_lane, x.args), strict=True)
            return [emit_operation(f, evaluator.target, x, own) for own in operands]
        if isinstance(x, Load) and rereads and not x.after and evaluator.step(x.address):
            places = lane_pointers(evaluator, evaluator.pointer(x.buffer), x.address, x.dtype, True)
            return [f.load(memory_type(x.dtype), place) for place in places]
        whole = evaluator.value(x)
        return or_first([f.shuffle(whole, [lane]) for lane in each])

    summands = terms(address).items()
    fixed = polynomial({m: n for m, n in summands if not any(map(evaluator.is_vector, m))})
    start = evaluator.first_pointer(base, fixed, dtype)
    return [f.offset(start, offset, element) for offset in by_lane(address - fixed)]


def _is_logic(x: Expr) -> bool:
    return x.dtype is BOOL and x.op in (Op.AND, Op.OR, Op.XOR, Op.NOT)


def _is_comparison(x: Expr) -> bool:
    return x.op in COMPARISONS


def by_register(evaluator: Evaluator, x: Expr, count: int) -> Value | None:
    """`x`, if it selects by or converts a logical formula that spans several registers. Given the
    whole, LLVM would pack the comparisons' masks into one register and unpack the result."""
    if x.op not in (Op.SELECT, Op.CAST) or not _is_logic(x.args[0]):
        return None
    f, known = evaluator.function, evaluator.known
    logic = post_order(x.args[:1], lambda y: y.args if _is_logic(y) else ())
    steps = [y for y in logic if _is_logic(y) or _is_comparison(y)]
    if not all(arg in known for y in steps for arg in y.args):
        return None
    sizes = [y.args[0].dtype.itemsize for y in steps if _is_comparison(y)]
    if not sizes or (width := evaluator.target.vector_bytes // max(4, *sizes)) >= count:
        return None
    pieces: dict[Expr, list[Value]] = {}
    for y in (*steps, x):
        for arg in (arg for arg in y.args if arg not in pieces):
            pieces[arg] = access.split(f, known[arg], width, count)
        operands = zip(*(pieces[arg] for arg in y.args), strict=True)
        pieces[y] = [emit_operation(f, evaluator.target, y, own) for own in operands]
    return access.concatenate(f, pieces[x])
