"""The statements that Python has and archives lack."""

from __future__ import annotations

import ast
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch

from lampwork.frontend.lowering import statements
from lampwork.frontend.lowering.compiler import Entered
from lampwork.frontend.lowering.expressions import condition
from lampwork.frontend.python import exceptions
from lampwork.frontend.python.calls import call_python
from lampwork.frontend.python.definitions import define
from lampwork.frontend.python.names import callee_of, imported, read_name
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import BOOL

if TYPE_CHECKING:
    from lampwork.frontend.python.dialect import PythonCompiler


def lower(compiler: PythonCompiler, node: ast.stmt) -> None:
    builder, scope = compiler.builder, compiler.scope
    match node:
        case ast.Raise():
            exceptions.raise_statement(compiler, node)
        case ast.Try():
            exceptions.try_statement(compiler, node)
        case ast.Global():
            pass
        case ast.Assert(test, message):
            fail = partial(exceptions.raise_with_message, compiler, AssertionError, message)
            scope.branch(condition(compiler, test), lambda: None, fail)
        case ast.Delete(targets):
            for target in targets:
                _delete(compiler, target)
        case ast.Import(aliases):
            for alias in aliases:
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                imported(compiler, alias.name)
                compiler.dialect.bind(compiler, alias.asname or name, imported(compiler, name))
        case ast.ImportFrom(module, aliases, level):
            for alias in aliases:
                found = imported(compiler, "." * level + (module or ""), alias.name)
                compiler.dialect.bind(compiler, alias.asname or alias.name, found)
        case ast.FunctionDef():
            define(compiler, node)
        case ast.Nonlocal(names):
            if not all(name in scope.cells for name in names):
                builder.refuse("`nonlocal` cannot reach outside the compiled function")
        case _:
            statements.lower(compiler, node)


def _delete(compiler: PythonCompiler, target: ast.expr) -> None:
    builder, scope = compiler.builder, compiler.scope
    match target:
        case ast.Name(name) if name not in scope.globals:
            read_name(compiler, name)
            if name in scope.cells:
                builder.operator("aten::Delete", scope.cells[name], builder.constant(0))
            scope.forget(name)
        case ast.Subscript(container, index):
            builder.operator(
                "aten::Delete", compiler.expression(container), compiler.expression(index)
            )
        case ast.Attribute(owner, name):
            named = builder.constant(compiler.dialect.mangled(name))
            call_python(builder, delattr, [compiler.expression(owner), named])
        case _:
            compiler.unsupported(target)


def enter(compiler: PythonCompiler, manager: ast.expr) -> Entered:
    builder = compiler.builder
    mode = None
    match manager, callee_of(compiler, manager):
        case ast.Call(args=[]), torch.no_grad | torch.enable_grad as callee:
            mode = builder.constant(callee is torch.enable_grad)
        case ast.Call(args=[flag]), torch.set_grad_enabled:
            mode = condition(compiler, flag)
    if mode is None:
        return _enter_object(compiler, compiler.expression(manager))
    previous = builder.operator("aten::is_grad_enabled")
    builder.operator("aten::set_grad_enabled", mode)
    return builder.constant(None), partial(builder.operator, "aten::set_grad_enabled", previous)


def _enter_object(compiler: PythonCompiler, manager: Value) -> Entered:
    """A `nullcontext` is not entered, so that no `__exit__` has to see the errors of its block."""
    builder, scope = compiler.builder, compiler.scope
    is_null = builder.emit(Kind.HAS_TYPE, manager, builder.constant(nullcontext), type=BOOL)
    value = scope.choose(
        is_null,
        lambda: builder.get_attribute(manager, "enter_result"),
        lambda: builder.call_method(manager, "__enter__"),
    )
    end = partial(builder.call_method, manager, "__exit__", *[builder.constant(None)] * 3)
    return value, partial(scope.branch, is_null, lambda: None, end)
