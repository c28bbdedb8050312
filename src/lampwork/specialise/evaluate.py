"""Runs a graph on symbols: inlines calls, folds what is known, and records the rest."""

from __future__ import annotations

import operator
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import NoReturn

from lampwork.errors import GuardFailed, NotNative
from lampwork.ir.containers import copied
from lampwork.ir.graph import Block, Graph, Node, Value, split_arguments
from lampwork.ir.kinds import Kind
from lampwork.ir.types import TENSOR
from lampwork.ops.builtins.objects import ArchiveObject, Blueprint, Bound
from lampwork.ops.builtins.table import exception_class, is_misread
from lampwork.ops.quantized_values import Quantized
from lampwork.ops.symbolic.emission import Failure, Text, emit, require
from lampwork.ops.symbolic.host_objects import HostObject, Local, NeverNative
from lampwork.ops.symbolic.joins import UNDEFINED
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract, leaves, parts
from lampwork.specialise import autocast, quantized, reinterpreting
from lampwork.specialise.branches import branch
from lampwork.specialise.containers import (
    PythonError,
    require_steady_values,
    stand_in,
)
from lampwork.specialise.contents import CONTENTS
from lampwork.specialise.declared import require_declared_types
from lampwork.specialise.errors import Catcher, Caught, catching, check_uncaught, follow_marker
from lampwork.specialise.frames import Context, Environment, Frame, Liveness, returned, spread
from lampwork.specialise.heap import assign_attribute, make_container, opened, read_attribute
from lampwork.specialise.host_calls import call_host, emit_call, warn_on_leaving
from lampwork.specialise.list_slices import slice_of_list
from lampwork.specialise.lists import native_list
from lampwork.specialise.loops import loop
from lampwork.specialise.merging import Finish
from lampwork.specialise.numpy_scalars import as_number
from lampwork.specialise.operations import run_and_record
from lampwork.specialise.pieces import run_on_pieces
from lampwork.specialise.python_objects import (
    asked,
    attribute_taken_for_tensors,
    has_setter,
    is_tensor_against_none,
    may_ask,
    special_method,
    with_arrays_as_tensors,
)
from lampwork.specialise.sequences import on_long_sequence
from lampwork.specialise.state import Diverged, State
from lampwork.specialise.walks import counted, has_item

__all__ = ["Environment", "Evaluator"]

_MOST_NESTED_CALLS = 128
# Inlining, unrolling and retrying multiply. This bounds them all, and so keeps compiling linear.
_MOST_COPIES_OF_A_NODE = 1 << 13
# Recursion that branches grows exponentially, and each level that is interpreted tries it again.
_MOST_RECURSIVE_CALLS = 256
# torch's context managers, and a file's copies of them. An error restores the modes without them.
_MODE_SWITCHES = ("no_grad", "enable_grad", "set_grad_enabled", "autocast")
NO_KEYWORDS: Mapping[str, Abstract] = MappingProxyType({})


class Evaluator:
    def __init__(self, state: State) -> None:
        self.state, self.recorder = state, state.recorder
        self.context = Context()
        self.frames: list[Frame] = []
        self.runs: Counter[Block] = Counter()
        self.recursive_calls = 0
        self.liveness = Liveness()

    def run_fragment(
        self, nodes: Sequence[Node], outputs: Sequence[Value], env: Environment
    ) -> None:
        """Write the whole program. A NotNative says which of `nodes` is in the way."""
        try:
            with self.state.trace.active(), suppress(Diverged):
                self.leave(self._run(Frame(nodes, outputs, env, self.context)))
        except (NotNative, RecursionError) as cause:
            error = cause if isinstance(cause, NotNative) else NotNative("it nests too deeply")
            error.node = error.node or self.state.top_node
            raise error from None

    def leave(self, results: Sequence[Abstract]) -> NoReturn:
        self.state.leave(tuple(results))

    def run_block(self, block: Block, args: Sequence[Abstract], env: Environment) -> list[Abstract]:
        self.runs[block] += 1
        if self.runs[block] > _MOST_COPIES_OF_A_NODE:
            raise NeverNative("it would have to be inlined or unrolled too many times")
        env.update(zip(block.inputs, args, strict=True))
        return self._run(Frame(block.nodes(), block.outputs, env, self.context))

    def _run(self, frame: Frame) -> list[Abstract]:
        self.frames.append(frame)
        try:
            while frame.position < len(frame.nodes):
                if len(self.frames) == 1:
                    self.state.top_node = frame.nodes[frame.position]
                self.run_node(frame.nodes[frame.position], frame.env)
                frame.position += 1
        finally:
            self.frames.pop()
        return [frame.env[value] for value in frame.outputs]

    def _finisher(self) -> Finish | None:
        """What follows a node inside a loop includes the later steps, and cannot be copied."""
        enclosing = (frame.nodes[frame.position] for frame in self.frames[:-1])
        is_in_loop = any(node.kind == Kind.LOOP for node in enclosing)
        return None if is_in_loop or self.state.catchers else self._finish

    def _finish(self, values: Sequence[Abstract]) -> NoReturn:
        """Run all that follows the present node, and leave the frames as they were."""
        frames, context, top_node = self.frames, self.context, self.state.top_node
        try:
            for depth, frame in reversed(list(enumerate(frames))):
                node = frame.nodes[frame.position]
                values = values if node.blocks else spread(node, returned(values))
                frame.env.update(zip(node.outputs, values, strict=True))
                self.frames, self.context = frames[:depth], frame.context
                values = self._run(replace(frame, position=frame.position + 1))
            self.leave(values)
        finally:
            self.frames, self.context, self.state.top_node = frames, context, top_node

    def run_node(self, node: Node, env: Environment) -> None:
        calls = self.context.calls
        source = node.source.called_from(calls) if node.source else calls
        self.state.trace.source = self.recorder.source = source
        args, kwargs = split_arguments(node, env.__getitem__)
        try:
            env.update(zip(node.outputs, self._outputs(node, args, kwargs, env), strict=True))
        except NotNative as error:
            error.is_in_branch |= error.culprit in (None, node) and self.recorder.is_in_branch
            error.blame(node, source)
            raise
        except PythonError as certain:
            cause = certain.error
            is_text = len(cause.args) == 1 and isinstance(cause.args[0], str)
            self._raise(cause.args[0] if is_text else str(cause), type(cause))

    def _outputs(
        self, node: Node, args: list[Abstract], kwargs: dict[str, Abstract], env: Environment
    ) -> Sequence[Abstract]:
        state, run = self.state, partial(self.run_block, env=env)
        args = with_arrays_as_tensors(state, node, args)
        match node.kind:
            case Kind.IF:
                return branch(state, node, as_number(state, args[0]), run, self._finisher())
            case Kind.LOOP:
                args[:2] = [as_number(state, arg) for arg in args[:2]]
                progress = counted(state, node, args, env, self._apply)
                return loop(state, node, progress, run, self._finisher())
            case Kind.HAS_ITEM:
                return [has_item(state, node, [*args, *kwargs.values()], env, self._apply)]
            case Kind.LIST_UNPACK | Kind.TUPLE_UNPACK:
                return self._unpack(node, args[0])
            case Kind.ATTEMPT:
                return self._attempt(node, *args)
            case Kind.ENTER_TRY | Kind.EXIT_TRY:
                self.recorder.add(node.kind, args)
                return follow_marker(state.catchers, args)
            case Kind.HOST_CALL:
                return emit_call(state, node.attributes["site"], *args).leaves
        result = self._result(node, args, kwargs)
        is_unseen = isinstance(result, (list, dict)) and not state.has_seen(result)
        if is_unseen and not any(result is part for part in parts(args)):
            is_native = node in state.choices.native_lists or "native" in node.attributes
            if is_native and isinstance(result, list):
                result = native_list(state, result)
            elif node in state.choices.heap_containers or isinstance(result, OrderedDict):
                result = make_container(state, result)
            else:
                state.note_made(result, node)
        return spread(node, result)

    def _result(self, node: Node, args: list[Abstract], kwargs: dict[str, Abstract]) -> Abstract:
        state = self.state
        match node.kind:
            case Kind.CONSTANT:
                return self.recorder.adopt(state.caller.constant(node.attributes.get("value")))
            case Kind.UNINITIALIZED:
                return UNDEFINED
            case Kind.LIST_CONSTRUCT | Kind.TUPLE_CONSTRUCT:
                require_steady_values(args)
                return list(args) if node.kind == Kind.LIST_CONSTRUCT else tuple(args)
            case Kind.CALL_FUNCTION:
                graph = node.attributes["graph"]
                fits = graph.assumptions.describes([*map(stand_in, args)], _is_tensor_type)
                if not fits:  # An edit to the graph as annotated changes what such a call does.
                    state.caller.depend_on(state.caller.current(graph, True))
                return self._inline(state.caller.current(graph, fits), args)
            case Kind.CALL_METHOD:
                return self._call_method(node.attributes["name"], args, kwargs)
            case Kind.GET_ATTR:
                return self._get_attribute(args[0], node.attributes["name"])
            case Kind.SET_ATTR if has_setter(args[0], node.attributes["name"]):
                return self._call_method(f"{node.attributes['name']}=", args)
            case Kind.SET_ATTR:
                return assign_attribute(state, args[0], node.attributes["name"], args[1])
            case Kind.CREATE_OBJECT:
                return Local(object.__new__(args[0]), state.top_node)
            case Kind.OBJECT if args[0] is OrderedDict and not args[1]:
                return OrderedDict(opened(state, args[2]))
            case Kind.OBJECT:
                require(not self.context.is_in_trace, "a trace that it calls returns an object")
                return Blueprint(*args)
            case Kind.PYTHON_OP if "traced" in node.attributes:
                # Only where its guards hold: if one can fail, it must be called, to trace again.
                graph = state.caller.graph_of(node.attributes["function"])
                return self._inline(graph, args, is_trace=True)
            case Kind.PYTHON_OP if may_ask(state, node, [*args, *kwargs.values()]):
                return asked(state, node, [*args, *kwargs.values()])
            case Kind.PYTHON_OP:
                name = getattr(node.attributes["function"], "__qualname__", "a function")
                name = node.attributes.get("title", name)
                reason = f": {why}" if (why := node.attributes.get("reason")) else ""
                refusal = NeverNative(f"it calls {name} in Python{reason}")
                return self._fall_back(node, [*args, *kwargs.values()], refusal)
            case Kind.EARLY_RETURN:
                self.leave(args)
            case Kind.RAISE:
                self._raise(args[0], exception_class(args[1] if len(args) > 1 else None))
            case "aten::warn" if warn_on_leaving(state, args, kwargs):
                return None
            case "aten::eq" | "aten::ne" if is_tensor_against_none(node, args):
                return node.kind == "aten::ne"
            case "aten::is_grad_enabled":
                return state.grad_enabled()
            case kind if kind in autocast.KINDS:
                return autocast.follow(state, kind, args)
            case Kind.TUPLE if args and isinstance(args[0], NativeList) and args[0].is_tuple:
                return args[0]
            case "aten::set_grad_enabled":
                state.grad_mode, state.grad_setter = bool(args[0]), state.top_node
                return None
            case "aten::list" | Kind.TUPLE if args and isinstance(args[0], Tensor) and args[0].rank:
                rows = self._result(Node("aten::unbind"), args, {})
                if isinstance(rows, NativeList):
                    return self._result(node, [rows], {})
                return list(rows) if node.kind == "aten::list" else tuple(rows)
            case Kind.REQUIRES_GRAD if isinstance(args[0], Tensor):
                return state.caller.requires_grad(args[0])
        if name := attribute_taken_for_tensors(node, args):
            return self._get_attribute(args[0], name)
        if method := special_method(node, args):
            result = self._call_method(*method, kwargs)
            is_declined = stand_in(result) is NotImplemented
            require(not is_declined, "an object's own operator declines its operand")
            return result
        if (found := run_on_pieces(state, node.kind, args, kwargs, self._run_ours)) is not None:
            return found
        if (
            found := slice_of_list(state, node.kind, args, self._run_ours, self._apply)
        ) is not None:
            return found
        if is_misread(node, [*args, *kwargs.values()], lambda x: isinstance(x, Tensor)):
            raise NeverNative("it is given no tensor to work on")
        if not state.choices.calls:
            return self._in_modes(node, args, kwargs)
        try:
            with state.attempt():
                return self._in_modes(node, args, kwargs)
        except NotNative as refusal:
            return self._fall_back(node, [*args, *kwargs.values()], refusal)

    def _in_modes(self, node: Node, args: list[Abstract], kwargs: dict[str, Abstract]) -> Abstract:
        if not autocast.applies(self.state, node.kind, kwargs):
            return self._operator(node, args, kwargs)
        args, kwargs = autocast.cast_operands(self.state, node.kind, args, kwargs, self._apply)
        with autocast.suspended(self.state):
            return self._operator(node, args, kwargs)

    def _fall_back(self, node: Node, operands: Sequence[Abstract], refusal: NotNative) -> Abstract:
        state = self.state
        is_enclosed = state.catchers or state.autocasts  # The host would know of neither.
        if not state.choices.calls or is_enclosed or node is not self.frames[-1].node:
            raise refusal
        refusal.is_in_branch = self.recorder.is_in_branch
        return call_host(state, self.frames, self.liveness, operands, refusal)

    def _run_ours(self, graph: Graph, args: Sequence[Abstract]) -> list[Abstract]:
        env = dict(zip(graph.inputs, args, strict=True))
        return self._run(Frame(graph.nodes(), graph.outputs, env, self.context))

    def _apply(self, kind: str, /, *args: Abstract, **kwargs: Abstract) -> Abstract:
        return self._operator(Node(kind), list(args), kwargs)

    def _call_method(
        self, name: str, args: Sequence[Abstract], named: Mapping[str, Abstract] = NO_KEYWORDS
    ) -> Abstract:
        """Only the interpreter calls `__exit__` on an error, so it must see the whole of any `with`
        that native code could leave half way."""
        state, receiver = self.state, stand_in(args[0])
        graph = state.caller.resolve_call(receiver, name, len(args) - 1, tuple(named))
        args = [*args, *named.values()]
        cls = type(receiver)
        is_torchs = isinstance(receiver, ArchiveObject) or cls.__module__.endswith(".autocast_mode")
        if is_torchs and cls.__name__ in _MODE_SWITCHES:
            return self._inline(graph, args)
        if name == "__exit__":
            if not state.managers:
                raise NeverNative("its `with` was entered outside native code")
            state.managers = state.managers[:-1]
        result = self._inline(graph, args)
        if name == "__enter__":
            state.managers += (state.top_node,)
        return result

    def _inline(self, graph: Graph, args: Sequence[Abstract], is_trace: bool = False) -> Abstract:
        self.state.caller.depend_on(graph)
        return self._enter(graph, args, is_trace)

    def _enter(self, graph: Graph, args: Sequence[Abstract], is_trace: bool = False) -> Abstract:
        """A graph that the compiler itself has written needs no more than this."""
        outer = self.context
        if outer.depth >= _MOST_NESTED_CALLS:
            raise NeverNative("its calls nest too deeply to inline")
        # Modules that nest share their graphs too, but are no more than the objects that exist.
        if graph in outer.graphs and not any(isinstance(arg, HostObject) for arg in args):
            self.recursive_calls += 1
            if self.recursive_calls > _MOST_RECURSIVE_CALLS:
                raise NeverNative("it recurses too many times to inline")
        require_declared_types(graph, args)
        self.context = Context(
            self.recorder.source,
            outer.depth + 1,
            outer.is_in_trace or is_trace,
            outer.graphs | {graph},
        )
        try:
            return returned(self.run_block(graph, args, {}))
        finally:
            self.context = outer

    def _attempt(
        self, node: Node, body: Abstract, classes: Abstract, handler: Abstract, *args: Abstract
    ) -> list[Abstract]:
        state = self.state
        are_known = all(isinstance(x, (type, tuple)) for x in parts(classes))
        require(are_known, "an `except` names what is not a class")
        is_error_read = bool(node.outputs[1].uses)
        is_intact = None if handler is None else self._lend(handler)
        handler = handler if is_intact else None
        catcher = Catcher(classes, None if is_error_read else state.trace.block, handler, is_intact)
        if handler is not None:
            self.recorder.add(Kind.ENTER_TRY, [classes, handler])
        grad_mode, autocasts, managers = state.grad_mode, state.autocasts, state.managers
        try:
            with catching(state.catchers, catcher):
                results = [-1, None, self._call_method("__call__", [body, *args])]
        except Caught as caught:
            if caught.catcher is not catcher:
                raise
            require(state.managers == managers, "an `__exit__` has to see an error")
            state.grad_mode, state.autocasts = grad_mode, autocasts
            results = [caught.handler, None, None]
        if handler is not None:
            self.recorder.add(Kind.EXIT_TRY, [])
        return results

    def _lend(self, handler: Abstract) -> Callable[[], bool] | None:
        """Record what a handler holds. The result says whether that is still as it was recorded."""
        state = self.state

        def held() -> list[Abstract]:
            objects = state.reachable(handler).values()
            return [x for each in objects for value in each.values() for x in parts(value)]

        containers = [x for x in parts(handler) if isinstance(x, (list, dict))]
        for container in containers:  # Another handler may hold it too, and must see any change.
            state.move_to_heap(container)
        if containers or any(isinstance(x, NativeList) for x in parts(handler)):
            return None
        state.let_out(handler)
        before = held()

        def is_intact() -> bool:
            now = held()
            return len(now) == len(before) and all(map(operator.is_, now, before))

        return is_intact

    def _message(self, make: Bound) -> Abstract:
        """Its text if native code can make that, and otherwise the function, to call on leaving."""
        state, source = self.state, self.recorder.source
        attributes = dict(state.attributes)
        try:
            with state.attempt(), catching(state.catchers, Catcher([BaseException], None)):
                message = self._call_method("__call__", [make])
                require(isinstance(message, (str, Text)), "it is not a text")
                return message
        except NotNative:
            state.attributes = attributes
            state.let_out(make)
            return (copied(make, {}),)
        finally:
            state.trace.source = self.recorder.source = source

    def _raise(self, message: Abstract, error: type[BaseException]) -> NoReturn:
        check_uncaught(self.state.catchers, error, self.state.trace.block)
        message = self._message(message) if isinstance(message, Bound) else message
        if self.context.is_in_trace and error is GuardFailed:
            raise NotNative(f"{message}, which may not hold")
        is_late = type(message) is tuple and len(message) == 1 and isinstance(message[0], Bound)
        require(is_late or isinstance(message, (str, Text)), "its message is not a string")
        self.recorder.add(Kind.RAISE, [message, error])
        text = (
            message if isinstance(message, Text) else Text("{}", message if is_late else (message,))
        )
        emit(self.state.exit_for(Failure(error, text)))
        raise Diverged

    def _unpack(self, node: Node, sequence: Abstract) -> Sequence[Abstract]:
        # A specialised graph unpacks a quantized tensor into its parts, and a program into rows.
        is_quantized = type(sequence) is Quantized and not self.state.choices.is_specialised
        if is_quantized or (isinstance(sequence, Tensor) and sequence.rank):
            sequence = self._apply("aten::unbind", sequence)
        sequence = opened(self.state, sequence)
        is_known = isinstance(sequence, (list, tuple, range, str, dict))
        require(is_known, "it unpacks something of unknown length")
        if (count := len(sequence)) != (wanted := len(node.outputs)):
            excess = "too many" if count > wanted else "not enough"
            self._raise(f"{excess} values to unpack (expected {wanted}, got {count})", ValueError)
        return list(sequence)

    def _get_attribute(self, owner: Abstract, name: str) -> Abstract:
        state = self.state
        if (graph := state.caller.resolve_attribute(stand_in(owner), name)) is not None:
            return self._inline(graph, [owner])
        if not isinstance(owner, (HostObject, Local)):
            require(not leaves(owner), "it reads an attribute of a run-time value")
            owner = HostObject(owner)
        elif isinstance(owner, Local) and (owner, name) not in state.attributes:
            if name != "__dict__":
                return self._get_attribute(type(owner.value), name)
            own = ((key, x) for (o, key), x in state.attributes.items() if o is owner)
            # It is a copy, so it gets no maker, and nothing may change it.
            return state.note_made({key: x for key, x in own if key != CONTENTS}, None)
        return read_attribute(state, owner, name)

    def _operator(
        self, node: Node, args: list[Abstract], kwargs: Mapping[str, Abstract]
    ) -> Abstract:
        """A builtin or a tensor operator."""
        state = self.state
        is_set = node.kind == Kind.UNCHECKED_CAST or not any(x is UNDEFINED for x in args)
        require(is_set, "a value is unset")
        if quantized.applies(state, node.kind, args, kwargs):
            return quantized.run_form(state, node.kind, args, kwargs, self._apply)
        if reinterpreting.may_copy(node, [*args, *kwargs.values()]):
            return self._apply("aten::view_copy", *args, **kwargs)
        if (found := on_long_sequence(state, node, args, self._apply)) is not None:
            return found
        return run_and_record(state, node, args, kwargs)


def _is_tensor_type(example: object) -> bool:
    return example is TENSOR
