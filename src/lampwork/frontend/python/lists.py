"""Sizes and pieces used as the lists that they are in TorchScript, where eager has no answer.

In eager they are tuples. Adding one to a list or changing one raises there, so it can be allowed.
Comparing one with a list is false there, so that changes only in code that eager never runs.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator, Set
from contextlib import contextmanager

import torch

from lampwork.frontend.lowering import scopes
from lampwork.frontend.lowering.builder import NO_KEYWORDS, TUPLE_VIEWS, Keywords
from lampwork.frontend.lowering.result_types import name_of
from lampwork.frontend.python import prelude
from lampwork.frontend.python.calls import call_known
from lampwork.frontend.python.names import Names
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind

_CHANGES = ("append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort")
_ADDITIONS = ("aten::add", "aten::add_")


class ListIdioms(Names):
    _is_script_only = False
    _changed: Set[str] = frozenset()

    def lower_definition(self, definition: scopes.Definition, body: list[ast.stmt]) -> None:
        if self.is_users:
            self._changed = _changed_as_lists(definition)
        super().lower_definition(definition, body)

    def write(self, name: str, value: Value) -> None:
        is_listed = name in self._changed and _is_tuple(value)
        super().write(name, self.emit("aten::list", value, type=value.type) if is_listed else value)

    def operator(self, kind: str, *args: Value, named: Keywords = NO_KEYWORDS) -> Value:
        lists = [arg for arg in args if name_of(arg.type) == "List"]
        if self._is_script_only:
            mixes = bool(lists) and kind in (*_ADDITIONS, "aten::eq", "aten::ne")
        else:
            mixes = kind in _ADDITIONS and sorted(map(_is_tuple, lists)) == [False, True]
        if mixes and len(args) == 2:
            args = (*self.unpack(call_known(self, prelude.tuples_as_lists, args), 2),)
        return super().operator(kind, *args, named=named)

    @contextmanager
    def under(self, test: ast.expr, outcome: bool) -> Iterator[None]:
        outer = self._is_script_only
        self._is_script_only |= self.is_users and self._in_eager(test) is (not outcome)
        try:
            yield
        finally:
            self._is_script_only = outer

    def _in_eager(self, test: ast.expr) -> bool | None:
        """What the test gives in eager, if that follows from its being eager."""
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                inner = self._in_eager(operand)
                return None if inner is None else not inner
            case ast.BoolOp(joiner, operands):
                decisive, parts = isinstance(joiner, ast.Or), {*map(self._in_eager, operands)}
                if decisive in parts:
                    return decisive
                return None if None in parts else not decisive
            case ast.Call(args=[]):
                callee = self.callee_of(test)
                if callee is torch.jit.is_scripting or callee is torch.jit.is_tracing:
                    return False
        return None


def _is_tuple(value: Value) -> bool:
    """Whether a value whose type says list is an operator's tuple, or a slice of one."""
    while value.node.kind == "aten::__getitem__" and value.node.inputs[1].node.kind == Kind.SLICE:
        value = value.node.inputs[0]
    return value.node.kind in TUPLE_VIEWS and "fresh" in value.node.attributes


def _changed_as_lists(definition: scopes.Definition) -> set[str]:
    """The variables that are assigned once, apart from `+=`, and changed as no tuple can be."""
    body, changed = scopes.body_of(definition), set()
    assignments = Counter(name for name, _ in scopes.bindings(body))
    assignments.update(parameter.arg for parameter in scopes.parameters_of(definition))
    for node in scopes.own_nodes(body):
        match node:
            case ast.AugAssign(ast.Name(name)):
                assignments[name] -= 1
            case ast.Subscript(ast.Name(name), _, ast.Store() | ast.Del()):
                changed.add(name)
            case ast.Call(ast.Attribute(ast.Name(name), method)) if method in _CHANGES:
                changed.add(name)
    return {name for name in changed if assignments[name] == 1}
