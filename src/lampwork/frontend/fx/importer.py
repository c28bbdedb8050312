"""An FX graph as one of ours, whether Dynamo or `torch.export` made it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import fx

from lampwork.frontend.exported import control
from lampwork.frontend.exported.locations import source_of
from lampwork.frontend.exported.trees import require
from lampwork.frontend.fx import higher_order
from lampwork.frontend.fx.dynamo_inputs import SimplerInputs, example_of
from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.lowering.function import Function
from lampwork.frontend.python import members
from lampwork.frontend.torch_calls import emit_call, type_of_tensor
from lampwork.hosts.torch.constants import constant_form
from lampwork.hosts.torch.fx import GUARDS_MODULE, PRIVATE_BUILTINS, operator_name, public_form
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, BOOL, FLOAT, INT, Type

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
    **PRIVATE_BUILTINS,
}  # fmt: skip
_NUMBER_TYPES = {
    torch.SymInt: INT, torch.SymFloat: FLOAT, torch.SymBool: BOOL,
    int: INT, float: FLOAT, bool: BOOL,
}  # fmt: skip


def import_graph(module: fx.GraphModule, simpler: SimplerInputs | None = None) -> Graph:
    """Its inputs are the placeholders. The module's attributes are read at each call."""
    graph = Graph("forward")
    _Importer(module, {}, graph).run(simpler)
    return graph


def import_method(module: fx.GraphModule) -> Graph:
    """Like `import_graph`, but its first input is an object that has the module's tensors."""
    graph = Graph("forward")
    _Importer(module, {}, graph, graph.add_input(ANY, "self")).run()
    return graph


class _Importer:
    """`symbols` numbers the symbolic sizes, alike in a graph and in its subgraphs."""

    def __init__(
        self,
        module: fx.GraphModule,
        symbols: dict[str, int],
        graph: Graph,
        owner: Value | None = None,
    ) -> None:
        self.owner = owner
        self.module, self.symbols, self.builder = module, symbols, Builder(graph)
        self.values: dict[fx.Node, Value] = {}

    def _add_inputs(self, simpler: SimplerInputs) -> None:
        builder, values = self.builder, self.values
        for node in self.module.graph.find_nodes(op="placeholder"):
            if node in simpler.floats:
                values.update(dict.fromkeys(node.users, builder.graph.add_input(FLOAT, node.name)))
            elif node not in simpler.sizes:
                values[node] = builder.graph.add_input(_type_of(node, self.symbols), node.name)
        for node, (tensor, dim) in simpler.sizes.items():
            values[node] = builder.operator("aten::size", values[tensor], builder.constant(dim))

    def run(self, simpler: SimplerInputs | None = None) -> None:
        builder, values = self.builder, self.values
        self._add_inputs(simpler or SimplerInputs())
        for node in self.module.graph.nodes:
            if node.op == "placeholder" or node in values:
                continue
            if node.op == "output":
                builder.graph.set_outputs([self._value(node.args[0])])
            elif not _is_annotation(node) and self._subgraph(node) is None:
                builder.source = source_of(node.meta.get("stack_trace") or "") or builder.source
                values[node] = value = self._node(node)
                if (type := _type_of(node, self.symbols)) != ANY and not value.name:
                    value.type, value.name = type, node.name

    def _subgraph(self, argument: object) -> fx.GraphModule | None:
        if not isinstance(argument, fx.Node) or argument.op != "get_attr":
            return None
        found = operator.attrgetter(argument.target)(self.module)
        return found if isinstance(found, fx.GraphModule) else None

    def _value(self, argument: object) -> Value:
        builder = self.builder
        if isinstance(argument, fx.Node):
            return self.values.get(argument) or builder.constant(self._subgraph(argument))
        if isinstance(argument, slice):
            parts = (argument.start, argument.stop, argument.step)
            return builder.emit(Kind.SLICE, *map(self._value, parts))
        if isinstance(argument, (list, tuple)):
            items = [*map(self._value, argument)]
            return builder.list(items) if isinstance(argument, list) else builder.tuple(items)
        if isinstance(argument, dict):
            return builder.keyword_dict({k: self._value(v) for k, v in argument.items()})
        return builder.constant(constant_form(argument))

    def _operand(self, argument: object) -> Value:
        """Like `_value`, but a subgraph is imported too."""
        if (subgraph := self._subgraph(argument)) is None:
            return self._value(argument)
        assert isinstance(argument, fx.Node)
        inputs = subgraph.graph.find_nodes(op="placeholder")
        signature = Signature([Parameter(x.name, Parameter.POSITIONAL_ONLY) for x in inputs])
        function = Function(
            argument.name, signature, lambda graph: _Importer(subgraph, self.symbols, graph).run()
        )
        function.compile()
        return self.builder.constant(function)

    def _opened(self, argument: object) -> Graph | Value | list[Value]:
        """An operand as `control` takes it."""
        if isinstance(argument, (list, tuple)):
            return [*map(self._value, argument)]
        value = self._operand(argument)
        return known.graph if isinstance(known := self.builder.known(value), Function) else value

    def _node(self, node: fx.Node) -> Value:
        builder, target = self.builder, node.target
        named = {name: self._value(arg) for name, arg in node.kwargs.items()}
        if lowering := higher_order.LOWERINGS.get(operator_name(target)):
            return lowering(builder, [*map(self._operand, node.args)], named)
        namespace, _, name = (operator_name(target) or "").partition("::")
        if namespace == "higher_order" and name in control.LOWERINGS:
            return control.LOWERINGS[name](builder, *map(self._opened, node.args))
        args = [*map(self._value, node.args)]
        if _is_detaching_a_literal(node):
            return args[0]
        if node.op == "call_function":
            return self._call(target, args, named)
        if node.op == "call_method":
            if members.is_operator_method(target):
                return members.tensor_method(builder, args[0], target, args[1:], named)
            return builder.call_method(args[0], target, *args[1:], named=named)
        value = self.owner or builder.constant(self.module)
        for name in target.split("."):
            value = builder.get_attribute(value, name)
        if node.op == "call_module":
            return builder.call_method(value, "__call__", *args, named=named)
        return value

    def _call(self, target: Callable[..., object], args: Sequence[Value], named: Keywords) -> Value:
        builder = self.builder
        if target in _BUILTINS:
            return builder.emit(_BUILTINS[target], *args)
        if target is torch.sym_ite:
            return builder.choose(builder.truth(args[0]), lambda: args[1], lambda: args[2])
        if operator_name(target) == "aten::_assert_scalar":
            require(builder, builder.truth(args[0]), lambda: args[1], RuntimeError)
            return builder.constant(None)
        return emit_call(builder, public_form(target), args, named)


def _is_detaching_a_literal(node: fx.Node) -> bool:
    """The exporter writes `torch.tensor(...)` as a copy of a constant, which it then detaches."""
    is_detach = operator_name(node.target) == "aten::detach_"
    return is_detach and operator_name(node.args[0].target) == "aten::lift_fresh_copy"


def _is_annotation(node: fx.Node) -> bool:
    """Whether it only restates what the exporter assumed. Inputs are checked before the call."""
    is_guard = node.op == "call_module" and node.target == GUARDS_MODULE
    return is_guard or operator_name(node.target) == "aten::sym_constrain_range_for_size"


def _type_of(node: fx.Node, symbols: dict[str, int]) -> Type:
    example: Any = example_of(node)
    if not isinstance(example, torch.Tensor):
        return _NUMBER_TYPES.get(type(example), ANY)
    return type_of_tensor(example, lambda size: symbols.setdefault(str(size), -2 - len(symbols)))
