"""Runs a graph on symbols: inlines calls, folds what is known, and records the rest."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from lampwork.errors import GuardFailed, NotNative, Source
from lampwork.frontend.resolve import resolve_attribute, resolve_call
from lampwork.ir.expr import as_expr
from lampwork.ir.graph import Block, Graph, Node, Value, split_arguments
from lampwork.ir.program import Define, Exit, Role, Statement, walk
from lampwork.ops import table
from lampwork.ops.builtins import exception_class
from lampwork.ops.builtins_objects import Blueprint
from lampwork.ops.joins import UNDEFINED
from lampwork.ops.layout import is_dense
from lampwork.ops.lists import NativeList
from lampwork.ops.scalars import same
from lampwork.ops.tensor import Tensor
from lampwork.ops.trace import Failure, Text, emit, require
from lampwork.passes.specialise import control
from lampwork.passes.specialise.containers import (
    NOT_BUILTIN,
    PythonError,
    native_list,
    opened,
    run_builtin,
    stand_in,
)
from lampwork.passes.specialise.state import Diverged, State
from lampwork.passes.specialise.values import Local, NeedsTorch, Outside, leaves, parts

Environment = dict[Value, Any]

_MOST_NESTED_CALLS = 128


class Evaluator:
    def __init__(self, state: State) -> None:
        self.state, self.recorder = state, state.recorder
        self.calls: Source | None = None
        self.depth = 0
        self.is_in_trace = False

    def run_block(self, block: Block, args: Sequence[Any], env: Environment) -> list[Any]:
        env.update(zip(block.inputs, args, strict=True))
        for node in block.nodes():
            self.run_node(node, env)
        return [env[value] for value in block.outputs]

    def run_node(self, node: Node, env: Environment) -> None:
        source = node.source.called_from(self.calls) if node.source else self.calls
        self.state.trace.source = self.recorder.source = source
        args, kwargs = split_arguments(node, env.__getitem__)
        try:
            env.update(zip(node.outputs, self._outputs(node, args, kwargs, env), strict=True))
        except NotNative as error:
            error.blame(node, source)
            raise
        except PythonError as wrapper:
            cause = wrapper.__cause__
            self._raise(str(cause), type(cause))

    def _outputs(
        self, node: Node, args: list[Any], kwargs: dict[str, Any], env: Environment
    ) -> Sequence[Any]:
        def run(block: Block, values: Sequence[Any]) -> list[Any]:
            return self.run_block(block, values, env)

        match node.kind:
            case "prim::If":
                return control.branch(self.state, node, args[0], run)
            case "prim::Loop":
                return control.loop(self.state, node, args, run)
            case "prim::ListUnpack" | "prim::TupleUnpack":
                return self._unpack(node, args[0])
        result = self._result(node, args, kwargs)
        if isinstance(result, (list, dict)):
            is_fresh = self.state.maker_of(result) is None and not any(
                result is part for part in parts(args)
            )
            wanted = node in self.state.choices.native_lists or "native" in node.attributes
            if is_fresh and wanted and isinstance(result, list):
                result = native_list(self.state, result)
            elif is_fresh:
                self.state.note_made(result, node)
        if len(node.outputs) < 2:
            return [result] * len(node.outputs)
        require(
            isinstance(result, (list, tuple)) and len(result) == len(node.outputs),
            "it has other results",
        )
        return list(result)

    def _result(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        state = self.state
        match node.kind:
            case "prim::Constant":
                return self.recorder.adopt(state.caller.constant(node.attributes.get("value")))
            case "prim::Uninitialized":
                return UNDEFINED
            case "prim::ListConstruct":
                return list(args)
            case "prim::TupleConstruct":
                return tuple(args)
            case "prim::CallFunction":
                return self._inline(node.attributes["graph"], args)
            case "prim::CallMethod":
                count = len(args) - 1
                graph = resolve_call(
                    stand_in(args[0]), node.attributes["name"], count, tuple(kwargs)
                )
                return self._inline(graph, [*args, *kwargs.values()])
            case "prim::GetAttr":
                return self._get_attribute(args[0], node.attributes["name"])
            case "prim::SetAttr":
                return self._set_attribute(args[0], node.attributes["name"], args[1])
            case "prim::CreateObject":
                return Local(object.__new__(args[0]), state.top_node)
            case "py::object":
                require(not self.is_in_trace, "a trace that it calls returns an object")
                return Blueprint(*args)
            case "prim::PythonOp" if "traced" in node.attributes:
                return self._inline_trace(node.attributes["function"].graph, args)
            case "prim::PythonOp":
                name = getattr(node.attributes["function"], "__qualname__", "a function")
                raise NotNative(f"it calls {name} in Python")
            case "prim::RaiseException":
                self._raise(args[0], exception_class(args[1] if len(args) > 1 else None))
            case "aten::is_grad_enabled":
                return state.grad_enabled()
            case "aten::set_grad_enabled":
                state.grad_mode = bool(args[0])
                return None
            case "prim::requires_grad" if isinstance(args[0], Tensor):
                return state.caller.requires_grad(args[0])
        return self._operator(node, args, kwargs)

    def _inline(self, graph: Graph, args: Sequence[Any]) -> Any:
        require(self.depth < _MOST_NESTED_CALLS, "its calls nest too deeply to inline")
        self.state.caller.depend_on(graph)
        saved, self.calls = self.calls, self.recorder.source
        self.depth += 1
        try:
            results = self.run_block(graph, args, {})
        finally:
            self.calls, self.depth = saved, self.depth - 1
        return results[0] if len(results) == 1 else tuple(results) or None

    def _inline_trace(self, graph: Graph, args: Sequence[Any]) -> Any:
        """Only where its guards hold: if one can fail, the trace must be called, to trace again."""
        was, self.is_in_trace = self.is_in_trace, True
        try:
            return self._inline(graph, args)
        finally:
            self.is_in_trace = was

    def _raise(self, message: Any, error: type[BaseException]) -> None:
        if self.is_in_trace and error is GuardFailed:
            raise NotNative(f"{message}, which may not hold")
        require(isinstance(message, (str, Text)), "its message is not a string")
        self.recorder.add("prim::RaiseException", [message, error])
        text = message if isinstance(message, Text) else Text("{}", (message,))
        emit(self.state.exit_for(Failure(error, text)))
        raise Diverged

    def _unpack(self, node: Node, sequence: Any) -> Sequence[Any]:
        if isinstance(sequence, Tensor):
            sequence = self._operator(Node("aten::unbind"), [sequence], {})
        sequence = opened(self.state, sequence)
        require(
            isinstance(sequence, (list, tuple, range, str, dict)),
            "it unpacks something of unknown length",
        )
        if len(sequence) != len(node.outputs):
            excess = "too many" if len(sequence) > len(node.outputs) else "not enough"
            self._raise(
                f"{excess} values to unpack (expected {len(node.outputs)}, got {len(sequence)})",
                ValueError,
            )
        return list(sequence)

    def _get_attribute(self, owner: Any, name: str) -> Any:
        state = self.state
        if (graph := resolve_attribute(stand_in(owner), name)) is not None:
            return self._inline(graph, [owner])
        if not isinstance(owner, (Outside, Local)):
            require(not leaves(owner), "it reads an attribute of a run-time value")
            return self.recorder.adopt(state.caller.attribute(Outside(owner), name), name)
        if isinstance(owner, Local) and (owner, name) not in state.attributes:
            if name == "__dict__":
                return {key: value for (o, key), value in state.attributes.items() if o is owner}
            return self._get_attribute(type(owner.value), name)
        value = state.read_attribute(state.attributes, (owner, name))
        require(value is not UNDEFINED, "the attribute may not have been set")
        return value

    def _set_attribute(self, owner: Any, name: str, value: Any) -> None:
        require(
            isinstance(owner, (Outside, Local)), "it assigns to something that is not an object"
        )
        if isinstance(owner, Outside):
            self.state.caller.will_write(owner, name)
            self.state.publish(value)
            self.recorder.add("prim::SetAttr", [owner, value], name=name)
        else:
            cls = type(owner.value)
            is_plain = not hasattr(getattr(cls, name, None), "fset")
            is_dataclass = (
                hasattr(cls, "__dataclass_fields__") and (owner, name) not in self.state.attributes
            )
            require(
                is_plain and (cls.__setattr__ is object.__setattr__ or is_dataclass),
                "the class decides how it is assigned",
            )
        self.state.attributes[owner, name] = value

    def _operator(self, node: Node, args: list[Any], kwargs: Mapping[str, Any]) -> Any:
        """A builtin or a tensor operator. It is recorded if it does or makes anything."""
        require(
            not any(arg is UNDEFINED for arg in args) or node.kind == "prim::unchecked_cast",
            "a value is unset",
        )
        block = self.state.trace.block
        start, failure, result = len(block), None, None
        try:
            result, args = run_builtin(self.state, node, args, kwargs)
            if result is NOT_BUILTIN:
                args = [opened(self.state, arg, deep=True) for arg in args]
                kwargs = {name: opened(self.state, arg, deep=True) for name, arg in kwargs.items()}
                result = self._tensor_operator(node.kind, args, kwargs)
        except Failure as certain:
            failure, result = certain, None
        written = block[start:]
        is_argument = any(result is arg for arg in args)
        if failure or written or (not is_argument and self.recorder.is_new(result)):
            kept = self.recorder.add(node.kind, args, kwargs)
            kept.infallible = not failure and not any(isinstance(s, Exit) for s in walk(written))
            spread = len(node.outputs) > 1 and isinstance(result, (list, tuple))
            for position, part in enumerate(result if spread else [result]):
                self.recorder.add_result(
                    kept, part, node.outputs[position].name if node.outputs else ""
                )
        if failure:
            emit(self.state.exit_for(failure))
            raise Diverged
        return result

    def _tensor_operator(self, kind: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        state = self.state
        for leaf in leaves((args, kwargs)):
            tensor = leaf.element if isinstance(leaf, NativeList) else leaf
            if isinstance(tensor, Tensor) and tensor.grad_sources and state.grad_enabled():
                if state.caller.requires_grad(tensor):
                    raise NeedsTorch("gradients are computed by torch's operators")
        operator, arguments = table.resolve(kind, args, kwargs)
        start = len(state.trace.block)
        result = operator.define(*arguments)
        result = _as_owners(result, state.trace.block[start:])
        names = tuple(part.name for part in operator.schema.results)
        if len(names) > 1 and all(names):
            return results_class(kind.partition("::")[2], names)(*result)
        return result


@cache
def results_class(operator: str, names: tuple[str, ...]) -> Any:
    """What `x.max(dim)` and the like give. It reaches the user as torch's class of the same name."""
    cls: Any = namedtuple(operator, names)  # type: ignore[misc]
    cls.is_operator_result = True
    return cls


def _as_owners(result: Any, statements: list[Statement]) -> Any:
    """A definition may end in a view of a tensor that it made itself. To its caller that is new."""
    if isinstance(result, tuple) and len(
        {id(x.buffer) for x in result if isinstance(x, Tensor)}
    ) == len(result):
        return tuple(_as_owners(x, statements) for x in result) if result else result
    if not isinstance(result, Tensor) or same(result.role, Role.OWNER):
        return result
    buffer = result.buffer
    whole = (
        same(result.offset, 0)
        and as_expr(result.count) is buffer.size
        and is_dense(result.shape, result.strides)
    )
    if not whole or not any(isinstance(s, Define) and s.buffer is buffer for s in statements):
        return result
    buffer.shape, buffer.strides = (
        tuple(map(as_expr, result.shape)),
        tuple(map(as_expr, result.strides)),
    )
    return Tensor.of(buffer)
