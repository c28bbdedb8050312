"""Lets a pass rely on a fact about the arguments' sizes, by adding a guard for it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lampwork.errors import NotNative
from lampwork.ir.expr import TRUE, Expr, Op, post_order
from lampwork.ir.hints import exact_hint, is_guardable
from lampwork.ir.loops.program import Program

# The guards of the program being lowered, and the conditions that they are known to imply.
_guarded: ContextVar[tuple[list[Expr], set[Expr]]] = ContextVar("guarded")


@contextmanager
def guarding(program: Program) -> Iterator[None]:
    """Meanwhile, `assume` adds its guards to this program."""
    token = _guarded.set((program.guards, {TRUE, *_conjuncts(program.guards)}))
    try:
        yield
    finally:
        _guarded.reset(token)


def assume(condition: Expr) -> bool:
    """Whether the condition is proved, or holds for this call and is now guarded."""
    try:
        holds = is_guardable(condition) and bool(exact_hint(condition))
    except NotNative:
        return False
    guards, known = _guarded.get()
    if holds and condition not in known:
        guards.append(condition)
        known.update(_conjuncts([condition]))
    return holds


def _conjuncts(conditions: list[Expr]) -> Iterator[Expr]:
    return post_order(conditions, lambda x: x.args if x.op is Op.AND else ())
