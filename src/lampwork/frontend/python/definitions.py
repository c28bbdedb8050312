"""Whole functions: parameters, lambdas, and the variables that nested functions capture."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from functools import partial
from inspect import Signature
from typing import TYPE_CHECKING

from lampwork.frontend.lowering import syntax
from lampwork.frontend.lowering.builder import UNKNOWN
from lampwork.frontend.lowering.function import Default, Function, captured_at
from lampwork.frontend.lowering.result_types import annotated_type
from lampwork.frontend.lowering.statements import finish
from lampwork.frontend.python.exceptions import names_that_outlive_errors
from lampwork.frontend.python.list_idioms import changed_as_lists
from lampwork.frontend.python.names import is_local, read_name
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, BOOL, FLOAT, TENSOR
from lampwork.ops.builtins.objects import new_bound_class

if TYPE_CHECKING:
    from lampwork.frontend.python.dialect import PythonCompiler

_TYPE_COMMENT = re.compile(r"#\s*type:\s*(\(.*\))\s*->")


def lower_definition(
    compiler: PythonCompiler, definition: syntax.Definition, body: list[ast.stmt]
) -> None:
    builder = compiler.builder
    dialect = compiler.dialect
    dialect.locals = syntax.local_names(definition)
    compiler.scope.globals = syntax.global_names(definition)
    if not dialect.is_torchs:
        dialect.changed_as_lists = changed_as_lists(definition)
    if recursive := syntax.recursive_closure(definition):
        with compiler.at(recursive):
            builder.refuse("a nested function cannot be recursive", "Define it outside.")
    with compiler.at(definition):
        for name in sorted(syntax.shared_names(definition) | names_that_outlive_errors(definition)):
            compiler.scope.cells[name] = builder.list([])
        _add_parameters(compiler, definition)
        finish(compiler, body)


def _add_parameters(compiler: PythonCompiler, definition: syntax.Definition) -> None:
    builder = compiler.builder
    assumed, parameters = builder.graph.assumptions, syntax.parameters_of(definition)
    comments = _type_comment(compiler, definition)[::-1]
    declared = dict(zip(parameters[::-1], comments, strict=False))
    is_method = (
        compiler.dialect.class_name and definition.args.args[:1] and not compiler.dialect.is_nested
    )
    for position, parameter in enumerate(parameters):
        annotation = parameter.annotation or declared.get(parameter)
        is_variadic = parameter in (definition.args.vararg, definition.args.kwarg)
        is_receiver = position == 0 and (parameter.arg in ("self", "cls") or is_method)
        type = annotated_type(annotation) if annotation or is_receiver else TENSOR
        type = type if assumed.believes_annotations and not is_variadic else ANY
        value = builder.graph.add_input(type, parameter.arg)
        # A flag is often given an int or None, and a float a tensor.
        if not annotation or type in (BOOL, FLOAT, ANY):
            builder.guess(value)
        else:
            assumed.annotations[len(builder.graph.inputs) - 1] = type
        compiler.dialect.bind(compiler, parameter.arg, value)


def _type_comment(compiler: PythonCompiler, definition: syntax.Definition) -> Sequence[ast.expr]:
    if compiler.text is None or isinstance(definition, ast.Lambda):
        return []
    header = "".join(compiler.text.lines[definition.lineno - 1 : definition.body[0].lineno - 1])
    found = _TYPE_COMMENT.search(header)
    try:
        parsed = ast.parse(f"{found[1]} -> None", mode="func_type") if found else None
    except SyntaxError:
        return []
    return parsed.argtypes if parsed else []


def define(compiler: PythonCompiler, node: ast.FunctionDef) -> None:
    value = closure(compiler, node)
    for decorator in reversed(node.decorator_list):
        value = compiler.builder.call_method(compiler.expression(decorator), "__call__", value)
    compiler.dialect.bind(compiler, node.name, value)


def closure(compiler: PythonCompiler, definition: syntax.Definition) -> Value:
    """Captured variables become leading inputs. Default values are carried after them."""
    builder = compiler.builder
    if hasattr(definition, "is_generators") and any(syntax.bindings(syntax.body_of(definition))):
        builder.refuse("`:=` is not supported in this generator expression", "Write a loop.")
    names = [name for name in syntax.free_names(definition) if is_local(compiler, name)]
    shared = {name: cell for name in names if (cell := compiler.scope.cell_of(name))}
    values = {name: shared.get(name) or read_name(compiler, name) for name in names}
    fixed = {n: builder.known(v) for n, v in values.items() if builder.known(v) is not UNKNOWN}
    passed = {name: value for name, value in values.items() if name not in fixed}
    captured = list(passed.values())
    signature = _signature(compiler, definition, captured)

    def build(graph: Graph) -> None:
        inner = compiler.dialect.nested(graph, compiler.text)
        inner.scope.captured = set(names)
        for name, value in passed.items():
            parameter = graph.add_input(ANY if name in shared else value.type, name)
            holder = inner.scope.cells if name in shared else inner.scope.variables
            holder[name] = inner.builder.guess(parameter)
        for name, known in fixed.items():
            inner.scope.variables[name] = inner.builder.constant(known)
        lower_definition(inner, definition, syntax.body_of(definition))

    function = Function(getattr(definition, "name", "<lambda>"), signature, build)
    function.captured = len(passed)
    function.compile()
    cls = builder.constant(new_bound_class("closure", function))
    return builder.emit(Kind.NAMED_TUPLE, cls, *captured, fresh=True)


def _signature(
    compiler: PythonCompiler, definition: syntax.Definition, captured: list[Value]
) -> Signature:
    def default(expression: ast.expr) -> Default:
        captured.append(compiler.expression(expression))
        return Default(partial(captured_at, len(captured) - 1))

    return syntax.signature_of(definition, default)
