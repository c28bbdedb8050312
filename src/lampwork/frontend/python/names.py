"""What a Python function's free names stand for: constants, or reads at each call."""

from __future__ import annotations

import ast
import builtins
import importlib
import inspect
from dataclasses import dataclass
from enum import EnumType
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from lampwork.frontend.constants import is_definition, is_identified, is_immutable
from lampwork.frontend.lowering.builder import UNKNOWN
from lampwork.frontend.lowering.expressions import Text
from lampwork.frontend.lowering.function import Compiled, Function
from lampwork.frontend.python.iteration import Iterating
from lampwork.frontend.python.source import Globals, Origin, function_origin, home_of, note_fixed
from lampwork.hosts.torch.constants import constant_form
from lampwork.ir.graph import Graph, Value
from lampwork.ir.types import ANY, TENSOR, Type, type_of_constant

_CONSTANT_PACKAGES = ("torch", "math", "numpy", "sys", "string")


@dataclass(frozen=True, slots=True)
class Scope:
    """Where a function's free names are found. Functions nested in it share it."""

    python: FunctionType
    compiled: Function
    globals: Globals


class Names(Iterating):
    def __init__(self, graph: Graph, text: Text | None, scope: Scope) -> None:
        super().__init__(graph, text)
        self.scope = scope
        # A library's function that cannot be compiled whole is run in Python instead.
        self.defers_refusals = self.is_users = function_origin(scope.python) is Origin.USER

    def outer_name(self, name: str) -> Value:
        python = self.scope.python
        cells = dict(zip(python.__code__.co_freevars, python.__closure__ or (), strict=True))
        holder: Any = cells.get(name) or self.scope.globals
        attribute = "cell_contents" if name in cells else name
        try:
            value = holder.cell_contents if name in cells else python.__globals__[name]
        except (KeyError, ValueError):
            if name == python.__name__:  # A decorator runs before the name is bound.
                return self.constant(self.scope.compiled)
            if name in cells or not hasattr(builtins, name):
                self.refuse(f"name `{name}` is not defined", "Define it before compiling.")
            return self.constant(getattr(builtins, name))
        is_torchs = home_of(python).startswith("torch.")
        return self._stored(holder, attribute, value, never_changes=is_torchs)

    def _stored(self, holder: object, name: str, value: object, never_changes: bool) -> Value:
        if isinstance(value, Compiled) and isinstance(
            vars(value).get("_lampwork_target"), Function
        ):
            return self.constant(value._lampwork_target)
        if is_definition(value) or (never_changes and is_immutable(value)):
            if not self.is_users:
                note_fixed(holder, name, value)
            return self.constant(constant_form(value))
        read = self.guess(self.get_attribute(self.constant(holder), name))
        read.type = type_of_example(value)
        return read

    def static_member(self, owner: Any, name: str) -> Value:
        try:
            value = getattr(owner, name)
        except AttributeError:
            title = getattr(owner, "__name__", repr(owner))
            if isinstance(owner, ModuleType) and title.startswith("torch"):
                self.refuse(f"unknown operator `{title}.{name}`", "Check its name and namespace.")
            self.refuse(f"`{title}` has no attribute `{name}`")
        if isinstance(value, MethodType) and is_identified(value.__self__):
            return self.constant(value)
        # The settings in `torch.backends` are properties of subclasses of the module type.
        package = owner.__name__.partition(".")[0] if type(owner) is ModuleType else ""
        never_changes = package in _CONSTANT_PACKAGES or isinstance(owner, EnumType)
        return self._stored(owner, name, value, never_changes)

    def imported(self, name: str) -> ModuleType:
        try:
            return importlib.import_module(name, self.scope.python.__globals__.get("__package__"))
        except ImportError as error:
            self.refuse(str(error))

    def callee_of(self, node: ast.expr) -> object:
        """What a call calls, where a name or a module's attribute says so. It emits no effect."""

        def resolve(node: ast.expr) -> object:
            match node:
                case ast.Constant() | ast.Name():
                    return self.known(self.expression(node))
                case ast.Attribute(owner, name) if inspect.ismodule(module := resolve(owner)):
                    return getattr(module, name, UNKNOWN)
            return UNKNOWN

        return resolve(node.func) if isinstance(node, ast.Call) else UNKNOWN


def type_of_example(value: object) -> Type:
    if isinstance(value, torch.Tensor):
        return TENSOR
    return type_of_constant(value) if type(value) in (bool, int, float, str) else ANY
