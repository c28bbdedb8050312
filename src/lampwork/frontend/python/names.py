"""What a Python function's names stand for: variables, constants, or reads at each call."""

from __future__ import annotations

import ast
import builtins
import importlib
import inspect
from enum import EnumType
from types import MethodType, ModuleType
from typing import TYPE_CHECKING

import torch

from lampwork.frontend.constants import is_definition, is_identified, is_immutable
from lampwork.frontend.lowering.builder import UNKNOWN
from lampwork.frontend.lowering.function import Compiled, Function
from lampwork.frontend.python.source import Origin, globals_of, origin_of
from lampwork.hosts.torch.constants import constant_form
from lampwork.ir.assumptions import ABSENT
from lampwork.ir.graph import Value
from lampwork.ir.types import ANY, TENSOR, Type, type_of_constant

if TYPE_CHECKING:
    from lampwork.frontend.python.dialect import PythonCompiler

_CONSTANT_MODULES = ("torch", "math", "numpy", "sys", "string")


def is_local(compiler: PythonCompiler, name: str) -> bool:
    return compiler.scope.holds(name) or name in compiler.dialect.locals


def read_name(compiler: PythonCompiler, name: str) -> Value:
    scope = compiler.scope
    if name in scope.globals:
        builder = compiler.builder
        return builder.guess(
            builder.get_attribute(builder.constant(compiler.dialect.globals), name)
        )
    if scope.holds(name):
        return scope.read(name)
    if name in compiler.dialect.locals:
        return scope.raise_unbound(name)
    return outer_name(compiler, name)


def outer_name(compiler: PythonCompiler, name: str) -> Value:
    builder, dialect = compiler.builder, compiler.dialect
    python = dialect.python
    cells = dict(zip(python.__code__.co_freevars, python.__closure__ or (), strict=True))
    holder, attribute = (cells[name], "cell_contents") if name in cells else (dialect.globals, name)
    try:
        value = cells[name].cell_contents if name in cells else python.__globals__[name]
    except (KeyError, ValueError):
        if name == python.__name__:  # A decorator runs before the name is bound.
            return builder.constant(dialect.compiled)
        is_builtin = name not in cells and hasattr(builtins, name)
        if name not in cells and not hasattr(holder, name):
            builder.assume(holder, name, ABSENT, is_guarded=not is_builtin)
        if is_builtin:
            return builder.constant(getattr(builtins, name))
        if name in cells and not builder.refuses_mistakes:
            builder.refuse(f"`{name}` has no value yet")
        message = f"name `{name}` is not defined"
        return builder.mistake(message, NameError, "Define it before compiling.")
    return _stored(compiler, holder, attribute, value, never_changes=dialect.is_torchs)


def _stored(
    compiler: PythonCompiler, holder: object, name: str, value: object, never_changes: bool
) -> Value:
    builder, fixed = compiler.builder, value
    if isinstance(value, Compiled) and isinstance(vars(value).get("_lampwork_target"), Function):
        fixed = value._lampwork_target
    if not (is_definition(fixed) or (never_changes and is_immutable(fixed))):
        read = builder.guess(builder.get_attribute(builder.constant(holder), name))
        read.type = type_of_example(value)
        return read
    if getattr(holder, name) is value:  # Or else each read makes a new one.
        builder.assume(holder, name, value, _may_be_replaced(compiler, holder, value))
    return builder.constant(constant_form(fixed))


def _may_be_replaced(compiler: PythonCompiler, holder: object, value: object) -> bool:
    """Whether each call should test it. Within torch, programs patch `torch.nn.functional`."""
    if isinstance(value, ModuleType):
        return origin_of(value.__name__) is Origin.USER
    if holder is torch.nn.functional:
        return True
    return not compiler.dialect.is_torchs and callable(value)


def static_member(compiler: PythonCompiler, owner: object, name: str) -> Value:
    builder = compiler.builder
    value = getattr(owner, name, ABSENT)
    if value is ABSENT:
        builder.assume(owner, name, ABSENT)
        title = getattr(owner, "__name__", repr(owner))
        if isinstance(owner, ModuleType) and title.partition(".")[0] == "torch":
            message = f"unknown operator `{title}.{name}`"
            return builder.mistake(message, AttributeError, "Check its name and namespace.")
        return builder.mistake(f"`{title}` has no attribute `{name}`", AttributeError)
    if isinstance(value, MethodType) and is_identified(value.__self__):
        builder.assume(owner, f"{name}.__func__", value.__func__)
        return builder.constant(value)
    # The settings in `torch.backends` are properties of subclasses of the module type.
    module = owner.__name__ if type(owner) is ModuleType else ""
    never_changes = module in _CONSTANT_MODULES or isinstance(owner, EnumType)
    if module and not never_changes and not is_definition(value) and name in vars(owner):
        owner = globals_of(vars(owner))  # As the module's own functions reach it, and assign it.
    return _stored(compiler, owner, name, value, never_changes)


def imported(compiler: PythonCompiler, name: str, member: str = "") -> Value:
    """A module, or what `from name import member` gives."""
    builder, package = compiler.builder, compiler.dialect.python.__globals__.get("__package__")
    try:
        module = importlib.import_module(name, package)
        if member and not hasattr(module, member):
            importlib.import_module(f"{module.__name__}.{member}")
    except ImportError as error:
        return builder.mistake(str(error), type(error))
    except Exception as error:  # Python must be the one to raise it, if it gets here.
        builder.refuse(f"importing `{name}` raises {error!r}")
    return static_member(compiler, module, member) if member else builder.constant(module)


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
