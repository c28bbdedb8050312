"""Calls as they are written: of methods, of values, and with `*` and `**`."""

from __future__ import annotations

import ast
import typing
from collections.abc import Sequence
from types import FunctionType
from typing import TYPE_CHECKING

import torch

from lampwork.frontend.constants import is_identified
from lampwork.frontend.lowering.builder import UNKNOWN, Keywords
from lampwork.frontend.lowering.expressions import spread
from lampwork.frontend.lowering.function import Function
from lampwork.frontend.lowering.result_types import annotated_type, name_of
from lampwork.frontend.python import members, prelude, prelude_attention, prelude_modules
from lampwork.frontend.python.attributes import member, owner_and_name, seems_tensor
from lampwork.frontend.python.calls import call_known
from lampwork.frontend.python.comprehensions import first_of, search, total
from lampwork.frontend.python.names import callee_of
from lampwork.frontend.python.queries import query
from lampwork.frontend.python.source import home_of
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, TENSOR
from lampwork.ops.builtins.objects import SPELLED_AS_ATTRIBUTE, Bound

if TYPE_CHECKING:
    from lampwork.frontend.python.dialect import PythonCompiler

# These refuse to run when scripted, for reasons that are TorchScript's alone.
_EAGER_ONLY = (torch.nn.functional.triplet_margin_with_distance_loss,)


def call(compiler: PythonCompiler, node: ast.Call) -> Value:
    builder = compiler.builder
    if not isinstance(node.func, ast.Attribute):
        return _call_value(compiler, compiler.expression(node.func), node)
    if node.func.attr == "wait" and callee_of(compiler, node.func.value) is torch.jit.fork:
        return compiler.expression(node.func.value)
    receiver, name = owner_and_name(compiler, node.func)
    if is_identified(builder.known(receiver)):
        with compiler.at(node.func):
            callee = member(compiler, receiver, name)
        return _call_value(compiler, callee, node)
    args, named = _arguments(compiler, node)
    if isinstance(args, Value) or isinstance(named, Value):
        return _apply(compiler, builder.bound_method(receiver, name), args, named)
    return _call_method(compiler, receiver, name, args, named)


def method_call(compiler: PythonCompiler, receiver: Value, name: str) -> Value:
    builder = compiler.builder
    if is_identified(builder.known(receiver)):
        return builder.call_method(member(compiler, receiver, name), "__call__")
    return _call_method(compiler, receiver, name, [], {})


def _call_method(
    compiler: PythonCompiler, receiver: Value, name: str, args: Sequence[Value], named: Keywords
) -> Value:
    builder = compiler.builder
    if name in members.CONTAINER_METHODS.get(name_of(receiver.type), ()) and "key" not in named:
        return members.container_method(builder, receiver, name, args, named)
    if name == "modules" and home_of(compiler.dialect.python) == "torch.nn.modules.transformer":
        return call_known(builder, prelude_attention.descendants, [receiver])
    maker = receiver.node
    if name == "tolist" and maker.kind == "aten::arange" and not (receiver.name or maker.keywords):
        return call_known(builder, prelude.counted, [receiver, *maker.inputs])
    if name == "wait" and not args and not named:
        return call_known(builder, prelude.waited, [receiver, builder.constant("wait")])
    if builder.is_sure(receiver, TENSOR) and name.isidentifier():
        if not hasattr(torch.Tensor, name) and builder.refuses_mistakes:
            message = f"unknown operator: a tensor has no method `{name}`"
            return builder.mistake(message, AttributeError, "Check its name.")
        if not members.is_operator_method(name):
            method = getattr(torch.Tensor, name, None)
            if isinstance(method, FunctionType) or name == "new_tensor":
                return call_known(builder, method, [receiver, *args], named)
    elif name in ("split", "values", "sort", "count") and not _is_count(args, named):
        return builder.call_method(receiver, name, *args, named=named)
    # A graph does not tell `.size()` from `.shape`, which matters for what is no tensor.
    may_be = seems_tensor if f"aten::{name}" in SPELLED_AS_ATTRIBUTE else _may_be_tensor
    if may_be(receiver) and members.is_operator_method(name):
        return members.tensor_method(builder, receiver, name, args, named)
    return builder.call_method(receiver, name, *args, named=named)


def _call_value(compiler: PythonCompiler, callee: Value, node: ast.Call) -> Value:
    builder = compiler.builder
    known = builder.known(callee)
    if special := _special_form(compiler, known, node):
        return special
    args, named = _arguments(compiler, node)
    if isinstance(args, Value) or isinstance(named, Value):
        return _apply(compiler, callee, args, named)
    if known is not UNKNOWN:
        return call_known(builder, known, args, named)
    if callee.node.kind == Kind.NAMED_TUPLE:
        cls, *captured = callee.node.inputs
        if issubclass(builder.known(cls), Bound) and builder.known(cls).how == "closure":
            closure: Function = builder.known(cls).detail
            return closure.call(builder, args, named, captured)
    return builder.call_method(callee, "__call__", *args, named=named)


def _special_form(compiler: PythonCompiler, callee: object, node: ast.Call) -> Value | None:
    """Calls that depend on how their arguments are written."""
    builder = compiler.builder
    match node.args:
        case [annotation, value] if callee is torch.jit.annotate or callee is typing.cast:
            return builder.annotate(compiler.expression(value), annotated_type(annotation))
        case [ast.GeneratorExp(generators=[_]) as items] if callee is any or callee is all:
            return search(compiler, items, stop_at=callee is any)
        case [ast.GeneratorExp() | ast.ListComp() as items] if callee is list:
            return compiler.expression(items)
        case [ast.GeneratorExp() as items, *rest] if callee is next and len(rest) < 2:
            return first_of(compiler, items, *rest)
        case [ast.GeneratorExp() as items, *rest] if callee is sum and len(rest) < 2:
            return None if node.keywords else total(compiler, items, *rest)
        case [ast.Call(ast.Attribute(owner, "parameters" | "buffers" as name), [], []), *rest] if (
            callee is next and callee_of(compiler, owner) is not super
        ):
            operands = compiler.expression(owner), builder.constant(name)
            default = map(compiler.expression, rest)
            first = query(builder, prelude_modules.first_member, [*operands, *default])
            first.node.attributes["saved_call"] = prelude_modules.first_member_in_file
            return first
        case [] if callee is torch.jit.is_scripting and _is_eager_only(compiler):
            return compiler.scope.false
        case _ if callee is super:
            builder.refuse("`super()` must be followed by the name of a member")
        case _ if any(callee is reflective for reflective in (locals, globals, eval, exec)):
            builder.refuse("compiled code has no variables that Python could look at")
    return None


def _is_eager_only(compiler: PythonCompiler) -> bool:
    python = compiler.dialect.python
    return home_of(python) == "torch.nn.utils.parametrize" or python in _EAGER_ONLY


def _arguments(
    compiler: PythonCompiler, node: ast.Call
) -> tuple[Sequence[Value] | Value, Keywords | Value]:
    """Each of the two is one value where `*` or `**` leaves its length open."""
    builder = compiler.builder
    args = spread(compiler, node.args)
    pairs = [(keyword.arg, compiler.expression(keyword.value)) for keyword in node.keywords]
    if all(name for name, _ in pairs):
        return args, {name: value for name, value in pairs if name}
    merged = builder.dict([], [])
    for name, value in pairs:
        more = builder.keyword_dict({name: value}) if name else value
        merged = builder.emit(Kind.MERGE_KEYWORDS, merged, more)
    return args, merged


def _apply(
    compiler: PythonCompiler, callee: Value, args: Sequence[Value] | Value, named: Keywords | Value
) -> Value:
    builder = compiler.builder
    args = args if isinstance(args, Value) else builder.tuple(args)
    named = named if isinstance(named, Value) else builder.keyword_dict(named)
    return builder.call_method(builder.emit(Kind.APPLY, callee, args, named), "__call__")


def _may_be_tensor(value: Value) -> bool:
    if value.type != ANY:
        return seems_tensor(value)
    node = value.node
    is_call = node.kind == Kind.CALL_METHOD and not node.attributes["name"].startswith("__g")
    return is_call or (node.kind.startswith("aten::") and node.kind != "aten::__getitem__")


def _is_count(args: Sequence[Value], named: Keywords) -> bool:
    """Whether the arguments are a tensor method's, where a str, list or dict has one so named."""
    return "dim" in named or (bool(args) and name_of(args[0].type) in ("int", "List"))
