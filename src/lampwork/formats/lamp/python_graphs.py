"""Rewrites graphs made from Python so that they need neither Python nor torch's own tables.

What `resolve` would decide at run time about tensors and Python's containers is decided now. A node
that has no such form becomes a raise of `CompileError`, and `obstacles` says whether it matters.
"""

from __future__ import annotations

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from inspect import Parameter, Signature
from types import CellType, ModuleType
from typing import Any

import torch

from lampwork.errors import CompileError
from lampwork.formats.lamp.annotations import annotation_test
from lampwork.formats.lamp.substitutes import substitute_for
from lampwork.formats.lamp.vocabulary import Operator, is_allowed
from lampwork.frontend.constants import is_identified
from lampwork.frontend.lowering.builder import UNKNOWN, Builder
from lampwork.frontend.lowering.function import ANY_ARGUMENTS, Default, Function, captured_at
from lampwork.frontend.lowering.prune import prune
from lampwork.frontend.python import members
from lampwork.frontend.python.source import Globals
from lampwork.frontend.resolve import resolve_attribute, resolve_call
from lampwork.hosts.torch.schemas import schemas
from lampwork.hosts.torch.torchscript import is_torchscript
from lampwork.ir.assumptions import current
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Block, Graph, Node, Value, split_arguments
from lampwork.ir.kinds import ARCHIVE_CHECKS, Kind
from lampwork.ir.types import ANY, TENSOR
from lampwork.ops.builtins.objects import Bound, is_special, new_bound_class
from lampwork.ops.torch_size import Size

# A class as `prim::isinstance` takes it, and a value for `resolve` to go by.
_BUILTIN_RECEIVERS: Sequence[tuple[Any, Any]] = (
    (TENSOR, TENSOR), (list, []), (dict, {}), (str, ""), (tuple, ()), (range, range(0)),
    (frozenset, frozenset()),
)  # fmt: skip
_EVERY_SEQUENCES = ("__iter__", "__len__", "__getitem__", "__contains__", "__hasattr__")
_ATTRIBUTE_NODES = (Kind.GET_ATTR, Kind.SET_ATTR)
_JOINS_TEXT = ("aten::add", "aten::remainder", "aten::format", Kind.STR_FORMAT)
_FIELD = re.compile(r"\{[^{}]*\}|%[sd]")

ANY_METHOD = Signature(
    [Parameter("self", Parameter.POSITIONAL_ONLY), *ANY_ARGUMENTS.parameters.values()]
)
_PLAIN_CLASSES = (int, float, bool, str, type(None), complex, list, tuple, dict)
_MOST_UNPACKED = 4

Arm = tuple[Any, Callable[[], Value]]


def cannot(builder: Builder, reason: str) -> Value:
    builder.node(Kind.RAISE, builder.constant(reason), builder.constant(CompileError))
    return builder.uninitialized()


def needs_python(node: Node) -> bool:
    """Whether it is a call for which a file has nothing."""
    facts = node.attributes
    if node.kind != Kind.PYTHON_OP or facts.keys() & {"saved_as", "saved_call", "traced"}:
        return False
    return substitute_for(facts["function"]) is None


def function_of(name: str, signature: Signature, emit: Callable[..., Value]) -> Function:
    """`emit` takes a builder, and a value for each parameter."""

    def build(graph: Graph) -> None:
        inputs = [graph.add_input(ANY, parameter) for parameter in signature.parameters]
        graph.set_outputs([emit(Builder(graph), *inputs)])

    return Function(name, signature, build)


def positional(*names: str) -> Signature:
    return Signature([Parameter(name, Parameter.POSITIONAL_ONLY) for name in names])


def refusing(name: str, reason: str) -> Function:
    return function_of(name, ANY_ARGUMENTS, lambda builder, *_: cannot(builder, reason))


def operator_value(kind: str) -> Operator | None:
    """None unless the types that Python sees for its results are the same for every overload."""
    gives_list = {any(result.is_list for result in schema.results) for schema in schemas(kind)}
    if kind == "aten::size":
        return Operator(kind, Kind.SIZE)
    if len(gives_list) != 1 or not is_allowed(kind) or kind == "aten::nonzero":
        return None
    return Operator(kind, Kind.TUPLE if True in gives_list else None)


class GraphTranslator(ABC):
    def __init__(self) -> None:
        self._callees: dict[object, Function] = {}
        self._tensor_methods: dict[str, type[Bound]] = {}

    @abstractmethod
    def value(self, real: object) -> Any:
        """What stands for a Python value in the file."""

    @abstractmethod
    def variables(self, holder: object, name: str) -> Any:
        """An object that has this variable of a Python module, a closure's cell or a class."""

    @abstractmethod
    def mention(self, name: str) -> None:
        """The program may ask any of its objects for a member of this name."""

    @abstractmethod
    def mention_part(self, part: str) -> None:
        """The program may put together, from this and other text, the name of a member."""

    def translated(self, source: Function, is_method: bool = False, cls: Any = None) -> Function:
        """With `cls`, the function is given that class in place of its first argument."""

        # A decorator's wrapper may take its receiver among `*args`.
        kinds = [parameter.kind for parameter in source.signature.parameters.values()]
        has_receiver = is_method and kinds[:1] != [Parameter.VAR_POSITIONAL]

        def build(graph: Graph) -> None:
            self._translate(source.graph, {} if cls is None else {0: cls}, has_receiver, graph)

        parameters = map(self._parameter, source.signature.parameters.values())
        function = Function(source.name, Signature([*parameters]), build)
        function.captured = source.captured
        return function

    def _parameter(self, parameter: Parameter) -> Parameter:
        emit = getattr(parameter.default, "emit", None)
        if emit is None or getattr(emit, "func", None) is captured_at:
            return parameter
        original = function_of(parameter.name, Signature(), lambda builder: emit(builder, ()))
        (default := self.translated(original)).compile()
        return parameter.replace(default=Default(lambda b, _: b.inline(default.graph)))

    def _translate(
        self, original: Graph, classes: dict[int, type], is_method: bool, graph: Graph
    ) -> None:
        """`classes` are arguments that are known, by position: a file cannot call a class."""
        believing, original = original, original.copy() if classes else original
        for position, cls in classes.items():
            original.inputs[position].replace_uses(Builder(original).constant(cls))
        receiver = original.inputs[0] if is_method and original.inputs else None
        rewriter = _Rewriter(self, graph, receiver)
        inputs = [graph.add_input(old.type, old.name) for old in original.inputs]
        if (fits := annotation_test(rewriter, believing, inputs)) is None:
            graph.set_outputs(rewriter.copy_body(original, inputs))
        else:
            known = [classes.get(position) for position in range(len(inputs))]

            def believed() -> Value:
                """An edit may have left any number of outputs, which a call gives as one value."""
                outputs = rewriter.copy_body(original, inputs)
                if len(outputs) == 1:
                    return outputs[0]
                return rewriter.tuple(outputs) if outputs else rewriter.constant(None)

            result = rewriter.choose(
                fits,
                believed,
                lambda: self._call_doubting(rewriter, believing, inputs, known),
            )
            result.node.attributes["is_likely"] = True
            result.type = original.outputs[0].type if len(original.outputs) == 1 else ANY
            graph.set_outputs([result])
        graph.believes_inputs = original.believes_inputs
        prune(graph)

    def _call_doubting(
        self, builder: Builder, believing: Graph, inputs: Sequence[Value], known: Sequence[object]
    ) -> Value:
        try:
            return self.call(builder, current(believing, False), inputs, known)
        except CompileError as error:
            return cannot(builder, f"an argument contradicts its annotation, and {error}")

    def tuple_method(self, name: str) -> Function:
        """A method that a subclass of `tuple` inherits. It works on the bare items."""

        def emit(builder: Builder, this: Value, *args: Value) -> Value:
            graph = resolve_call((), name, len(args))
            return self.call(builder, graph, [builder.emit(Kind.TUPLE, this), *args])

        names = ["self"] if name in ("__iter__", "__len__") else ["self", "item"]
        return function_of(name, positional(*names), emit)

    def tensor_method(self, name: str) -> type[Bound]:
        """The class of a tensor's method as a value, which is how a call with `*` finds it."""
        if name not in self._tensor_methods:
            operator = members.is_plain_method(name) and operator_value(f"aten::{name}")
            method = operator or function_of(name, ANY_METHOD, partial(self._by_count, name))
            self._tensor_methods[name] = new_bound_class("partial", method)
        return self._tensor_methods[name]

    def _by_count(
        self, name: str, builder: Builder, this: Value, args: Value, named: Value
    ) -> Value:
        """What such a method does depends on how it is given its arguments."""

        def refuse() -> Value:
            return cannot(builder, f"it passes arguments to `{name}` that only Python can unpack")

        def with_count(count: int) -> Value:
            try:
                graph = resolve_call(TENSOR, name, count)
            except CompileError:
                return refuse()
            return self.call(builder, graph, [this, *builder.unpack(args, count)])

        def from_count(count: int) -> Value:
            if count > _MOST_UNPACKED:
                return refuse()
            fits = builder.operator(
                "aten::eq", builder.emit("aten::len", args), builder.constant(count)
            )
            return builder.choose(fits, lambda: with_count(count), lambda: from_count(count + 1))

        return builder.choose(builder.truth(named), refuse, lambda: from_count(0))

    def call(
        self, builder: Builder, callee: Graph, inputs: Sequence[Value], known: Sequence[object] = ()
    ) -> Value:
        classes = {position: cls for position, cls in enumerate(known) if isinstance(cls, type)}
        if (key := (callee, *classes.items())) not in self._callees:
            signature = positional(*(f"input_{n}" for n in range(len(inputs))))
            build = partial(self._translate, callee, classes, False)
            self._callees[key] = Function(callee.name, signature, build)
        return self._callees[key].call(builder, inputs, {})


class _Rewriter(Builder):
    def __init__(self, translator: GraphTranslator, graph: Graph, receiver: Value | None) -> None:
        """`receiver` is the value, if any, that is sure to be an object."""
        super().__init__(graph)
        self._translator, self._receiver = translator, receiver
        self._copies: dict[Value, Value] = {}

    def copy_block(self, original: Block, block: Block) -> None:
        inputs = [block.add_input(old.type, old.name) for old in original.inputs]
        with self.inside(block):
            block.set_outputs(self.copy_body(original, inputs))

    def copy_body(self, original: Block, inputs: Sequence[Value]) -> list[Value]:
        self._copies.update(zip(original.inputs, inputs, strict=True))
        for node in original.nodes():
            if node.kind != Kind.CONSTANT:
                self.source = node.source
                self._copy_node(node)
        return [*map(self._read, original.outputs)]

    def _read(self, value: Value) -> Value:
        if (known := self.known(value)) is UNKNOWN:
            return self._copies[value]
        if type(known) is str and known.isidentifier():
            self._translator.mention(known)
        return self.constant(self._translator.value(known))

    def _copy_node(self, node: Node) -> None:
        last = self.block.tail.previous
        try:
            result = self._replacement(node)
        except CompileError as error:  # A callee does not compile, which matters if it is reached.
            while (made := self.block.tail.previous) is not last and made.kind != Kind.CONSTANT:
                made.remove()
            result = cannot(self, str(error))
        if result is not None:
            results = [result] if len(node.outputs) == 1 else self._unpack_for(result, node)
            self._copies.update(zip(node.outputs, results, strict=True))
            return
        args, named = split_arguments(node, self._read)
        kind = Kind.FORMAT_FIELDS if node.kind == Kind.STR_FORMAT else node.kind
        facts = {"name": node.attributes["name"]} if kind == Kind.SET_ATTR else {}
        copy = self.node(kind, *args, named=named, **facts)
        copy.written_as = node.written_as
        for block in node.blocks:
            self.copy_block(block, copy.add_block())
        self._copies |= {old: copy.add_output(old.type, old.name) for old in node.outputs}

    def _unpack_for(self, result: Value, node: Node) -> Sequence[Value]:
        return self.unpack(result, len(node.outputs)) if node.outputs else []

    def _replacement(self, node: Node) -> Value | None:
        """None if the node may stay as it is."""
        kind, facts, known = node.kind, node.attributes, [*map(self.known, node.inputs)]
        if kind in (*_ATTRIBUTE_NODES, Kind.CALL_METHOD):
            self._translator.mention(facts["name"])
        if kind in _JOINS_TEXT or (kind == Kind.CALL_METHOD and facts["name"] == "format"):
            for part in (part for text in known for part in _parts_of_a_name(text)):
                self._translator.mention_part(part)
        if kind == Kind.GET_ATTR and facts["name"] == "__class__":
            return self._class_of(self._read(node.inputs[0]), _PLAIN_CLASSES)
        if kind in _ATTRIBUTE_NODES and is_special(facts["name"]):
            return cannot(self, f"it uses the attribute `{facts['name']}`")
        if kind in _ATTRIBUTE_NODES and _holds_variables(known[0]):
            return self._use_variable(kind, known[0], facts["name"], node.inputs[1:])
        match kind, known:
            case Kind.CALL_FUNCTION, _ if "saved_as" in facts:
                return self.constant(facts["saved_as"])  # It asks what cannot change in a file.
            case Kind.CALL_FUNCTION, _:
                return self._call(current(facts["graph"]), node)
            case Kind.PYTHON_OP, _ if "saved_as" in facts:
                return self.constant(facts["saved_as"])
            case Kind.PYTHON_OP, _ if "saved_call" in facts:
                graph = resolve_call(facts["saved_call"], "__call__", len(node.inputs))
                inputs = [self.constant(None), *map(self._read, node.inputs)]
                return self._translator.call(self, graph, inputs)
            case Kind.PYTHON_OP, _ if "traced" in facts:
                return self._call(facts["function"].graph, node)
            case Kind.PYTHON_OP, _ if substitute := substitute_for(facts["function"]):
                return substitute(self, *split_arguments(node, self._read))
            case Kind.PYTHON_OP, _ if "reason" in facts:
                return cannot(self, facts["reason"])
            case Kind.PYTHON_OP, _:
                name = getattr(facts["function"], "__qualname__", "a function")
                return cannot(
                    self, f"it calls `{known[1] if name == '_call_by_name' else name}` in Python"
                )
            case Kind.CALL_METHOD, _:
                return self._call_method(node, facts["name"])
            case Kind.GET_ATTR, _:
                return self._get_attribute(node.inputs[0], facts["name"])
            case Kind.NAMED_TUPLE, [type() as cls, _] if (
                issubclass(cls, Bound) and cls.how == "method"
            ):
                self._translator.mention(cls.detail)
                return self._get_attribute(node.inputs[1], cls.detail)
            case "aten::__is__" | "aten::__isnot__", _ if any(map(_is_member, known)):
                # The caller's own enum has members that are equal to the file's, and no more.
                test = "aten::eq" if kind == "aten::__is__" else "aten::ne"
                return self.operator(test, *map(self._read, node.inputs))
            case "aten::__is__", [_, set()]:  # A file holds a set as a value.
                return self.operator("aten::eq", *map(self._read, node.inputs))
            case Kind.ISINSTANCE, [_, classes] if _has_tensor_subclass(classes):
                return cannot(self, "it tests for a subclass of Tensor")
            case Kind.HAS_TYPE, [_, cls] if cls is torch.masked.MaskedTensor:
                return self.constant(False)  # A file is for plain tensors.
        is_kept = is_allowed(kind) or kind in (*ARCHIVE_CHECKS, Kind.STR_FORMAT)
        return None if is_kept else cannot(self, f"a file may not use the operator `{kind}`")

    def _class_of(self, value: Value, classes: Sequence[type]) -> Value:
        """Only Python's own classes are the same objects in a file."""
        if not classes:
            return cannot(self, "it asks for the class of a tensor or of an object")
        cls = self.constant(classes[0])
        is_it = self.emit(Kind.HAS_TYPE, value, cls)
        return self.choose(is_it, lambda: cls, lambda: self._class_of(value, classes[1:]))

    def _call(self, callee: Graph, node: Node) -> Value:
        inputs, known = [*map(self._read, node.inputs)], [*map(self.known, node.inputs)]
        return self._translator.call(self, callee, inputs, known)

    def _use_variable(self, kind: str, holder: object, name: str, new: Sequence[Value]) -> Value:
        owner = self.constant(self._translator.variables(holder, name))
        if kind == Kind.GET_ATTR:
            return self.get_attribute(owner, name)
        self.node(kind, owner, *map(self._read, new), name=name)
        return owner

    def _call_method(self, node: Node, name: str) -> Value:
        (receiver, *args), named = split_arguments(node, self._read)

        def resolved(example: object) -> Graph:
            return resolve_call(example, name, len(args), node.keywords)

        known = self.known(node.inputs[0])
        if is_identified(known) and not (isinstance(known, Function) or is_torchscript(known)):
            return self._call(resolved(known), node)
        examples = [(cls, one) for cls, one in _BUILTIN_RECEIVERS if _has_method(cls, name)]
        examples = [(Size, Size())] * (name == "numel") + examples
        examples += [(int, 0), (float, 0.0)] * (name == "__hasattr__")
        graphs = {
            cls: resolved(one) for cls, one in examples if node.inputs[0] is not self._receiver
        }
        # One that only Python can run is kept, for the sake of its message, where it is alone.
        native = {cls: graph for cls, graph in graphs.items() if not _calls_python(graph)}
        arms = [(cls, partial(self._call, g, node)) for cls, g in (native or graphs).items()]
        by_table = partial(self.call_method, receiver, name, *args, named=named)
        if tuple not in dict(arms):
            return self._by_class(receiver, arms, by_table)

        # A record is a tuple, and may also have fields, and methods of its own.
        def declares(member: Value) -> Value:
            return self.emit(Kind.DECLARES, receiver, member)

        def by_class() -> Value:
            builtin = partial(self._by_class, receiver, arms, by_table)
            if name != "__hasattr__":
                return builtin()
            return self.choose(declares(args[0]), lambda: self.constant(True), builtin)

        return self.choose(declares(self.constant(name)), by_table, by_class)

    def _get_attribute(self, original: Value, name: str) -> Value:
        owner, arms = self._read(original), list[Arm]()
        for cls, example in ((TENSOR, TENSOR), (DType, DType.FLOAT32)):
            has_it = name in members.TENSOR_ATTRIBUTES if cls is TENSOR else name.startswith("is_")
            if has_it and (graph := resolve_attribute(example, name)):
                arms.append((cls, partial(self._translator.call, self, graph, [owner])))
        if callable(getattr(torch.Tensor, name, None)) and original is not self._receiver:
            bound = self.constant(self._translator.tensor_method(name))
            arms.append((TENSOR, lambda: self.emit(Kind.NAMED_TUPLE, bound, owner)))
        arms = [] if original is self._receiver else arms
        return self._by_class(owner, arms, lambda: self.get_attribute(owner, name))

    def _by_class(self, value: Value, arms: Sequence[Arm], otherwise: Callable[[], Value]) -> Value:
        if not arms:
            return otherwise()
        (cls, arm), *others = arms
        test = self.operator(Kind.ISINSTANCE, value, self.constant(cls))
        return self.choose(test, arm, lambda: self._by_class(value, others, otherwise))


def _parts_of_a_name(text: object) -> list[str]:
    """What is fixed in a template that could give an identifier."""
    if type(text) is not str or not _FIELD.sub("", f"_{text}").isidentifier():
        return []
    return [part for part in _FIELD.split(text) if part.strip("_")]


def _holds_variables(known: object) -> bool:
    return isinstance(known, Globals | CellType | ModuleType | type)


def _is_member(known: object) -> bool:
    return hasattr(known, "_value_") and not type(known).__module__.startswith("lampwork")


def _has_tensor_subclass(classes: object) -> bool:
    if isinstance(classes, tuple):
        return any(map(_has_tensor_subclass, classes))
    is_tensor = inspect.isclass(classes) and issubclass(classes, torch.Tensor)
    return is_tensor and classes is not torch.Tensor


def _has_method(cls: object, name: str) -> bool:
    if is_special(name):
        return name in _EVERY_SEQUENCES or (name == "__setitem__" and cls in (TENSOR, list, dict))
    return callable(getattr(torch.Tensor if cls is TENSOR else cls, name, None))


def _calls_python(graph: Graph) -> bool:
    return any(node.kind == Kind.PYTHON_OP for node in graph.walk())
