"""Walks a graph node by node: builtins in Python, tensor operators on torch."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np

from lampwork.errors import CompileError
from lampwork.frontend.lowering.function import Function
from lampwork.frontend.resolve import resolve_attribute, resolve_call
from lampwork.hosts.torch import autocast, values
from lampwork.hosts.torch.loaded import (
    is_grad_enabled,
    is_module,
    is_torch_tensor,
    load_torch,
    set_grad_enabled,
)
from lampwork.hosts.torch.values import is_tensor, to_torch
from lampwork.ir.assumptions import current
from lampwork.ir.declared_types import believed_inputs, checked_arguments
from lampwork.ir.graph import Block, Graph, Node, Value, split_arguments
from lampwork.ir.kinds import COND, Kind
from lampwork.ops.builtins.objects import ArchiveObject, Bound, use_member
from lampwork.ops.builtins.table import OPERATORS, exception_class, find_builtin, is_misread
from lampwork.ops.numpy_code import arrays_are_numpys, numpy_meaning
from lampwork.runtime.fallback.container_dtypes import as_held, as_taken, call_builtin
from lampwork.runtime.fallback.errors import add_location, handler_of, made_error

Environment = dict[Value, Any]

# The key under which an environment lists the context managers that it has entered.
_ENTERED: Any = object()
# And that under which it keeps how many autocast blocks were open before it entered any.
_AUTOCAST_DEPTH: Any = object()


class Interpreter:
    """It keeps no state, so one instance may serve many threads."""

    def call(self, graph: Graph, args: Sequence[object]) -> Any:
        """`run_graph` for a caller outside: torch's dtypes both ways, and NumPy out if NumPy in."""
        result = to_torch(self.run_graph(graph, [*map(as_taken, args)]))
        return values.to_numpy(result) if values.holds_array(args) else result

    def run_graph(self, graph: Graph, args: Sequence[object]) -> Any:
        """The graph's one output; a tuple if it has several, and None if it has none."""
        if len(args) != len(graph.inputs):
            raise TypeError(f"expected {len(graph.inputs)} arguments, but got {len(args)}")
        if graph.believes_inputs:
            args = checked_arguments(graph, args, believed_inputs(graph))
        env: Environment = dict(zip(graph.inputs, args, strict=True))
        grad_mode = is_grad_enabled()
        try:
            self.run_block(graph, env)
        except BaseException as error:
            self._unwind(env, error)
            set_grad_enabled(grad_mode)
            raise
        results = [env[value] for value in graph.outputs]
        return results[0] if len(results) == 1 else tuple(results) or None

    def run_block(self, block: Block, env: Environment) -> None:
        node, tail = block.head.next, block.tail
        while node is not tail:
            self.run_node(node, env)
            node = node.next

    def run_node(self, node: Node, env: Environment) -> None:
        kind = node.kind
        if kind == Kind.CONSTANT:
            value = node.attributes.get("value")
            # Code may append to a list that a printed graph spells as a constant.
            env[node.outputs[0]] = value.copy() if type(value) is list else value
        elif kind == Kind.IF:
            block = node.blocks[0 if env[node.inputs[0]] else 1]
            self.run_block(block, env)
            results = [env[value] for value in block.outputs]
            if node.written_as == COND and is_grad_enabled() and _torch_ops():
                from lampwork.runtime.fallback.cond import tied_to_reads

                (other,) = (each for each in node.blocks if each is not block)
                run_other = partial(Interpreter().run_block, other, dict(env))
                results = tied_to_reads(run_other, results)
            env.update(zip(node.outputs, results, strict=True))
        elif kind == Kind.LOOP:
            self.run_steps(node, env, 0, [env[value] for value in node.inputs[1:]])
        else:
            try:
                result = self.evaluate(node, env)
                if len(node.outputs) == 1 and not kind.endswith("Unpack"):
                    env[node.outputs[0]] = result
                elif node.outputs:
                    env.update(zip(node.outputs, result, strict=True))
            except Exception as error:
                add_location(error, node.source)
                raise

    def run_steps(self, node: Node, env: Environment, first: int, state: Sequence[object]) -> None:
        """Run a loop from its step `first`, given its condition and what it carries."""
        (body,) = node.blocks
        go_on, *carried = state
        for counter in range(first, env[node.inputs[0]]):
            if not go_on:
                break
            env.update(zip(body.inputs, (counter, *carried), strict=True))
            self.run_block(body, env)
            go_on, *carried = [env[value] for value in body.outputs]
        env.update(zip(node.outputs, carried, strict=True))

    def evaluate(self, node: Node, env: Environment) -> Any:
        kind = node.kind
        kwargs: Mapping[str, Any] = {}
        if node.keywords:
            args, kwargs = split_arguments(node, env.__getitem__)
        else:
            args = [env[value] for value in node.inputs]
        if arrays_are_numpys.get() and (own := numpy_meaning(node, args, _is_array, is_tensor)):
            result = self.call_python(own, args, kwargs)
            return self._unpack(result, len(node.outputs)) if kind.endswith("Unpack") else result
        if kind not in STRUCTURAL:
            if is_misread(node, [*args, *kwargs.values()], is_tensor) or _must_see_function(
                node, args
            ):
                return self._call_as_written(node, args, kwargs)
            if node.written_as != "function" and (builtin := find_builtin(kind, args, is_tensor)):
                return call_builtin(node, builtin, args, kwargs)
            if node.method and (call := _overrides().of_method(node, args)):
                return self.call_python(call[0], call[1], kwargs)
            return self.run_operator(node, args, kwargs)
        match kind:
            case Kind.GET_ATTR:
                graph = resolve_attribute(args[0], name := node.attributes["name"])
                return self.run_graph(graph, args) if graph else self.get_attribute(args[0], name)
            case Kind.CALL_FUNCTION:
                graph = node.attributes["graph"]
                graph = current(graph, graph.assumptions.describes(args, is_tensor))
                if graph.overridable and (
                    call := _overrides().of_function(graph.overridable, args)
                ):
                    return self.call_python(*call)
                return self.run_graph(graph, args)
            case Kind.CALL_METHOD:
                name = node.attributes["name"]
                if name == "__exit__" and env.get(_ENTERED):
                    env[_ENTERED].pop()
                result = self.call_method(args[0], name, args[1:], kwargs)
                if name == "__enter__":
                    env.setdefault(_ENTERED, []).append(args[0])
                return result
            case Kind.LIST_CONSTRUCT:
                return [*map(as_held, args)]
            case Kind.TUPLE_CONSTRUCT:
                return tuple(args)
            case Kind.LIST_UNPACK | Kind.TUPLE_UNPACK:
                return self._unpack(args[0], len(node.outputs))
            case Kind.SET_ATTR:
                self.set_attribute(args[0], node.attributes["name"], args[1])
            case Kind.CREATE_OBJECT:
                return object.__new__(args[0])
            case Kind.PYTHON_OP:
                return self.call_python(node.attributes["function"], args, kwargs)
            case Kind.RAISE:
                cls = exception_class(args[1] if len(args) > 1 else None)
                raise made_error(cls, partial(self.message, args[0]))
            case Kind.ATTEMPT:
                return self._attempt(*args)
            case "aten::is_grad_enabled":
                return is_grad_enabled()
            case "aten::set_grad_enabled":
                set_grad_enabled(args[0])
            case Kind.ENTER_AUTOCAST:
                env.setdefault(_AUTOCAST_DEPTH, autocast.depth())
                return autocast.enter_block(*args)
            case Kind.EXIT_AUTOCAST:
                autocast.leave_block()
            case Kind.IS_AUTOCAST_ENABLED:
                return autocast.is_enabled_in_torch(*args)
            case Kind.AUTOCAST_DTYPE:
                return autocast.dtype_in_torch(*args)
        return None

    def message(self, message: object) -> object:
        """It may be a function, which is in a tuple if the specialiser has given up on it."""
        (make,) = message if type(message) is tuple and len(message) == 1 else (message,)
        if not isinstance(make, Bound):
            return message
        if make.how != "handled":
            return self.call_method(make, "__call__", (), {})
        classes, (handler, *captured), cls, inner = make
        error = made_error(cls, partial(self.message, inner))
        try:
            if (position := handler_of(error, classes)) is not None:
                self.run_graph(handler.graph, [position, error, *captured])
        except Exception as raised:
            return raised
        return error

    def _attempt(
        self, body: Function, classes: Any, _: object, *args: object
    ) -> tuple[int, Any, Any]:
        try:
            return -1, None, self.run_graph(body.graph, args)
        except BaseException as error:
            if (position := handler_of(error, classes)) is None:
                raise
            return position, error, None

    def _call_as_written(
        self, node: Node, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Any:
        if node.written_as == "method":
            return self.call_python(partial(use_member, node.kind), args, kwargs)
        if _torch_ops() is None:
            return self.run_operator(node, args, kwargs)
        from lampwork.hosts.torch.schemas import python_bindings

        function = python_bindings(node.kind.removeprefix("aten::"))[0]
        return self.call_python(function, values.to_operand(args), kwargs)

    def call_method(
        self, receiver: object, name: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Any:
        graph = resolve_call(receiver, name, len(args), tuple(kwargs))
        return self.run_graph(graph, [receiver, *args, *kwargs.values()])

    def _unpack(self, sequence: Any, count: int) -> list[Any]:
        items = list(values.to_operand(sequence) if is_tensor(sequence) else sequence)
        if len(items) > count:
            raise ValueError(f"too many values to unpack (expected {count})")
        if len(items) < count:
            raise ValueError(f"not enough values to unpack (expected {count}, got {len(items)})")
        return [*map(as_taken, items)]

    def _unwind(self, env: Environment, error: BaseException) -> None:
        for manager in reversed(env.get(_ENTERED, ())):
            details = type(error), error, error.__traceback__
            if self.call_method(manager, "__exit__", details, {}):
                raise CompileError(
                    f"a {type(manager).__name__} tries to suppress an error, "
                    "which compiled code cannot go on from",
                    remedy="Move the `with` to a function marked @torch.jit.ignore.",
                ) from error
        autocast.leave_blocks_after(env.get(_AUTOCAST_DEPTH, autocast.depth()))

    def run_operator(self, node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        """A node that is neither structure nor a builtin."""
        torch_ops = _torch_ops()
        if torch_ops is None:
            raise CompileError(
                f"`{node.kind}` cannot run natively here, and torch is not installed to run it"
            )
        if not torch_ops.can_run(node.kind):
            raise CompileError(f"unknown operator `{node.kind}`")
        result = torch_ops.run(node.kind, args, kwargs)
        # As in a native region, arithmetic on arrays alone gives an array.
        operands = (*args, *kwargs.values())
        are_arrays = node.kind in OPERATORS and not any(map(is_torch_tensor, operands))
        return values.to_numpy(result) if are_arrays else result

    def get_attribute(self, owner: object, name: str) -> Any:
        return as_taken(getattr(owner, name))

    def set_attribute(self, owner: Any, name: str, value: object) -> None:
        value = value if isinstance(value, list | dict) else self._export(value)
        if is_module(owner):
            value = value if isinstance(value, list | dict) else values.to_operand(value)
        is_frozen = getattr(getattr(type(owner), "__dataclass_params__", None), "frozen", False)
        is_field = is_frozen and name in owner.__dataclass_fields__
        is_initialising = is_field and (
            name not in vars(owner) if hasattr(owner, "__dict__") else not hasattr(owner, name)
        )
        (object.__setattr__ if is_initialising else setattr)(owner, name, value)

    def call_python(
        self, function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Any:
        named = {name: self._export(value) for name, value in kwargs.items()}
        return as_taken(function(*map(self._export, args), **named))

    def _export(self, value: object) -> Any:
        """A value as Python expects it: with torch's dtypes, and closures that can be called."""
        if not isinstance(value, Bound | Function):
            return to_torch(value)
        if (
            isinstance(value, Bound)
            and value.how == "method"
            and _is_pythons(value[0], value.detail)
        ):
            return getattr(to_torch(value[0]), value.detail)

        def call(*args: object, **kwargs: object) -> Any:
            named = {name: as_taken(item) for name, item in kwargs.items()}
            return to_torch(self.call_method(value, "__call__", as_taken(args), named))

        call._torchscript_modifier = "ignore"  # type: ignore[attr-defined]
        return call


STRUCTURAL = frozenset(
    {
        Kind.GET_ATTR, Kind.SET_ATTR, Kind.CALL_FUNCTION, Kind.CALL_METHOD,
        Kind.LIST_CONSTRUCT, Kind.TUPLE_CONSTRUCT, Kind.LIST_UNPACK, Kind.TUPLE_UNPACK,
        Kind.CREATE_OBJECT, Kind.PYTHON_OP, Kind.RAISE, Kind.ATTEMPT, Kind.UNINITIALIZED,
        "aten::is_grad_enabled", "aten::set_grad_enabled",
        Kind.ENTER_AUTOCAST, Kind.EXIT_AUTOCAST, Kind.IS_AUTOCAST_ENABLED, Kind.AUTOCAST_DTYPE,
    }
)  # fmt: skip


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray)


def _must_see_function(node: Node, args: Sequence[Any]) -> bool:
    """A subclass of Tensor can tell `torch.add(x, y)` from `x + y`."""
    if node.written_as != "function" or not any(map(is_torch_tensor, args)):
        return False
    return any(map(_overrides().is_of_subclass, args))


def _is_pythons(owner: object, method: str) -> bool:
    return method.isidentifier() and not isinstance(owner, ArchiveObject | np.ndarray)


@cache
def _overrides() -> ModuleType:
    """Only graphs that were made from Python source, with torch, come to need it."""
    return importlib.import_module("lampwork.runtime.fallback.overrides")


@cache
def _torch_ops() -> ModuleType | None:
    return importlib.import_module("lampwork.hosts.torch.operators") if load_torch() else None
