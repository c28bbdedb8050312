"""What a Python function's names stand for: variables, constants, or reads at each call."""

from __future__ import annotations

import ast
import builtins
import importlib
import inspect
from enum import EnumType
from types import MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import torch

from lampwork.frontend.constants import is_definition, is_identified, is_immutable
from lampwork.frontend.lowering.builder import UNKNOWN
from lampwork.frontend.lowering.function import Compiled, Function
from lampwork.frontend.python.source import home_of, note_fixed
from lampwork.hosts.torch.constants import constant_form
from lampwork.ir.graph import Value
from lampwork.ir.types import ANY, TENSOR, Type, type_of_constant

if TYPE_CHECKING:
    from lampwork.frontend.python.dialect import PythonCompiler

_CONSTANT_PACKAGES = ("torch", "math", "numpy", "sys", "string")


def is_local(compiler: PythonCompiler, name: str) -> bool:
    return compiler.scope.holds(name) or name in compiler.dialect.locals


def read_name(compiler: PythonCompiler, name: str) -> Value:
    scope = compiler.scope
    if scope.holds(name):
        return scope.read(name)
    if name in compiler.dialect.locals:
        return scope.raise_unbound(name)
    return outer_name(compiler, name)


def outer_name(compiler: PythonCompiler, name: str) -> Value:
    builder = compiler.builder
    python = compiler.dialect.python
    cells = dict(zip(python.__code__.co_freevars, python.__closure__ or (), strict=True))
    holder: Any = cells.get(name) or compiler.dialect.globals
    attribute = "cell_contents" if name in cells else name
    try:
        value = holder.cell_contents if name in cells else python.__globals__[name]
    except (KeyError, ValueError):
        if name == python.__name__:  # A decorator runs before the name is bound.
            return builder.constant(compiler.dialect.compiled)
        if name in cells or not hasattr(builtins, name):
            builder.refuse(f"name `{name}` is not defined", "Define it before compiling.")
        return builder.constant(getattr(builtins, name))
    is_torchs = home_of(python).startswith("torch.")
    return _stored(compiler, holder, attribute, value, never_changes=is_torchs)


def _stored(
    compiler: PythonCompiler, holder: object, name: str, value: object, never_changes: bool
) -> Value:
    builder = compiler.builder
    if isinstance(value, Compiled) and isinstance(vars(value).get("_lampwork_target"), Function):
        return builder.constant(value._lampwork_target)
    if is_definition(value) or (never_changes and is_immutable(value)):
        if not compiler.dialect.is_users:
            note_fixed(holder, name, value)
        return builder.constant(constant_form(value))
    read = builder.guess(builder.get_attribute(builder.constant(holder), name))
    read.type = type_of_example(value)
    return read


def static_member(compiler: PythonCompiler, owner: Any, name: str) -> Value:
    builder = compiler.builder
    try:
        value = getattr(owner, name)
    except AttributeError:
        title = getattr(owner, "__name__", repr(owner))
        if isinstance(owner, ModuleType) and title.startswith("torch"):
            builder.refuse(f"unknown operator `{title}.{name}`", "Check its name and namespace.")
        builder.refuse(f"`{title}` has no attribute `{name}`")
    if isinstance(value, MethodType) and is_identified(value.__self__):
        return builder.constant(value)
    # The settings in `torch.backends` are properties of subclasses of the module type.
    package = owner.__name__.partition(".")[0] if type(owner) is ModuleType else ""
    never_changes = package in _CONSTANT_PACKAGES or isinstance(owner, EnumType)
    return _stored(compiler, owner, name, value, never_changes)


def imported(compiler: PythonCompiler, name: str) -> ModuleType:
    try:
        return importlib.import_module(name, compiler.dialect.python.__globals__.get("__package__"))
    except ImportError as error:
        compiler.builder.refuse(str(error))


def callee_of(compiler: PythonCompiler, node: ast.expr) -> object:
    """What a call calls, where a name or a module's attribute says so. It emits no effect."""

    def resolve(node: ast.expr) -> object:
        match node:
            case ast.Constant() | ast.Name():
                return compiler.builder.known(compiler.expression(node))
            case ast.Attribute(owner, name) if inspect.ismodule(module := resolve(owner)):
                return getattr(module, name, UNKNOWN)
        return UNKNOWN

    return resolve(node.func) if isinstance(node, ast.Call) else UNKNOWN


def type_of_example(value: object) -> Type:
    if isinstance(value, torch.Tensor):
        return TENSOR
    return type_of_constant(value) if type(value) in (bool, int, float, str) else ANY
