"""An FX graph as one of ours, whether Dynamo or `torch.export` made it."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from lampwork.errors import Source
from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.python import members
from lampwork.frontend.python.calls import call_known
from lampwork.frontend.torch_calls import emit_call, type_of_tensor
from lampwork.hosts.torch.constants import constant_form
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, BOOL, FLOAT, INT, Type

_FRAME = re.compile(r'File "([^"]*)", line (\d+), in (\S+)\n(.*)')
_BUILTINS = {
    operator.iadd: "aten::add_", operator.isub: "aten::sub_", operator.imul: "aten::mul_",
    operator.itruediv: "aten::div_", operator.ifloordiv: "aten::floor_divide_",
    operator.imod: "aten::remainder_", operator.ipow: "aten::pow_", operator.iand: "aten::__iand__",
    operator.ior: "aten::__ior__", operator.ixor: "aten::__ixor__", operator.and_: "aten::__and__",
    operator.or_: "aten::__or__", operator.xor: "aten::__xor__", operator.pos: "aten::positive",
    operator.lshift: "aten::__lshift__", operator.rshift: "aten::__rshift__",
    operator.invert: "aten::bitwise_not", operator.not_: "aten::__not__", operator.abs: "aten::abs",
    operator.getitem: "aten::__getitem__", operator.setitem: "aten::_set_item",
    torch.sym_not: "aten::__not__", torch.sym_float: "aten::Float", torch.sym_int: "aten::Int",
    torch.sym_max: Kind.MAX, torch.sym_min: Kind.MIN, torch.sym_sum: "aten::sum",
    torch._sym_sqrt: "aten::sqrt", torch._C._set_grad_enabled: "aten::set_grad_enabled",
}  # fmt: skip
# These restate what the exporter assumed for its own use. Inputs are checked before the call.
_ANNOTATIONS = (
    "aten::_assert_tensor_metadata", "aten::sym_constrain_range_for_size", "_guards_fn",
)  # fmt: skip
_NUMBER_TYPES = {
    torch.SymInt: INT, torch.SymFloat: FLOAT, torch.SymBool: BOOL,
    int: INT, float: FLOAT, bool: BOOL,
}  # fmt: skip


def import_graph(module: Any) -> Graph:
    """Its inputs are the placeholders. The module's attributes are read at each call."""
    builder = Builder(Graph("forward"))
    symbols: dict[str, int] = {}
    inputs = [
        builder.graph.add_input(_type_of(node, symbols), node.name)
        for node in module.graph.find_nodes(op="placeholder")
    ]
    builder.graph.set_outputs([_Importer(builder, symbols).run(module, inputs)])
    return builder.graph


class _Importer:
    def __init__(self, builder: Builder, symbols: dict[str, int]) -> None:
        self.builder, self.symbols = builder, symbols

    def run(self, module: Any, inputs: Sequence[Value]) -> Value:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        *nodes, output = module.graph.nodes
        for node in nodes:
            if node.op != "placeholder" and _name_of(node.target) not in _ANNOTATIONS:
                self.builder.source = _source_of(node) or self.builder.source
                values[node] = value = self._node(module, node, values)
                if (type := _type_of(node, self.symbols)) != ANY and not value.name:
                    value.type, value.name = type, node.name
        return self._value(output.args[0], values)

    def _value(self, argument: Any, values: Mapping[Any, Value]) -> Value:
        builder = self.builder
        if isinstance(argument, fx.Node):
            return values[argument]
        if isinstance(argument, slice):
            parts = (argument.start, argument.stop, argument.step)
            return builder.emit(Kind.SLICE, *(self._value(part, values) for part in parts))
        if isinstance(argument, (list, tuple)):
            items = [self._value(item, values) for item in argument]
            return builder.list(items) if isinstance(argument, list) else builder.tuple(items)
        if isinstance(argument, dict):
            return builder.keyword_dict({k: self._value(v, values) for k, v in argument.items()})
        return builder.constant(constant_form(argument))

    def _node(self, module: Any, node: Any, values: Mapping[Any, Value]) -> Value:
        builder, target = self.builder, node.target
        if target is torch.ops.higher_order.cond:
            test, *arms, operands = node.args
            inputs = [self._value(operand, values) for operand in operands]
            first, second = (getattr(module, arm.target) for arm in arms)
            return builder.choose(
                builder.truth(self._value(test, values)),
                lambda: self.run(first, inputs),
                lambda: self.run(second, inputs),
            )
        args = [self._value(arg, values) for arg in node.args]
        named = {name: self._value(arg, values) for name, arg in node.kwargs.items()}
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            before = builder.emit("aten::is_grad_enabled", type=BOOL)
            builder.node("aten::set_grad_enabled", args[0])
            result = self.run(getattr(module, node.args[1].target), args[2:])
            builder.node("aten::set_grad_enabled", before)
            return result
        if node.op == "call_function":
            return self._call(target, args, named)
        if node.op == "call_method":
            if members.is_operator_method(target):
                return members.tensor_method(builder, args[0], target, args[1:], named)
            return builder.call_method(args[0], target, *args[1:], named=named)
        value = builder.constant(module)
        for name in target.split("."):
            value = builder.get_attribute(value, name)
        if node.op == "call_module":
            return builder.call_method(value, "__call__", *args, named=named)
        return value

    def _call(self, target: Any, args: Sequence[Value], named: Keywords) -> Value:
        builder = self.builder
        if target in _BUILTINS:
            return builder.emit(_BUILTINS[target], *args)
        if _name_of(target) == "aten::_assert_scalar":
            return call_known(builder, torch._check, args)
        return emit_call(builder, target, args, named)


def _name_of(target: Any) -> Any:
    return target._schema.name if isinstance(target, torch._ops.OpOverload) else target


def _type_of(node: Any, symbols: dict[str, int]) -> Type:
    example = node.meta.get("val", node.meta.get("example_value"))
    if not isinstance(example, torch.Tensor):
        return _NUMBER_TYPES.get(type(example), ANY)
    return type_of_tensor(example, lambda size: symbols.setdefault(str(size), -2 - len(symbols)))


def _source_of(node: Any) -> Source | None:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])]
    for file, line, function, text in (outside or frames)[-1:]:
        return Source(file, int(line), function, text)
    return None
