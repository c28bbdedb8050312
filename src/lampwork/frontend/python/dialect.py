"""The Python dialect: names, attributes and calls as CPython would resolve them."""

from __future__ import annotations

import ast
import builtins
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FunctionType, GenericAlias, UnionType

import torch

from lampwork.frontend.lowering import expressions, syntax
from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.lowering.compiler import Compiler, Entered, Text
from lampwork.frontend.lowering.function import Function
from lampwork.frontend.lowering.iterations import Iteration
from lampwork.frontend.lowering.statements import assign
from lampwork.frontend.python import (
    attributes,
    call_syntax,
    comprehensions,
    definitions,
    iteration,
    list_idioms,
    members,
    names,
    statements,
)
from lampwork.frontend.python.desugaring import desugar
from lampwork.frontend.python.laziness import settle_laziness
from lampwork.frontend.python.source import globals_of, is_torchs
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ops.builtins.equality import CODES


class PythonBuilder(Builder):
    def tensor_operator(self, kind: str, args: Sequence[Value], named: Keywords) -> Value:
        type = members.operator_type(self, kind, args, named)
        return self.emit(kind, *args, named=named, type=type)


class Python:
    """The dialect, with what it knows of the function that is being lowered."""

    def __init__(self, python: FunctionType, compiled: Function, is_entry: bool) -> None:
        """An entry is what the user asked to compile. Any other function may run in Python."""
        # Where free names are found. A nested function has those of the outermost one.
        self.python, self.compiled, self.globals = python, compiled, globals_of(python.__globals__)
        self.is_entry = is_entry
        self.is_torchs = is_torchs(python)
        self.is_nested = False
        self.locals: set[str] = set()
        self.loops: dict[ast.AST, ast.stmt] = {}  # What each comprehension was rewritten to.
        self.handling: list[Value] = []  # The error of each open `except`.
        self.changed_as_lists: set[str] = set()
        self.is_script_only = False  # Eager never runs the lines that are being lowered.

    def compiler(self, graph: Graph, text: Text | None) -> PythonCompiler:
        compiler = Compiler(PythonBuilder(graph), self, text)
        compiler.scope.defers_refusals = compiler.builder.refuses_mistakes = self.is_entry
        compiler.builder.compares_as_python = True
        return compiler

    def nested(self, graph: Graph, text: Text | None) -> PythonCompiler:
        inner = Python(self.python, self.compiled, self.is_entry)
        inner.is_nested = True
        return inner.compiler(graph, text)

    @property
    def class_name(self) -> str:
        owner = [*self.python.__code__.co_qualname.split(".")[-2:-1], ""][0]
        return "" if owner == "<locals>" else owner

    def mangled(self, name: str) -> str:
        is_private = name.startswith("__") and not name.endswith("__") and self.class_name
        return f"_{self.class_name.lstrip('_')}{name}" if is_private else name

    def expression(self, compiler: PythonCompiler, node: ast.expr) -> Value:
        match node:
            case ast.Name(name):
                return names.read_name(compiler, name)
            case ast.Attribute():
                return attributes.member(compiler, *attributes.owner_and_name(compiler, node))
            case ast.Subscript(container, index):
                return attributes.item(compiler, *map(compiler.expression, (container, index)))
            case ast.Call():
                return call_syntax.call(compiler, node)
            case ast.NamedExpr(target, value):
                assign(compiler, target, result := compiler.expression(value))
                return result
            case ast.Lambda():
                return definitions.closure(compiler, node)
            case ast.ListComp() | ast.GeneratorExp():
                return comprehensions.listed(compiler, node)
            case ast.DictComp():
                return comprehensions.keyed(compiler, node)
        return expressions.lower(compiler, node)

    def statement(self, compiler: PythonCompiler, node: ast.stmt) -> None:
        statements.lower(compiler, node)

    def operator(self, compiler: PythonCompiler, kind: str, left: Value, right: Value) -> Value:
        first, second = map(compiler.builder.known, (left, right))
        if kind == "aten::__or__" and _is_type(first) and (second is None or _is_type(second)):
            return compiler.builder.constant(first | second)
        if kind in ("aten::eq", "aten::ne") and _is_code_and_number(compiler, left, right):
            return compiler.builder.constant(kind == "aten::ne")
        operands = list_idioms.as_operands(compiler, kind, left, right)
        return compiler.builder.operator(kind, *operands)

    def bind(self, compiler: PythonCompiler, name: str, value: Value) -> None:
        builder = compiler.builder
        if name in compiler.scope.globals:
            builder.node(Kind.SET_ATTR, builder.constant(self.globals), value, name=name)
        else:
            compiler.scope.write(name, list_idioms.as_stored(compiler, name, value))

    def member(self, compiler: PythonCompiler, owner: Value, name: str) -> Value:
        return attributes.member(compiler, owner, name)

    def set_member(self, compiler: PythonCompiler, owner: Value, name: str, value: Value) -> None:
        compiler.builder.node(Kind.SET_ATTR, owner, value, name=self.mangled(name))

    def iteration(self, compiler: PythonCompiler, node: ast.expr) -> Iteration:
        return iteration.iteration(compiler, node)

    def enter(self, compiler: PythonCompiler, manager: ast.expr) -> Entered:
        return statements.enter(compiler, manager)

    @contextmanager
    def under(self, compiler: PythonCompiler, test: ast.expr, outcome: bool) -> Iterator[None]:
        outer = self.is_script_only
        is_never_taken = list_idioms.in_eager(compiler, test) is (not outcome)
        self.is_script_only |= is_never_taken and not self.is_torchs
        compared = compiler.builder.compares_as_python
        compiler.builder.compares_as_python = compared and not is_never_taken
        try:
            yield
        finally:
            self.is_script_only, compiler.builder.compares_as_python = outer, compared


PythonCompiler = Compiler[Python]


def _is_code_and_number(compiler: PythonCompiler, *operands: Value) -> bool:
    """A dtype or a layout is its number in TorchScript, and so in lines that only that runs."""
    builder = compiler.builder
    has_code = any(
        x.node.kind in (Kind.DTYPE, Kind.LAYOUT) or isinstance(builder.known(x), CODES)
        for x in operands
    )
    has_number = any(type(builder.known(x)) in (int, bool) for x in operands)
    return has_code and has_number and not compiler.dialect.is_script_only


def compile_function(
    graph: Graph,
    python: FunctionType,
    compiled: Function,
    definition: syntax.Definition,
    text: Text | None,
    grad_mode: bool | None,
    is_entry: bool,
) -> None:
    dialect = Python(python, compiled, is_entry)
    compiler = dialect.compiler(graph, text)
    resolve = partial(_free_value, python, _bound_names(definition))
    desugar(definition, resolve)
    settle_laziness(definition, resolve, dialect.is_torchs)
    body = syntax.body_of(definition)
    if grad_mode is not None:
        manager = ast.Constant(torch.enable_grad if grad_mode else torch.no_grad)
        wrapped = ast.With([ast.withitem(ast.Call(manager, [], []))], body)
        body = [ast.fix_missing_locations(ast.copy_location(wrapped, definition))]
    # These change the meaning of the whole function, wherever they stand.
    if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in syntax.own_nodes(body)):
        compiler.scope.defers_refusals = False
    definitions.lower_definition(compiler, definition, body)
    if dialect.is_torchs and "handle_torch_function" in python.__code__.co_names:
        graph.overridable = python


def _bound_names(definition: syntax.Definition) -> set[str]:
    inner = (node for node in ast.walk(definition) if isinstance(node, syntax.Definition))
    return {name for node in inner for name in syntax.local_names(node)}


def _free_value(python: FunctionType, bound: set[str], node: ast.expr) -> object:
    """What a name from outside the function stands for, or an attribute of a Python module."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name) if name not in (*bound, *python.__code__.co_freevars):
            return python.__globals__.get(name, getattr(builtins, name, None))
        case ast.Attribute(owner, name):
            module = _free_value(python, bound, owner)
            return getattr(module, name, None) if inspect.ismodule(module) else None
    return None


def _is_type(value: object) -> bool:
    """Whether `|` makes a union of it."""
    return isinstance(value, type | GenericAlias | UnionType) or type(value).__module__ == "typing"
