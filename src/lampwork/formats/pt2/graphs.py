"""The graphs of a `.pt2` file. Only operators that a file may use are ever run."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from lampwork.errors import Source
from lampwork.formats.allowed import refuse_if_reached
from lampwork.formats.lamp.graphs import Json, typed
from lampwork.formats.nesting import DEEPEST_NESTING
from lampwork.formats.pt2.operators import emit_operator
from lampwork.formats.pt2.schema import chosen, constant
from lampwork.frontend.exported import control
from lampwork.frontend.exported.locations import source_of
from lampwork.frontend.exported.numbers import on_numbers
from lampwork.frontend.lowering.builder import Builder
from lampwork.ir.dtypes import Device
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, TENSOR

_KEYWORD = 2
# Each kind of list, and the tag of its items. Those without one are unions.
_LISTS = {
    "as_tensors": "as_tensor", "as_ints": "as_int", "as_floats": "as_float", "as_bools": "as_bool",
    "as_strings": "as_string", "as_nested_tensors": "as_tensors", "as_int_lists": "as_ints",
    "as_float_lists": "as_floats", "as_sym_ints": None, "as_sym_floats": None, "as_sym_bools": None,
    "as_optional_tensors": None,
}  # fmt: skip
_UNIONS = ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor")
# The kinds of input that are attributes, and the field that has each one's name.
ATTRIBUTES = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
    "custom_obj": "custom_obj_name",
}
_MUTATIONS = {
    "buffer_mutation": "buffer_name",
    "parameter_mutation": "parameter_name",
    "user_input_mutation": "user_input_name",
}

# A value, a subgraph, an operator's name, or a list of those.
Operand = Any


def body_of(module: Json, device: str | None) -> Graph:
    """A graph of the module and the leaves of the arguments, which gives a tuple of leaves."""
    reader = _Reader("forward", device, {}, 0)
    builder, signature = reader.builder, module["signature"]
    root = builder.graph.add_input(ANY, "self")
    attributes: dict[str, Value] = {"": root}
    for input, (kind, spec) in zip(
        module["graph"]["inputs"], map(chosen, signature["input_specs"]), strict=True
    ):
        if kind in ATTRIBUTES:
            value = _attribute(builder, attributes, spec[ATTRIBUTES[kind]])
        else:
            value = builder.constant(None) if kind == "token" else builder.graph.add_input(ANY)
        reader.define(input, value)
    results, written = [], {}
    outputs = reader.run(module["graph"])
    for value, (kind, spec) in zip(outputs, map(chosen, signature["output_specs"]), strict=True):
        if kind in _MUTATIONS:
            targets = reader.values if kind == "user_input_mutation" else attributes
            written[value] = builder.operator("aten::copy_", targets[spec[_MUTATIONS[kind]]], value)
        elif kind != "token":
            results.append(written.get(value, value))
    builder.graph.set_outputs([builder.tuple(results)])
    return builder.graph


def _attribute(builder: Builder, read: dict[str, Value], name: str) -> Value:
    if name not in read:
        owner, _, last = name.rpartition(".")
        read[name] = builder.get_attribute(_attribute(builder, read, owner), sys.intern(last))
    return read[name]


class _Reader:
    def __init__(
        self, name: str, device: str | None, sources: dict[str, Source | None], depth: int
    ) -> None:
        """`device` replaces every one that is named. `sources` are by their stack traces."""
        if depth > DEEPEST_NESTING:
            raise ValueError(f"its graphs nest more than {DEEPEST_NESTING} deep")
        self.builder = Builder(Graph(name))
        self.values: dict[str, Value] = {}
        self._device, self._sources, self._depth = device, sources, depth

    def define(self, argument: Json, value: Value) -> None:
        """Give a value the names that an input or a result has. A constant has none."""
        tag, content = chosen(argument)
        if tag in _UNIONS:
            self.define(content, value)
        elif tag == "as_tensors":
            self._define_each([{"as_tensor": item} for item in content], value)
        elif tag in ("as_tensor", "as_name"):
            name = sys.intern(typed(content["name"] if tag == "as_tensor" else content, str))
            self.values[name] = value
            if not value.name and value.node.kind != Kind.CONSTANT:
                value.name, value.type = name, TENSOR if tag == "as_tensor" else value.type

    def _define_each(self, arguments: Sequence[Json], sequence: Value) -> None:
        items = self.builder.unpack(sequence, len(arguments)) if arguments else ()
        for argument, item in zip(arguments, items, strict=True):
            self.define(argument, item)

    def run(self, graph: Json) -> list[Value]:
        """The values of its outputs."""
        for node in typed(graph["nodes"], list):
            trace = typed(node["metadata"].get("stack_trace", ""), str)
            if trace not in self._sources:
                self._sources[trace] = source_of(trace)
            self.builder.source = self._sources[trace] or self.builder.source
            self._node(node)
        return [self._value(self._operand(*chosen(output))) for output in graph["outputs"]]

    def _operand(self, tag: str | None, content: Json) -> Operand:
        if tag is None or tag in _UNIONS:
            return self._operand(*chosen(content))
        if tag in _LISTS:
            return [self._operand(_LISTS[tag], item) for item in typed(content, list)]
        match tag:
            case "as_tensor" | "as_name":
                name = content["name"] if tag == "as_tensor" else content
                if name not in self.values:
                    raise ValueError(f"it is malformed: `{name:.40}` is used but not defined")
                return self.values[name]
            case "as_graph":
                return self._subgraph(typed(content["name"], str), content["graph"])
            case "as_operator":
                return typed(content, str)
            case "as_string_to_argument":
                items = {k: self._value(self._operand(None, x)) for k, x in content.items()}
                return self.builder.keyword_dict(items)
            case "as_device" if self._device:
                return self.builder.constant(Device.parse(self._device))
        return self.builder.constant(constant(tag, content))

    def _value(self, operand: Operand) -> Value:
        if isinstance(operand, list):
            return self.builder.list([*map(self._value, operand)])
        return typed(operand, Value)

    def _subgraph(self, name: str, graph: Json) -> Graph:
        reader = _Reader(name, self._device, self._sources, self._depth + 1)
        builder = reader.builder
        for input in graph["inputs"]:
            reader.define(input, builder.graph.add_input(ANY))
        outputs = reader.run(graph)
        is_single = graph.get("is_single_tensor_return")
        builder.graph.set_outputs([outputs[0] if is_single else builder.tuple(outputs)])
        return builder.graph

    def _node(self, node: Json) -> None:
        args, named = [], {}
        for input in node["inputs"]:
            operand = self._operand(None, input["arg"])
            if input.get("kind") == _KEYWORD:
                named[sys.intern(typed(input["name"], str))] = operand
            else:
                args.append(operand)
        target, outputs = typed(node["target"], str), typed(node["outputs"], list)
        namespace, name = _operator_name(target)
        if namespace == "higher_order" and name == "with_effects":
            (token, target, *args), (after, *outputs) = args, outputs
            self.define(after, token)
            namespace, name = _operator_name(target)
        is_sequence = len(outputs) > 1
        if namespace == "higher_order":
            result = self._higher_order(name, args)
            # One result comes in a tuple of its own, unless the node says otherwise.
            is_sequence |= node.get("is_hop_single_tensor_return") is False
            is_sequence &= [chosen(output)[0] for output in outputs] != ["as_tensors"]
        else:
            values = [*map(self._value, args)]
            keywords = {key: self._value(operand) for key, operand in named.items()}
            if namespace:
                kind = sys.intern(f"{namespace}::{name}")
                result = emit_operator(self.builder, kind, values, keywords)
            else:
                number = on_numbers(self.builder, target, values)
                result = number or refuse_if_reached(self.builder, target)
        if is_sequence:
            self._define_each(outputs, result)
        elif outputs:
            self.define(outputs[0], result)

    def _higher_order(self, name: str, args: Sequence[Operand]) -> Value:
        if (lowering := control.LOWERINGS.get(name)) is None:
            return refuse_if_reached(self.builder, f"higher_order::{name}")
        return lowering(self.builder, *args)


def _operator_name(target: str) -> tuple[str, str]:
    """Its namespace and its name, without the overload. Both are empty for a Python function."""
    if not target.startswith("torch.ops."):
        return "", ""
    namespace, name, *_ = target.removeprefix("torch.ops.").split(".")
    return namespace, name
