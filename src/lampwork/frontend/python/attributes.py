"""`owner.name` and `owner[index]`, where the source says something of the owner."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from lampwork.frontend.constants import is_definition, is_identified
from lampwork.frontend.lowering.builder import UNKNOWN
from lampwork.frontend.lowering.expressions import subscript
from lampwork.frontend.lowering.result_types import without_none
from lampwork.frontend.python import members, prelude
from lampwork.frontend.python.calls import call_known, call_python
from lampwork.frontend.python.names import callee_of, outer_name, read_name, static_member
from lampwork.frontend.python.source import home_of
from lampwork.ir.graph import Value
from lampwork.ir.types import TENSOR
from lampwork.ops.builtins.objects import SPELLED_AS_ATTRIBUTE

if TYPE_CHECKING:
    from lampwork.frontend.python.dialect import PythonCompiler


def member(compiler: PythonCompiler, owner: Value, name: str) -> Value:
    builder = compiler.builder
    name = compiler.dialect.mangled(name)
    known = builder.known(owner)
    if is_identified(known):
        return static_member(compiler, known, name)
    if name == "_flat_weights" and home_of(compiler.dialect.python) == "torch.nn.modules.rnn":
        return call_known(builder, prelude.flat_weights, [owner])
    if name in members.TENSOR_ATTRIBUTES:
        is_recoverable = name in SPELLED_AS_ATTRIBUTE.values() and seems_tensor(owner)
        if is_recoverable or builder.is_sure(owner, TENSOR):
            result = members.tensor_attribute(builder, owner, name)
            return builder.guess(result) if name == "data" and owner in builder.guesses else result
    return builder.get_attribute(owner, name)


def owner_and_name(compiler: PythonCompiler, node: ast.Attribute) -> tuple[Value, str]:
    """`super().name` is a member of `self`, whose name says where in its bases to look."""
    builder = compiler.builder
    name = compiler.dialect.mangled(node.attr)
    if not isinstance(node.value, ast.Call) or callee_of(compiler, node.value) is not super:
        return compiler.expression(node.value), name
    if len(node.value.args) == 2:
        cls, receiver = map(compiler.expression, node.value.args)
    else:
        cls, receiver = (
            outer_name(compiler, "__class__"),
            read_name(compiler, builder.graph.inputs[0].name),
        )
    if not isinstance(builder.known(cls), type):
        builder.refuse("the first argument of `super` must name a class")
    return receiver, members.super_prefix(builder.known(cls)) + name


def item(compiler: PythonCompiler, container: Value, index: Value) -> Value:
    builder = compiler.builder
    generic = builder.known(container)
    if not is_definition(generic):
        return subscript(compiler, container, index)
    key = [builder.known(item) for item in builder.known_items(index) or [index]]
    if UNKNOWN in key:
        return call_python(builder, generic.__class__.__getitem__, [container, index])
    return builder.constant(generic[tuple(key) if len(key) > 1 else key[0]])


def seems_tensor(value: Value) -> bool:
    return without_none(value.type) == TENSOR
