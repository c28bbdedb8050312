"""Sizes and pieces used as the lists that they are in TorchScript, where eager has no answer.

In eager they are tuples. Adding one to a list or changing one raises there, so it can be allowed.
Comparing one with a list is false there, so that changes only in code that eager never runs.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from lampwork.frontend.lowering import syntax
from lampwork.frontend.lowering.builder import TUPLE_VIEWS
from lampwork.frontend.lowering.result_types import name_of
from lampwork.frontend.python import prelude
from lampwork.frontend.python.calls import call_known
from lampwork.frontend.python.names import callee_of
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind

if TYPE_CHECKING:
    from lampwork.frontend.python.dialect import PythonCompiler

_CHANGES = ("append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort")
_ADDITIONS = ("aten::add", "aten::add_")


def as_stored(compiler: PythonCompiler, name: str, value: Value) -> Value:
    is_listed = name in compiler.dialect.changed_as_lists and _is_tuple(value)
    return compiler.builder.emit("aten::list", value, type=value.type) if is_listed else value


def as_operands(compiler: PythonCompiler, kind: str, *args: Value) -> Sequence[Value]:
    builder = compiler.builder
    lists = [arg for arg in args if name_of(arg.type) == "List"]
    if compiler.dialect.is_script_only:
        mixes = bool(lists) and kind in (*_ADDITIONS, "aten::eq", "aten::ne")
    else:
        mixes = kind in _ADDITIONS and sorted(map(_is_tuple, lists)) == [False, True]
    return builder.unpack(call_known(builder, prelude.tuples_as_lists, args), 2) if mixes else args


def in_eager(compiler: PythonCompiler, test: ast.expr) -> bool | None:
    """What the test gives in eager, if that follows from its being eager."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            inner = in_eager(compiler, operand)
            return None if inner is None else not inner
        case ast.BoolOp(joiner, operands):
            decisive, parts = (
                isinstance(joiner, ast.Or),
                {*(in_eager(compiler, operand) for operand in operands)},
            )
            if decisive in parts:
                return decisive
            return None if None in parts else not decisive
        case ast.Call(args=[]):
            callee = callee_of(compiler, test)
            if callee is torch.jit.is_scripting or callee is torch.jit.is_tracing:
                return False
    return None


def _is_tuple(value: Value) -> bool:
    """Whether a value whose type says list is an operator's tuple, or a slice of one."""
    while value.node.kind == "aten::__getitem__" and value.node.inputs[1].node.kind == Kind.SLICE:
        value = value.node.inputs[0]
    return value.node.kind in TUPLE_VIEWS and "fresh" in value.node.attributes


def changed_as_lists(definition: syntax.Definition) -> set[str]:
    """The variables that are assigned once, apart from `+=`, and changed as no tuple can be."""
    body, changed = syntax.body_of(definition), set()
    assignments = Counter(name for name, _ in syntax.bindings(body))
    assignments.update(parameter.arg for parameter in syntax.parameters_of(definition))
    for node in syntax.own_nodes(body):
        match node:
            case ast.AugAssign(ast.Name(name)):
                assignments[name] -= 1
            case ast.Subscript(ast.Name(name), _, ast.Store() | ast.Del()):
                changed.add(name)
            case ast.Call(ast.Attribute(ast.Name(name), method)) if method in _CHANGES:
                changed.add(name)
    return {name for name in changed if assignments[name] == 1}
