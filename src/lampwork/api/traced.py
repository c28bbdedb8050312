"""The public faces of traced functions and modules."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from inspect import Parameter, Signature, signature
from typing import Any, Self

import lampwork.api.torchscript  # noqa: F401  (It lets the tracer read TorchScript callees.)
from lampwork.api.callables import Callable
from lampwork.api.torch_modules import ScriptModule, frozen_copy
from lampwork.api.trace_variants import UNTRACED, Variants, function_called
from lampwork.errors import GuardFailed
from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.lowering.function import ANY_ARGUMENTS, Function
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY
from lampwork.runtime.weights.ownership import Encodings, PrivateWeights


class TracedCalls(Function):
    """One method of one program, with its traces for each way of passing arguments."""

    def __init__(self, program: Any, method: str, weights: PrivateWeights | None) -> None:
        self.name, self.signature = getattr(program, "__name__", method), Signature()
        self.program, self.method, self.weights = program, method, weights
        self.variants: dict[tuple[int, tuple[str, ...]], Variants] = {}

    def for_call(self, count: int, keywords: Sequence[str]) -> Variants:
        if (key := (count, tuple(keywords))) not in self.variants:
            self.variants.setdefault(key, Variants(self.program, self.method, *key, self.weights))
        return self.variants[key]

    @property
    def graph(self) -> Graph:
        """That of the first call."""
        if not self.variants:
            raise AttributeError("it has not been called yet, and so has no graph")
        return next(iter(self.variants.values())).graph

    def call(
        self,
        builder: Builder,
        args: Sequence[Value],
        named: Keywords,
        captured: Sequence[Value] = (),
    ) -> Value:
        """A call into Python, which may trace again. It is inlined wherever it would not."""
        if self.weights:
            self.weights.hand_out(self.program)
        variants, program = self.for_call(len(args), tuple(named)), builder.constant(self.program)
        operands = (program, *args, *named.values())
        return builder.emit(Kind.PYTHON_OP, *operands, function=variants, traced=1)

    def settled(self, is_method: bool) -> Function:
        """The traces made so far. A call that none of them holds for raises `GuardFailed`."""
        for examples in itertools.islice(self.variants.values(), 1):
            examples.require_traces()
        traced = [variants for variants in self.variants.values() if variants.has_traces()]

        def build(graph: Graph) -> None:
            builder = Builder(graph)
            program = graph.add_input(ANY, "self") if is_method else builder.constant(self.program)
            args, named = graph.add_input(ANY, "args"), graph.add_input(ANY, "kwargs")
            keywords = builder.emit(Kind.TUPLE, builder.emit("aten::keys", named))
            form = builder.tuple([builder.emit("aten::len", args), keywords])

            def run(variants: Variants) -> Value:
                keys = map(builder.constant, variants.keywords)
                by_name = [builder.emit("aten::__getitem__", named, key) for key in keys]
                inputs = program, *builder.unpack(args, variants.count), *by_name
                return builder.emit(Kind.CALL_FUNCTION, *inputs, graph=variants.graph)

            def choose(candidates: list[Variants]) -> Value:
                if not candidates:
                    message, error = builder.constant(UNTRACED), builder.constant(GuardFailed)
                    builder.node(Kind.RAISE, message, error)
                    return builder.uninitialized()
                first, *others = candidates
                fits = builder.constant((first.count, first.keywords))
                test = builder.operator("aten::eq", form, fits)
                return builder.choose(test, lambda: run(first), lambda: choose(others))

            graph.set_outputs([choose(traced)])

        receiver = [Parameter("self", Parameter.POSITIONAL_ONLY)] * is_method
        return Function(
            self.name, Signature([*receiver, *ANY_ARGUMENTS.parameters.values()]), build
        )


class _Traced(Callable):
    _lampwork_calls: TracedCalls

    def executor_for(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        variants = self._lampwork_calls.for_call(len(args), tuple(kwargs))
        return variants, [self._lampwork_receiver, *args, *kwargs.values()]

    def _lampwork_function(self) -> Function:
        return self._lampwork_calls


class TracedFunction(_Traced):
    """A traced function, or one method of a traced module."""

    save = Callable._lampwork_save

    def __init__(self, calls: TracedCalls) -> None:
        super().__init__(calls.program, calls.method, calls.weights)
        self.__name__ = calls.name
        self._lampwork_calls = self._lampwork_target = calls

    @property
    def __signature__(self) -> Signature:
        """Libraries ask it which keywords they may pass."""
        return signature(function_called(self._lampwork_receiver, self._lampwork_name))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> Any:
        """Its traces are made again where it arrives."""
        return _traced_function, (self._lampwork_calls.program, self._lampwork_calls.method)

    def __repr__(self) -> str:
        return f"<lampwork trace of {self.__name__}>"


class TracedModule(_Traced, ScriptModule):
    """Methods that were not traced stay Python. A submodule is traced when it is first called."""

    _lampwork_traced: dict[str, TracedCalls]

    def __init__(self, module: Any, weights: PrivateWeights | None) -> None:
        ScriptModule.__init__(self, module, weights)
        calls = TracedCalls(module, "__call__", weights)
        self.__dict__.update(
            _lampwork_calls=calls, _lampwork_traced={"__call__": calls, "forward": calls}
        )

    def _lampwork_trace_method(self, name: str) -> TracedCalls:
        calls = TracedCalls(self._lampwork_receiver, name, self._lampwork_weights)
        return self._lampwork_traced.setdefault(name, calls)

    def _lampwork_saved_form(self) -> tuple[object, dict[str, Function]]:
        return self._lampwork_receiver, dict(self._lampwork_traced)

    def __reduce__(self) -> Any:
        """Its traces are made again where it arrives."""
        names = [name for name in self._lampwork_traced if name not in ("__call__", "forward")]
        return _traced_module, (self._lampwork_receiver, self._lampwork_encodings(), names)

    def _lampwork_method(self, name: str) -> Any:
        if name in self._lampwork_traced and name not in self._lampwork_methods:
            self._lampwork_methods[name] = TracedFunction(self._lampwork_traced[name])  # type: ignore[assignment]
        return self._lampwork_methods.get(name)

    @classmethod
    def _lampwork_lower_call(
        cls, builder: Builder, this: Value, name: str, args: Sequence[Value], named: Keywords
    ) -> Value:
        table = builder.get_attribute(this, "_lampwork_traced"), builder.constant(name)
        return builder.choose(
            builder.operator("aten::__contains__", *table),
            lambda: builder.call_method(
                builder.emit("aten::__getitem__", *table), "__call__", *args, named=named
            ),
            lambda: ScriptModule._lampwork_lower_call(builder, this, name, args, named),
        )

    def _lampwork_take_traces_of(self, other: TracedModule) -> Self:
        """Traces name everything by its path from the module, so they hold for a copy of it."""
        for name, calls in other._lampwork_traced.items():
            for key, variants in calls.variants.items():
                self._lampwork_trace_method(name).for_call(*key).take_traces_of(variants)
        return self

    def __copy__(self) -> Self:
        return super().__copy__()._lampwork_take_traces_of(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return super().__deepcopy__(memo)._lampwork_take_traces_of(self)


def _traced_function(program: object, method: str) -> TracedFunction:
    return TracedFunction(TracedCalls(program, method, None))


def _traced_module(
    module: object, encodings: Encodings | None, methods: Sequence[str]
) -> TracedModule:
    weights = None if encodings is None else frozen_copy(module, encodings)
    traced = TracedModule(weights.root if weights else module, weights)
    for name in methods:
        traced._lampwork_trace_method(name)
    return traced
