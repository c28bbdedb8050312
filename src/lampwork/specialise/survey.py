"""Which nodes of a graph cannot run natively, judged by the types of its inputs alone.

The evaluator runs on symbols made from those types. A node that it refuses is noted, and from then
on stands for whatever its outputs declare, so that one refusal does not hide the next.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from lampwork.errors import NotNative
from lampwork.frontend.constants import is_definition, is_immutable
from lampwork.frontend.resolve import resolve_attribute, resolve_call
from lampwork.hosts.torch.autocast import block_dtype
from lampwork.hosts.torch.constants import from_torch
from lampwork.ir.assumptions import current
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, INDEX, Var, as_expr
from lampwork.ir.expr.buffers import Buffer, Origin
from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.ir.hints import TYPICAL_SIZE
from lampwork.ir.kinds import Kind
from lampwork.ir.literals import is_array, type_of_array
from lampwork.ir.loops.program import Program
from lampwork.ir.types import NamedType, TensorType, Type
from lampwork.ops.builtins.table import builtin_named
from lampwork.ops.custom import USER_DEFINED
from lampwork.ops.quantized import FORMS
from lampwork.ops.symbolic.layout import dense_strides
from lampwork.ops.symbolic.scalars import FLOAT, MAX_SIZE, Size, Sym
from lampwork.ops.symbolic.table import overloads
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.specialise.evaluate import Environment, Evaluator
from lampwork.specialise.state import Choices, Diverged, Restart, State

_NUMBERS = {"int": (INDEX, 1), "float": (FLOAT, 1.0), "bool": (BOOL, True)}
_GRAD_MODE = ("aten::is_grad_enabled", "aten::set_grad_enabled")


class _Untold(NotNative):
    """A value of which too little is declared. Its text, if any, is held against its users."""


def refusals(graph: Graph) -> list[tuple[Node, str]]:
    """Each node that cannot run natively and why, in the graph's order.

    For a refusal inside a graph that is called, the node is the call.
    """
    choices, reasons = Choices(branches=True), dict[Node, str]()
    while True:
        with suppress(Restart):
            state = State(_Declarations(), choices, graph.name)
            _Survey(state, graph, reasons).run()
            return [(node, reasons[node]) for node in graph.walk() if reasons.get(node)]


class _Survey(Evaluator):
    def __init__(self, state: State, graph: Graph, reasons: dict[Node, str]) -> None:
        super().__init__(state)
        self.graph, self.reasons = graph, reasons  # An empty reason marks a node as unjudged.
        self.declarations = _Declarations()
        self.culprits: dict[NotNative, Node] = {}  # The innermost of the graph's own nodes.

    def run(self) -> None:
        env = {value: self._declared(value, is_input=True) for value in self.graph.inputs}
        self.run_fragment(self.graph.nodes(), self.graph.outputs, env)

    def leave(self, results: Sequence[Any]) -> NoReturn:
        raise Diverged

    def run_block(self, block: Block, args: Sequence[Any], env: Environment) -> list[Any]:
        results = super().run_block(block, args, env)
        if untold := [result for result in results if isinstance(result, _Untold)]:
            raise _Untold(*untold[0].args)
        return results

    def run_node(self, node: Node, env: Environment) -> None:
        if node.block is None or node.block.graph is not self.graph:
            return super().run_node(node, env)
        # Loops answer a refusal by peeling, so only one that reaches the top level is final.
        while node.block is self.graph:
            try:
                with self.state.attempt():
                    return self._judge(node, env)
            except NotNative as error:
                self.reasons[self.culprits.pop(error)] = str(error)
        return self._judge(node, env)

    def _judge(self, node: Node, env: Environment) -> None:
        untold = [env[value] for value in node.inputs if isinstance(env[value], _Untold)]
        if untold or node in self.reasons:
            for inner in (node, *(inner for block in node.blocks for inner in block.walk())):
                self.reasons[inner] = self.reasons.get(inner) or _reason_by_name(inner)
            self.reasons[node] = self.reasons[node] or max(map(str, untold), default="")
            env.update((value, self._declared(value)) for value in node.outputs)
            return None
        try:
            return super().run_node(node, env)
        except NotNative as error:
            self.culprits.setdefault(error, node)
            raise

    def _declared(self, value: Value, is_input: bool = False) -> Any:
        try:
            return self.recorder.adopt(self.declarations.symbolic(value.type))
        except NotNative as error:
            return _Untold(f"the input `%{value.name}` {error}" if is_input else "")


def _reason_by_name(node: Node) -> str:
    """What can be held against a node whose arguments are unknown."""
    if node.kind == Kind.PYTHON_OP:
        return "it calls a function in Python"
    if (builtin := builtin_named(node.kind)) is not None:
        return "only Python can do this" if builtin.effect else ""
    is_structure = node.kind.startswith("prim::") or node.kind in _GRAD_MODE
    return (
        ""
        if is_structure or overloads(node.kind) or node.kind in FORMS
        else "it has no native form"
    )


class _Declarations:
    """A caller of whom nothing is known but types."""

    def __init__(self) -> None:
        self._sizes: dict[int, Size] = {}

    def symbolic(self, declared: Type) -> Any:
        match declared:
            case TensorType():
                return self._tensor(declared)
            case NamedType("NoneType"):
                return None
            case NamedType("Tuple", elements):
                return tuple(map(self.symbolic, elements))
            case NamedType(name) if name in _NUMBERS:
                return Sym(Var("number", *_NUMBERS[name], entry=True))
        raise NotNative("has a type that does not say all that it holds")

    def _tensor(self, declared: TensorType) -> Tensor:
        if declared.device is not None and declared.device.type != "cpu":
            raise NotNative(f"is on {declared.device}, and native code runs on the CPU")
        if declared.dtype is None or declared.sizes is None:
            raise NotNative(f"has no declared {'dtype' if declared.dtype is None else 'rank'}")
        if not declared.dtype.is_held:
            raise NotNative(f"holds {declared.dtype}, which has no native form")
        shape = tuple(map(self._size, declared.sizes))
        strides: Any = declared.strides
        if strides is None or None in strides:
            strides = dense_strides(shape)
        sizes, steps = tuple(map(as_expr, shape)), tuple(map(as_expr, strides))
        return Tensor.of(Buffer.holding(Origin.ARGUMENT, declared.dtype, sizes, steps))

    def _size(self, size: int | None) -> Size:
        if size is not None and size >= 0:
            return size
        fresh = Sym(Var("size", hint=TYPICAL_SIZE, bounds=(2, MAX_SIZE), entry=True))
        return fresh if size is None else self._sizes.setdefault(size, fresh)

    def constant(self, value: Any) -> Any:
        if is_array(value):
            return self._tensor(type_of_array(value))
        if type(value) in (list, tuple):
            return type(value)(map(self.constant, value))
        if is_immutable(value) or is_definition(value) or isinstance(value, (range, slice)):
            return from_torch(value)
        return self._unknown()

    def _unknown(self, *_: object) -> NoReturn:
        raise NotNative("it depends on an object that only a call can show")

    attribute = will_write = registers = contents = length = holds = item = _unknown
    has_attribute = will_edit = keeps_attribute = results_seen = wants_profile = _unknown
    length_varies = varying_length = as_array = sample_items = number = calculate = _unknown
    packed = _unknown
    resolve_call, resolve_attribute = staticmethod(resolve_call), staticmethod(resolve_attribute)

    def identical(self, a: object, b: object) -> bool:
        return False

    def grad_enabled(self) -> bool:
        return False

    def is_autocast_enabled(self, device: str) -> bool:
        return False

    autocast_dtype = staticmethod(block_dtype)

    def requires_grad(self, tensor: Tensor) -> bool:
        return False

    def encoding(self, weight: Buffer) -> None:
        return None

    def has_torch(self) -> bool:
        return False

    def generator(self, formula: str, given: object) -> int:
        return 0

    def may_fix(self, symbol: Var) -> bool:
        return True

    def default_dtype(self) -> DType:
        return DType.FLOAT32

    def shown_tensors(self) -> list[Tensor]:
        raise NotNative("it calls a function in Python")

    def ask(self, query: Callable[..., object], keywords: Sequence[str], *args: Any) -> Any:
        raise NotNative("it calls a function in Python")

    def graph_of(self, traces: Any) -> Any:
        return traces.graph

    def current(self, graph: Graph, believing: bool) -> Graph:
        return current(graph, believing)

    def depend_on_definition(self, kind: str) -> bool:
        return kind in USER_DEFINED

    def depend_on(self, graph: Graph) -> None:
        """Nothing is kept, so nothing can go stale."""

    def new_program(self) -> Program:
        return Program()
