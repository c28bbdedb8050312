"""Walking expressions, and making new ones from their parts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter

from lampwork.ir.expr.nodes import (
    ONE,
    Expr,
    Polynomial,
    Terms,
    add_multiple,
    apply,
    below,
    cast,
    polynomial,
    select,
)
from lampwork.ir.expr.operations import SIGNATURES, Op
from lampwork.ir.expr.reductions import Reduce, Running, reduce, running
from lampwork.ir.expr.variables import Var

_LOAD = Op.LOAD


def rebuild(x: Expr, args: tuple[Expr, ...]) -> Expr:
    """`x` with other operands, simplified again."""
    if args == x.args:
        return x
    if x.op in SIGNATURES:
        return apply(x.op, *args)
    if x.op is _LOAD:
        return x.with_operands(args)
    match x:
        case Polynomial():
            new = dict(zip(x.args, args, strict=True))
            total: Terms = {}
            for monomial, coefficient in x.summands:
                product = new[monomial[0]] if monomial else ONE
                for atom in monomial[1:]:
                    product = product * new[atom]
                add_multiple(total, product, coefficient)
            return polynomial(total)
        case Reduce():
            return reduce(x.kind, args[0], x.axes, args[1:])
        case Running():
            return running(x.combines, *args)
    match x.op:
        case Op.SELECT:
            return select(*args)
        case Op.CAST:
            return cast(args[0], x.dtype)
        case Op.BELOW:
            return below(*args)
    return x.with_operands(args)


def post_order(
    roots: Iterable[Expr],
    operands: Callable[[Expr], Iterable[Expr]] = attrgetter("args"),
) -> Iterator[Expr]:
    """Each expression once, after its operands. There is no recursion, so any depth is safe."""
    seen: set[Expr] = set()
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for operand in stack[-1][1]:
            if operand not in seen:
                seen.add(operand)
                if inner := operands(operand):
                    stack.append((operand, iter(inner)))
                    break
                yield operand
        else:
            if (finished := stack.pop()[0]) is not None:
                yield finished


def rewrite(roots: Iterable[Expr], rule: Callable[[Expr], Expr]) -> list[Expr]:
    """Apply `rule` to every subexpression, operands first."""
    roots = list(roots)
    new: dict[Expr, Expr] = {}
    for x in post_order(roots):
        new[x] = rule(rebuild(x, tuple(map(new.__getitem__, x.args))) if x.args else x)
    return [new[root] for root in roots]


def substitute_all(roots: Iterable[Expr], values: Mapping[Var, Expr]) -> list[Expr]:
    """Replace free variables."""
    roots = list(roots)
    new: dict[Expr, Expr] = dict(values.items())
    replaced = frozenset(values)

    def affected(x: Expr) -> list[Expr]:
        return [arg for arg in x.args if arg.args and not arg.free.isdisjoint(replaced)]

    for x in post_order([x for x in roots if x.args and not x.free.isdisjoint(replaced)], affected):
        new[x] = rebuild(x, tuple(map(new.get, x.args, x.args)))
    return [new.get(root, root) for root in roots]


def substitute(x: Expr, values: Mapping[Var, Expr]) -> Expr:
    return substitute_all((x,), values)[0]
