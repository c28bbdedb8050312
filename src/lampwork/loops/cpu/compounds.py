"""Turns `1 + tanh(x)`, which is in most forms of GELU, into one function. It costs two thirds as
much, since a tanh that is added to one need not be accurate near zero."""

from __future__ import annotations

from lampwork.ir.expr import Expr, Op, apply, const, post_order, rewrite
from lampwork.ir.loops.program import Kernel, Program, Statement
from lampwork.loops.kernels import replace_kernels


def join_functions(program: Program) -> None:
    program.body = replace_kernels(program.body, _joined)


def _joined(kernel: Kernel) -> list[Statement]:
    roots = kernel.roots()
    parts = list(post_order(roots))
    used = [*roots, *(arg for x in parts if _tanh_in(x) is None for arg in x.args)]
    # All of a kernel's or none, so that a value which it computes twice is the same both times.
    if any(x.op is Op.TANH for x in parts) and not any(x.op is Op.TANH for x in used):
        kernel.stores = kernel.with_roots(rewrite(roots, _compound))
    return [kernel]


def _tanh_in(x: Expr) -> Expr | None:
    if x.op is Op.ADD and x.dtype.is_floating and const(1, x.dtype) in x.args:
        return next((arg for arg in x.args if arg.op is Op.TANH), None)
    return None


def _compound(x: Expr) -> Expr:
    tanh = _tanh_in(x)
    return x if tanh is None else apply(Op.TANHP1, *tanh.args)
