"""The public functions and methods, and the path that every call of one takes."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial, update_wrapper
from inspect import Signature
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

from lampwork.api.examples import Example, example_of
from lampwork.api.script_executor import ScriptExecutor
from lampwork.dispatch.executor import Executor
from lampwork.dispatch.reporting import Label
from lampwork.errors import CompileError
from lampwork.frontend.lowering.function import Compiled, Function
from lampwork.frontend.resolve import resolve_call
from lampwork.hosts.torch.dynamo import hidden_from_dynamo, tell_dynamo
from lampwork.hosts.torch.loaded import is_torch_loaded, load_torch
from lampwork.ir.graph import Graph
from lampwork.ir.kinds import Kind
from lampwork.ops.builtins.objects import Bound, bound_class
from lampwork.runtime.python_code import PythonCode
from lampwork.runtime.weights.ownership import PrivateWeights

if TYPE_CHECKING:
    from lampwork.api.traced import TracedCalls

T = TypeVar("T")
Reduced: TypeAlias = str | tuple[object, ...]  # What `pickle` asks for.


class Callable(Compiled):
    """Calls one method of one receiver, with an executor for each way of passing arguments.

    Its attributes have a prefix, because a compiled module also shows those of the user's own.
    """

    # As a slot, it can hold a closure over the last executor, which halves the cost of a call.
    __slots__ = ("__call__",)

    __call__: Any
    _lampwork_receiver: Any
    _lampwork_name: str
    _lampwork_weights: PrivateWeights | None
    _lampwork_executors: dict[object, ScriptExecutor]
    _lampwork_examples: dict[object, Example]  # The first call that each executor was given.

    def __init__(self, receiver: object, name: str, weights: PrivateWeights | None) -> None:
        vars(self).update(
            _lampwork_receiver=receiver,
            _lampwork_name=name,
            _lampwork_examples={},
            _lampwork_weights=weights,
            _lampwork_executors={},
        )
        object.__setattr__(self, "__call__", self._lampwork_call)
        tell_dynamo()

    @hidden_from_dynamo
    def _lampwork_call(self, /, *args: object, **kwargs: object) -> object:
        executor, everything = self.executor_for(args, kwargs)
        if not kwargs:
            call_again = _shortcut(len(args))(executor, everything[0], self._lampwork_call)
            object.__setattr__(self, "__call__", call_again)
        return executor.call(*everything)

    def executor_for(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Executor, list[Any]]:
        """The executor of this call, and the arguments of its graph."""
        key = (len(args), *kwargs) if kwargs else len(args)
        receiver, executors = self._lampwork_receiver, self._lampwork_executors
        if key not in executors:
            own = self._lampwork_function()
            if own and own is not receiver and self._lampwork_weights:
                # Finding these out while specialising would mean doing all of that twice.
                for name in _assigned_by(own.graph):
                    self._lampwork_weights.note_write(receiver, name)
            form = self._lampwork_name, len(args), tuple(kwargs)
            resolve = partial(resolve_call, receiver, *form, own)
            label = _label(receiver, own, len(args), kwargs)
            executor = ScriptExecutor(resolve(), self._lampwork_weights, resolve, label)
            if own and (program := self._lampwork_python()) is not None:
                executor.new_traces = partial(_new_traces, own, program, *form, executor.weights)
            executors[key] = executor
            self._lampwork_examples[key] = example_of(args, kwargs)
        return executors[key], [receiver, *args, *kwargs.values()]

    def _lampwork_function(self) -> Function | None:
        """The function whose graph `graph` shows, and which calls therefore run."""
        raise NotImplementedError

    def _lampwork_python(self) -> object:
        """The Python function or module that was scripted, if one was."""
        return None

    def _lampwork_traces(self) -> TracedCalls | None:
        """The traces that run in the script's place, if every call so far has used them."""
        found = [x.traces or x.untried for x in self._lampwork_executors.values()]
        if not found or None in found:
            return None
        from lampwork.api.traced import TracedCalls

        calls = TracedCalls(self._lampwork_python(), self._lampwork_name, self._lampwork_weights)
        calls.variants = {(x.count, x.keywords): x for x in found if x}
        return calls

    def _lampwork_traced_form(self) -> Compiled | None:
        """The same program as `lw.trace` would have given it, if traces are running it."""
        if (calls := self._lampwork_traces()) is None:
            return None
        from lampwork.api.traced import TracedFunction

        return TracedFunction(calls)

    @property
    def graph(self) -> Graph:
        """The program as written. Editing it changes what the next call runs."""
        function = self._lampwork_function()
        if function is None:
            raise AttributeError("there is no compiled `forward`, and so no graph")
        return function.graph

    def graph_for(self, /, *args: object, **kwargs: object) -> Graph:
        """The program as optimised for these arguments."""
        executor, everything = self.executor_for(args, kwargs)
        return executor.graph_for(*everything)

    def _lampwork_save(self, /, *args: Any, **kwargs: Any) -> None:
        """The same as `lw.save(self, path_or_file)`."""
        from lampwork.api.saving import save

        save(self, *args, **kwargs)

    def __reduce__(self) -> Reduced:
        """As the bytes of its file, so that it runs where its source is unknown."""
        from lampwork.api.saving import to_bytes

        try:
            return _from_bytes, (to_bytes(self, is_whole=True), is_torch_loaded())
        except CompileError:
            if self._lampwork_is_from_file:
                raise
            return self._lampwork_reduce_to_python()

    def _lampwork_reduce_to_python(self) -> Reduced:
        """For one that calls into Python: the original is pickled, and compiled on arrival."""
        raise NotImplementedError

    def _lampwork_share(self, value: T) -> T:
        if self._lampwork_weights:
            self._lampwork_weights.hand_out(value)
        return value

    @cached_property
    def _lampwork_shared_receiver(self) -> Any:
        return self._lampwork_share(self._lampwork_receiver)


def _new_traces(script: Function, *call: Any) -> Any:
    from lampwork.api.script_traces import ScriptTraces

    return None if script.graph.assumptions.is_edited else ScriptTraces(*call)


def _label(receiver: object, own: Function | None, count: int, keywords: Iterable[str]) -> Label:
    parameters = [*own.signature.parameters.values()][own is not receiver :] if own else []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][:count]
    names += [f"args[{n}]" for n in range(len(names), count)]
    name = own.name.rpartition(".")[2] if own else "forward"
    owner = "" if own is receiver else f"{type(receiver).__name__}."
    return Label(owner + name, ["self", *names, *keywords], has_receiver=True)


def _run_closure(closure: Bound, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    from lampwork.runtime.fallback.interpreter import Interpreter

    graph = resolve_call(closure, "__call__", len(args), tuple(kwargs))
    return Interpreter().call(graph, [closure, *args, *kwargs.values()])


Bound.run = _run_closure


@cache
def _shortcut(count: int) -> Any:
    """Makes a function that passes so many arguments to an executor, and any other call elsewhere.
    With the arguments spelled out, Python makes the inner call without leaving its interpreter."""
    code, names = PythonCode(), [f"a{n}" for n in range(count)]
    absent, listed = code.constant(object()), "".join(f"{name}, " for name in names)
    parameters = "".join(f"{name}={absent}, " for name in names) + "/, " * bool(names)
    lines = [
        "def shortcut(executor, receiver, otherwise):",
        f" def call({parameters}*more, **named):",
        f"  if more or named{f' or {names[-1]} is {absent}' if names else ''}:",
        f"   return otherwise(*[a for a in ({listed}) if a is not {absent}], *more, **named)",
        "  run = executor.call",
        f"  return run(receiver, {listed})",
        " return call",
    ]
    shortcut = code.define(lines, "shortcut")
    hidden_from_dynamo(shortcut(None, None, None))  # All that it makes share their code.
    return shortcut


def _assigned_by(method: Graph) -> Iterator[str]:
    """The attributes of its own receiver that it may assign."""
    for node in method.walk():
        if node.kind == Kind.SET_ATTR:
            owner = node.inputs[0]
            owner = owner.node.inputs[0] if owner.node.kind == Kind.ARCHIVE_OBJECT else owner
            if owner is method.inputs[0]:
                yield node.attributes["name"]


def _from_bytes(content: bytes, with_torch: bool) -> object:
    from lampwork.api.loading import load

    if with_torch:
        load_torch()
    return load(io.BytesIO(content))


class CompiledFunction(Callable):
    save = Callable._lampwork_save

    def __init__(self, function: Function, weights: PrivateWeights | None = None) -> None:
        super().__init__(function, "__call__", weights)
        self._lampwork_target = function

    def _lampwork_function(self) -> Function:
        function: Function = self._lampwork_receiver
        return function

    def __get__(self, instance: object, owner: type | None = None) -> Self | MethodType:
        return self if instance is None else MethodType(self, instance)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<lampwork function {self._lampwork_receiver.name}>"


class LoadedFunction(CompiledFunction):
    _lampwork_is_from_file = True

    def __init__(self, function: Function, weights: PrivateWeights | None = None) -> None:
        super().__init__(function, weights)
        self.__name__ = function.name


class ScriptFunction(CompiledFunction):
    __qualname__: str
    __wrapped__: Any

    def __init__(self, python: FunctionType, function: Function) -> None:
        update_wrapper(self, python, updated=())
        super().__init__(function)

    def _lampwork_python(self) -> object:
        return self.__wrapped__

    def _lampwork_reduce_to_python(self) -> Reduced:
        from lampwork.api.scripting import script

        is_decorated = self.__wrapped__.__globals__.get(self.__qualname__) is self
        return self.__qualname__ if is_decorated else (script, (self.__wrapped__,))


class ScriptMethod(Callable):
    def __init__(self, module: Callable, name: str, function: Function) -> None:
        super().__init__(module._lampwork_receiver, name, module._lampwork_weights)
        self.__self__, self.__name__ = module, name
        self._function = function

    def _lampwork_function(self) -> Function:
        return self._function

    def _lampwork_state(self) -> object:
        return self.__self__

    def _lampwork_python(self) -> object:
        return self.__self__._lampwork_python()

    @property
    def __signature__(self) -> Signature:
        _, *parameters = self._function.signature.parameters.values()
        return Signature(parameters)

    @property
    def _lampwork_target(self) -> object:  # type: ignore[override]
        return bound_class("method", self.__name__)((self._lampwork_shared_receiver,))

    def __reduce__(self) -> Reduced:
        return getattr, (self.__self__, self.__name__)

    def __repr__(self) -> str:
        return f"<lampwork method {type(self._lampwork_receiver).__name__}.{self.__name__}>"
