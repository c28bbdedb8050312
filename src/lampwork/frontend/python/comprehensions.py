"""Comprehensions, and generator expressions that are consumed at once, as loops."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from lampwork.frontend.lowering import syntax
from lampwork.ir.graph import Value

if TYPE_CHECKING:
    from lampwork.frontend.python.dialect import PythonCompiler

Comprehension = ast.ListComp | ast.GeneratorExp | ast.DictComp


def listed(compiler: PythonCompiler, node: ast.ListComp | ast.GeneratorExp) -> Value:
    append = ast.Call(ast.Attribute(_result_of(node), "append"), [node.elt], [])
    return _comprehension(compiler, node, compiler.builder.list([]), ast.Expr(append))


def keyed(compiler: PythonCompiler, node: ast.DictComp) -> Value:
    entry = ast.Dict([node.key], [node.value])  # An assignment would evaluate the key last.
    update = ast.Call(ast.Attribute(_result_of(node), "update"), [entry], [])
    return _comprehension(compiler, node, compiler.builder.dict([], []), ast.Expr(update))


def search(compiler: PythonCompiler, node: ast.GeneratorExp, stop_at: bool) -> Value:
    """`any` or `all` of a generator, which stops at the first item that settles it."""
    settle = ast.Assign([_result_of(node, ast.Store())], ast.Constant(stop_at))
    test = node.elt if stop_at else ast.UnaryOp(ast.Not(), node.elt)
    step = ast.If(test, [settle, ast.Break()], [])
    return _comprehension(compiler, node, compiler.builder.constant(not stop_at), step)


def total(compiler: PythonCompiler, node: ast.GeneratorExp, start: ast.expr | None = None) -> Value:
    running = ast.BinOp(_result_of(node), ast.Add(), node.elt)
    step = ast.Assign([_result_of(node, ast.Store())], running)
    return _comprehension(
        compiler, node, compiler.expression(start) if start else compiler.builder.constant(0), step
    )


def first_of(
    compiler: PythonCompiler, node: ast.GeneratorExp, default: ast.expr | None = None
) -> Value:
    """`next` of a generator expression."""
    settle = ast.Assign([_result_of(node, ast.Store())], node.elt)
    step = ast.If(ast.Constant(True), [settle, ast.Break()], [])
    if default:
        return _comprehension(compiler, node, compiler.expression(default), step)
    exhausted = ast.Raise(ast.Constant(StopIteration))  # type: ignore[arg-type]
    return _comprehension(compiler, node, compiler.builder.uninitialized(), step, exhausted)


def _comprehension(
    compiler: PythonCompiler,
    node: Comprehension,
    initial: Value,
    step: ast.stmt,
    *otherwise: ast.stmt,
) -> Value:
    builder, scope = compiler.builder, compiler.scope
    if node not in compiler.dialect.loops:
        for clause in reversed(node.generators):
            for test in reversed(clause.ifs):
                step = ast.If(test, [step], [])
            step = ast.For(clause.target, clause.iter, [step], list(otherwise))
        compiler.dialect.loops[node] = ast.fix_missing_locations(ast.copy_location(step, node))
    targets = {name for name, _ in syntax.bindings(c.target for c in node.generators)}
    closures = [inner for inner in ast.walk(node) if isinstance(inner, ast.Lambda)]
    captured = {name for closure in closures for name in syntax.free_names(closure)}
    outer_variables, outer_cells = dict(scope.variables), dict(scope.cells)
    for name in sorted(targets & (captured | outer_cells.keys())):
        visible = scope.holds(name)
        cell = scope.cell_of(name) if visible else builder.list([])
        scope.cells[name] = (
            builder.operator("aten::list", cell) if cell else builder.list([scope.read(name)])
        )
    result = _result_of(node).id
    scope.variables[result] = initial
    compiler.statement(compiler.dialect.loops[node])
    for name in targets:
        scope.forget(name)
        scope.restore(name, outer_variables)
    scope.cells = outer_cells
    return scope.variables.pop(result)


def _result_of(node: ast.expr, context: ast.expr_context | None = None) -> ast.Name:
    """A variable that no program can name, for what a comprehension is building."""
    return ast.Name(f"items.{node.lineno}.{node.col_offset}", context or ast.Load())
