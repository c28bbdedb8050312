"""Lowers the statements that both dialects have, and whole function bodies."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import partial

from lampwork.frontend.lowering import syntax
from lampwork.frontend.lowering.compiler import Compiler, D, Entered
from lampwork.frontend.lowering.expressions import BINARY, arms, binary, condition, item_of
from lampwork.frontend.lowering.prune import prune
from lampwork.frontend.lowering.result_types import NUMBERS, annotated_type
from lampwork.frontend.lowering.scope import GO_ON, RESULT, RETURNED, SKIP
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import BOOL, INT, STR

FOREVER = 2**63 - 1
# Past this depth, code after an early exit is guarded by a flag and nests no further.
_DEEPEST_NESTING = 16

_AUGMENTED = {
    "add": "add_", "sub": "sub_", "mul": "mul_", "div": "div_", "floordiv": "floor_divide_",
    "remainder": "remainder_", "pow": "pow_", "matmul": "matmul", "__and__": "__iand__",
    "__or__": "__ior__", "__xor__": "__ixor__", "__lshift__": "__ilshift__",
    "__rshift__": "__irshift__",
}  # fmt: skip


def finish(compiler: Compiler[D], body: list[ast.stmt]) -> None:
    """Lower the body of a function whose parameters are bound."""
    builder, scope = compiler.builder, compiler.scope
    block(compiler, [*body, ast.copy_location(ast.Return(None), body[-1])])
    result = None if scope.has_raised else scope.variables.get(RESULT)
    builder.graph.set_outputs([result or builder.uninitialized()])
    prune(builder.graph)


def block(compiler: Compiler[D], body: Sequence[ast.stmt]) -> None:
    scope = compiler.scope
    may_nest = scope.depth + 1 < _DEEPEST_NESTING
    body = body if may_nest else _flattened(body)
    scope.depth += 1
    try:
        for position, statement in enumerate(body):
            skip = scope.variables[SKIP]
            if skip is scope.true:
                break
            if skip is not scope.false:
                guarded = body[position:] if may_nest else [statement]
                with compiler.at(statement):
                    scope.branch(
                        skip, partial(_skipped, compiler), partial(_not_skipped, compiler, guarded)
                    )
                if may_nest:
                    break
            elif may_nest and isinstance(statement, ast.If) and _jumps(statement.body):
                with compiler.at(statement):
                    _if(
                        compiler,
                        statement.test,
                        statement.body,
                        [*statement.orelse, *body[position + 1 :]],
                    )
                break
            else:
                compiler.statement(statement)
    finally:
        scope.depth -= 1


def _skipped(compiler: Compiler[D]) -> None:
    scope = compiler.scope
    scope.variables[SKIP] = scope.true
    if not scope.loops:
        scope.variables[RETURNED] = scope.true


def _not_skipped(compiler: Compiler[D], body: Sequence[ast.stmt]) -> None:
    scope = compiler.scope
    scope.variables |= {SKIP: scope.false, GO_ON: scope.true, RETURNED: scope.false}
    scope.variables.pop(RESULT, None)
    block(compiler, body)


def lower(compiler: Compiler[D], node: ast.stmt) -> None:
    builder, scope = compiler.builder, compiler.scope
    match node:
        case ast.Pass() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
            pass
        case ast.Expr(value):
            compiler.expression(value)
        case ast.Assign(targets, value):
            result = compiler.expression(value)
            for target in targets:
                assign(compiler, target, result)
        case ast.AnnAssign(target, annotation, ast.expr() as value):
            assign(
                compiler,
                target,
                builder.annotate(compiler.expression(value), annotated_type(annotation)),
            )
        case ast.AugAssign():
            _augmented(compiler, node)
        case ast.Return(value):
            scope.leave_function(compiler.expression(value) if value else builder.constant(None))
        case ast.Break() | ast.Continue() if not scope.loops:
            builder.refuse("this statement is outside any loop")
        case ast.Break():
            scope.variables |= {SKIP: scope.true, GO_ON: scope.false}
        case ast.Continue():
            scope.variables[SKIP] = scope.true
        case ast.If(test, then, otherwise):
            _if(compiler, test, then, otherwise)
        case ast.While():
            _while(compiler, node)
        case ast.For():
            _for(compiler, node)
        case ast.With(items, body):
            _with(compiler, items, body)
        case _:
            compiler.unsupported(node)


def assign(compiler: Compiler[D], target: ast.expr, value: Value) -> None:
    with compiler.at(target):
        match target:
            case ast.Name(name):
                compiler.dialect.bind(compiler, name, value)
            case ast.Attribute(owner, name):
                compiler.dialect.set_member(compiler, compiler.expression(owner), name, value)
            case ast.Subscript(container, index):
                operands = compiler.expression(container), compiler.expression(index)
                compiler.builder.operator("aten::_set_item", *operands, value)
            case ast.Tuple(targets) | ast.List(targets):
                _assign_each(compiler, targets, value)
            case ast.Starred(inner):
                assign(compiler, inner, value)
            case _:
                compiler.unsupported(target)


def _assign_each(compiler: Compiler[D], targets: Sequence[ast.expr], value: Value) -> None:
    builder = compiler.builder
    value = builder.unpackable(value)
    for position, target in enumerate(targets):
        if isinstance(target, ast.Starred):
            counts = map(builder.constant, (position, len(targets) - position - 1))
            value = builder.emit(Kind.UNPACK_STARRED, value, *counts)
    for target, item in zip(targets, builder.unpack(value, len(targets)), strict=True):
        assign(compiler, target, item)


def _augmented(compiler: Compiler[D], node: ast.AugAssign) -> None:
    builder = compiler.builder

    def updated(current: Value) -> Value:
        operand = compiler.expression(node.value)
        if builder.is_sure(current, *NUMBERS, STR):
            return binary(compiler, node.op, current, operand)
        return compiler.dialect.operator(
            compiler, f"aten::{_AUGMENTED[BINARY[type(node.op)]]}", current, operand
        )

    match node.target:
        case ast.Name(name):
            compiler.dialect.bind(
                compiler,
                name,
                updated(compiler.expression(ast.copy_location(ast.Name(name, ast.Load()), node))),
            )
        case ast.Attribute(value, name):
            owner = compiler.expression(value)
            compiler.dialect.set_member(
                compiler, owner, name, updated(compiler.dialect.member(compiler, owner, name))
            )
        case ast.Subscript(value, position):
            container, index = compiler.expression(value), compiler.expression(position)
            item = updated(item_of(compiler, container, index))
            builder.operator("aten::_set_item", container, index, item)


def _if(
    compiler: Compiler[D], test: ast.expr, then: Sequence[ast.stmt], otherwise: Sequence[ast.stmt]
) -> None:
    compiler.scope.branch(
        condition(compiler, test), *arms(compiler, test, partial(block, compiler), then, otherwise)
    )


def _loop_body(compiler: Compiler[D], body: Sequence[ast.stmt]) -> None:
    scope = compiler.scope
    scope.loops += 1
    try:
        block(compiler, body)
    finally:
        scope.loops -= 1


def _while(compiler: Compiler[D], node: ast.While) -> None:
    builder, scope = compiler.builder, compiler.scope
    start = condition(compiler, node.test)
    completed = scope.loop(
        node,
        builder.constant(FOREVER),
        lambda _: _loop_body(compiler, node.body),
        start,
        lambda _: condition(compiler, node.test),
    )
    endless = isinstance(node.test, ast.Constant) and start is scope.true
    if endless and not any(isinstance(n, ast.Break) for n in syntax.own_nodes(node.body)):
        scope.leave_function(scope.variables.get(RESULT) or builder.uninitialized())
    else:
        _loop_else(compiler, completed, node.orelse)


def _for(compiler: Compiler[D], node: ast.For) -> None:
    builder, scope = compiler.builder, compiler.scope
    iteration = compiler.dialect.iteration(compiler, node.iter)
    columns = iteration.columns

    def use(item: Value) -> None:
        assign(compiler, node.target, item)
        _loop_body(compiler, node.body)

    def body(counter: Value) -> None:
        iteration.visit(counter, use)

    def has_item(position: Value) -> Value:
        operands = (x for c in columns for x in (c.items, c.origin or builder.constant(None)))
        named = {"position": position, "strict": builder.constant(iteration.is_strict)}
        return builder.emit(Kind.HAS_ITEM, *operands, named=named, type=BOOL)

    def has_next(counter: Value) -> Value:
        return has_item(builder.operator("aten::add", counter, builder.constant(1)))

    if iteration.is_strict or any(column.origin for column in columns):
        start = has_item(builder.constant(0))
        completed = scope.loop(node, builder.constant(FOREVER), body, start, has_next)
    else:
        first, *others = (column.items for column in columns)
        trips = builder.emit(Kind.MIN, first, *others, type=INT) if others else first
        completed = scope.loop(node, trips, body)
    _loop_else(compiler, completed, node.orelse)


def _loop_else(compiler: Compiler[D], completed: Value, body: Sequence[ast.stmt]) -> None:
    if body:
        compiler.scope.branch(completed, partial(_not_skipped, compiler, body), lambda: None)


def _with(compiler: Compiler[D], items: Sequence[ast.withitem], body: Sequence[ast.stmt]) -> None:
    endings = []
    for item in items:
        value, end = compiler.dialect.enter(compiler, item.context_expr)
        endings.append(end)
        if item.optional_vars:
            assign(compiler, item.optional_vars, value)
    block(compiler, body)
    if not compiler.scope.has_raised:
        for end in reversed(endings):
            end()


def enter_object(compiler: Compiler[D], manager: Value) -> Entered:
    builder = compiler.builder
    nothing = [builder.constant(None)] * 3
    end = partial(builder.call_method, manager, "__exit__", *nothing)
    return builder.call_method(manager, "__enter__"), end


def _jumps(body: list[ast.stmt]) -> bool:
    """A `raise` needs no flag, so what follows it need not move into the other branch."""
    return syntax.always_leaves(body) and not isinstance(body[-1], ast.Raise)


def _flattened(body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """With each `else` that follows a branch that leaves moved out, to come after its `if`."""
    flat, pending = [], list(reversed(body))
    while pending:
        statement = pending.pop()
        if isinstance(statement, ast.If) and syntax.always_leaves(statement.body):
            pending += reversed(statement.orelse)
            statement = ast.copy_location(ast.If(statement.test, statement.body, []), statement)
        flat.append(statement)
    return flat
