"""Finds whether a program can reach a place where its translation left something out.

It follows calls on the program's own objects with unknown arguments, and skips a branch that
their attributes turn off. What it cannot follow still raises, with its line, if it is ever run.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from lampwork.errors import CompileError, Source
from lampwork.frontend.lowering.builder import UNKNOWN
from lampwork.frontend.lowering.function import Function
from lampwork.frontend.resolve import resolve_attribute, resolve_call
from lampwork.ir.containers import parts
from lampwork.ir.graph import Block, Graph, Node, Value, split_arguments
from lampwork.ir.kinds import Kind
from lampwork.ir.literals import is_array
from lampwork.ops.builtins.iteration import walked_by
from lampwork.ops.builtins.objects import ArchiveObject
from lampwork.ops.builtins.table import find_builtin

_MOST_STEPS, _MOST_TRIPS, _DEEPEST_CALLS = 2_000_000, 1024, 60
_REMEDY = "A file holds no Python. Rewrite this with torch's operators, or take it out."
# These only look at the container, so its items may be unknown.
_SHALLOW = frozenset(
    {
        "aten::len", "aten::list", "aten::keys", "aten::values", "aten::items", "aten::slice",
        "aten::__getitem__", "aten::Bool", "aten::__is__", "aten::__isnot__", Kind.TUPLE_INDEX,
        Kind.ISINSTANCE, Kind.UNCHECKED_CAST, Kind.TUPLE, Kind.REVERSED, Kind.HAS_TYPE,
        Kind.HAS_ITEM, Kind.MERGE_KEYWORDS, Kind.ARCHIVE_OBJECT, Kind.ARCHIVE_CALLABLE,
        Kind.ARCHIVE_OWNER, Kind.ZIP,
    }
)  # fmt: skip
_TRUTH = frozenset({"__bool__", "__len__"})
_CARRIERS = frozenset({Kind.NAMED_TUPLE, Kind.APPLY, Kind.DICT_CONSTRUCT})

Environment = dict[Value, Any]


class _Raised(Exception):
    """Control does not get past this point."""


def refuse_obstacles(root: Any, methods: Sequence[str], changing: Collection[str]) -> None:
    """`changing` names the attributes whose present values say nothing about later calls."""
    follower = _Follower(changing)
    for name in methods:
        function = root if isinstance(root, Function) else root.__methods__[name]
        parameters = list(function.signature.parameters.values())[function is not root :]
        count = sum(parameter.kind <= parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
        keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        with suppress(_Raised):
            if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
                inputs = [root] * (function is not root) + [UNKNOWN] * len(parameters)
                follower.call(function.graph, inputs, None)
            graph = resolve_call(root, "__call__" if name == "forward" else name, count, keywords)
            follower.call(graph, [root, *[UNKNOWN] * (count + len(keywords))], None)


class _Follower:
    def __init__(self, changing: Collection[str]) -> None:
        self._changing = changing
        self._steps = 0
        self._active: list[tuple[object, ...]] = []
        self._callers: Source | None = None
        self._changed: dict[int, Any] = {}  # Containers, which from then on are unknown.

    def call(self, graph: Graph, args: Sequence[Any], source: Source | None) -> Any:
        key = (graph, *map(id, args))
        if key in self._active or len(self._active) > _DEEPEST_CALLS:
            return UNKNOWN
        outer, self._callers = self._callers, self._place(source)
        self._active.append(key)
        try:
            results = self._block(graph, args, {})
        finally:
            self._callers = outer
            self._active.pop()
        return results[0] if len(results) == 1 else UNKNOWN

    def _place(self, source: Source | None) -> Source | None:
        return source.called_from(self._callers) if source else self._callers

    def _refuse(self, reason: str, node: Node) -> NoReturn:
        raise CompileError(f"cannot save this program: {reason}", self._place(node.source), _REMEDY)

    def _block(self, block: Block, args: Sequence[Any], env: Environment) -> list[Any]:
        env.update(zip(block.inputs, args, strict=True))
        for node in block.nodes():
            self._steps += 1
            results = self._node(node, env) if self._steps < _MOST_STEPS else ()
            is_whole = len(results) == len(node.outputs)
            env.update((v, results[n] if is_whole else UNKNOWN) for n, v in enumerate(node.outputs))
        return [env[value] for value in block.outputs]

    def _current(self, value: Any) -> Any:
        return UNKNOWN if id(value) in self._changed else value

    def _node(self, node: Node, env: Environment) -> Sequence[Any]:
        args, named = split_arguments(node, lambda value: self._current(env[value]))
        facts = node.attributes
        match node.kind:
            case Kind.CONSTANT:
                return [facts["value"]]
            case Kind.IF:
                return self._branch(node, args[0], env)
            case Kind.LOOP:
                columns = [self._current(x) for x, _ in walked_by(node, env) or [(UNKNOWN, None)]]
                if all(isinstance(column, int | list | tuple) for column in columns):
                    trips = min(x if isinstance(x, int) else len(x) for x in columns)
                    args = [trips, True, *args[2:]]
                return self._loop(node.blocks[0], args, env)
            case Kind.RAISE:
                if args[1:] and args[1] is CompileError:
                    self._refuse(args[0], node)
                raise _Raised
            case Kind.CALL_FUNCTION:
                return [self.call(facts["graph"], args, node.source)]
            case Kind.CALL_METHOD if args[0] is not UNKNOWN:
                graph = resolve_call(args[0], facts["name"], len(args) - 1, node.keywords)
                return [self.call(graph, [*args, *named.values()], node.source)]
            case Kind.GET_ATTR if args[0] is not UNKNOWN:
                return [self._attribute(node, args[0], facts["name"])]
            case Kind.CREATE_OBJECT if args[0] is not UNKNOWN:
                return [object.__new__(args[0])]
            case Kind.LIST_CONSTRUCT | Kind.TUPLE_CONSTRUCT:
                return [args if node.kind == Kind.LIST_CONSTRUCT else tuple(args)]
            case Kind.LIST_UNPACK | Kind.TUPLE_UNPACK:
                return args[0] if isinstance(args[0], list | tuple) else ()
        return [self._builtin(node, args, named)]

    def _branch(self, node: Node, condition: Any, env: Environment) -> Sequence[Any]:
        outcomes = []
        for block in node.blocks if type(condition) is not bool else [node.blocks[not condition]]:
            with suppress(_Raised):
                outcomes.append(self._block(block, (), env))
        if not outcomes:
            raise _Raised
        return [*map(_common, outcomes[0], outcomes[-1])]

    def _loop(self, body: Block, args: Sequence[Any], env: Environment) -> Sequence[Any]:
        trips, go_on, *carried = args
        if type(trips) is not int or trips > _MOST_TRIPS:
            with suppress(_Raised):
                self._block(body, [UNKNOWN] * len(body.inputs), env)
            return ()
        is_certain = True
        for counter in range(trips):
            if go_on is False:
                break
            is_certain &= go_on is True
            try:
                go_on, *carried = self._block(body, [counter, *carried], env)
            except _Raised:
                return ()
        return carried if is_certain else ()

    def _attribute(self, node: Node, owner: Any, name: str) -> Any:
        if graph := resolve_attribute(owner, name):
            return self.call(graph, [owner], node.source)
        is_missing = isinstance(owner, ArchiveObject) and not hasattr(owner, name)
        if is_missing and "__getattr__" in owner.__methods__:
            self._refuse(f"it uses `{name}` of a {type(owner).__name__}, which is Python's", node)
        return UNKNOWN if name in (*self._changing, "__dict__") else getattr(owner, name, UNKNOWN)

    def _builtin(self, node: Node, args: Sequence[Any], named: dict[str, Any]) -> Any:
        kind = node.kind
        if kind == "aten::Bool" and getattr(args[0], "__methods__", {}).keys() & _TRUTH:
            return UNKNOWN
        if kind == Kind.ISINSTANCE and args[0] is UNKNOWN and args[1] is slice:
            return False  # Or else any index into a subclass of `ModuleList` would be an obstacle.
        builtin = find_builtin(kind, args, is_array)
        if builtin and builtin.mutates and isinstance(args[0], list | dict):
            self._changed[id(args[0])] = args[0]
        needed = args[:1] if kind in _CARRIERS else [*args, *named.values()]
        is_open = kind in _SHALLOW or kind in _CARRIERS
        if not builtin or builtin.mutates or builtin.effect or _has_unknown(needed, not is_open):
            return UNKNOWN
        try:
            return builtin.function(*args, **named)
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError):
            if kind.startswith("py::archive_") and args[0] is not None:
                self._refuse(f"it needs Python to use a {type(args[0]).__name__} in this way", node)
            return UNKNOWN


def _common(first: Any, second: Any) -> Any:
    return first if first is second else UNKNOWN


def _has_unknown(values: Sequence[Any], look_inside: bool) -> bool:
    return any(part is UNKNOWN for part in (parts(values) if look_inside else values))
