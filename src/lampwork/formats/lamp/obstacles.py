"""Finds whether a call of a saved program must come to a place that its translation left out.

It follows calls on the program's own objects, twice. With unknown arguments, a program is refused
only if every path meets such an obstacle. With the arguments of a call that has been made, known
by their shapes alone, it is refused if that call does. Any other obstacle raises, with its line,
if it is ever reached.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from lampwork.errors import CompileError, GuardFailed, Source
from lampwork.frontend.lowering.builder import UNKNOWN
from lampwork.frontend.lowering.function import Function
from lampwork.frontend.resolve import resolve_attribute, resolve_call
from lampwork.ir.containers import map_leaves, parts
from lampwork.ir.graph import Block, Graph, Node, Value, split_arguments
from lampwork.ir.kinds import ARCHIVE_CHECKS, Kind
from lampwork.ir.literals import is_array
from lampwork.ops.builtins.iteration import walked_by
from lampwork.ops.builtins.objects import ArchiveObject, is_special
from lampwork.ops.builtins.table import OPERATORS, find_builtin

_MOST_STEPS, _MOST_TRIPS, _DEEPEST_CALLS = 2_000_000, 1024, 60
# An operator takes up to a millisecond on shapes alone.
_MOST_OPERATORS = 5000
_REMEDY = "A file holds no Python. Rewrite this with torch's operators, or take it out."
_CALL_AGAIN = "Make that call once more, so that it is traced, and then save."
# These only look at the container, so its items may be unknown.
_SHALLOW = frozenset(
    {
        "aten::len", "aten::list", "aten::keys", "aten::values", "aten::items", "aten::slice",
        "aten::__getitem__", "aten::Bool", "aten::__is__", "aten::__isnot__", Kind.TUPLE_INDEX,
        Kind.ISINSTANCE, Kind.UNCHECKED_CAST, Kind.TUPLE, Kind.REVERSED, Kind.HAS_TYPE,
        Kind.HAS_ITEM, Kind.MERGE_KEYWORDS, Kind.ARCHIVE_OBJECT, Kind.ARCHIVE_CALLABLE,
        Kind.ARCHIVE_OWNER, Kind.ZIP, Kind.DECLARES,
    }
)  # fmt: skip
_CARRIERS = frozenset({Kind.NAMED_TUPLE, Kind.APPLY, Kind.DICT_CONSTRUCT})
# The methods that a builtin may call on its first operand, in the order in which it looks for them.
_OPERATOR_METHODS = {
    **{kind: [f"__{kind.removeprefix('aten::').strip('_')}__"] for kind in OPERATORS},
    **{f"aten::{name}": [f"__{name}__"] for name in ("len", "str", "hash")},
    "aten::remainder": ["__mod__"],
    "aten::Bool": ["__bool__", "__len__"],
    "aten::div": ["__truediv__"],
    "aten::__getitem__": ["__getitem__"],
    "aten::__contains__": ["__contains__"],
}

Environment = dict[Value, Any]
Example = tuple[Sequence[object], Mapping[str, object]]


@dataclass(frozen=True)
class Names:
    """What a saved program's description says of its attributes and methods."""

    assigned: Collection[str]
    defined: Collection[str]


class _Stopped(Exception):
    """Control does not get past this point, because of an obstacle or the program's own error."""

    def __init__(self, obstacle: CompileError | None = None) -> None:
        self.obstacle = obstacle


def refuse_obstacles(
    root: object, entries: Mapping[str, Sequence[Example]], names: Names, is_whole: bool
) -> None:
    """`entries` are the methods that the user may call, each with the calls made of it so far.
    With `is_whole`, an obstacle on any path is enough."""
    for name, examples in entries.items():
        follower = _Follower(names, {"training", *names.assigned})
        follower.follow(*_any_call(root, name))
        if is_whole and follower.passed:
            raise follower.passed
        for args, named in examples if follower.is_in_doubt else ():
            from lampwork.hosts.torch.shapes_only import without_data

            graph = resolve_call(root, _called_as(name), len(args), tuple(named))
            inputs = map_leaves([*args, *named.values()], without_data)
            _Follower(names, set(), _MOST_OPERATORS).follow(graph, [root, *inputs])


def _called_as(name: str) -> str:
    return "__call__" if name == "forward" else name


def _any_call(root: Any, name: str) -> tuple[Graph, list[object]]:
    """A graph that makes a call with unknown arguments, and its inputs."""
    function = root if isinstance(root, Function) else root.__methods__[name]
    parameters = list(function.signature.parameters.values())[function is not root :]
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return function.graph, [root] * (function is not root) + [UNKNOWN] * len(parameters)
    count = sum(parameter.kind <= parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
    keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    graph = resolve_call(root, _called_as(name), count, keywords)
    return graph, [root, *[UNKNOWN] * (count + len(keywords))]


class _Follower:
    def __init__(self, names: Names, changing: set[str], operators: int = 0) -> None:
        """The present values of the `changing` attributes say nothing. So many tensor `operators`
        may be run on shapes."""
        self.passed: CompileError | None = None  # An obstacle on a path that may not be taken.
        # Whether some such path would otherwise have gone on, or it has passed a trace's guard, or
        # has lost sight of a callee.
        self.is_in_doubt = False
        self._names, self._changing, self._operators_left = names, changing, operators
        self._is_of_a_call, self._steps = bool(operators), 0
        self._active: list[tuple[object, ...]] = []
        self._callers: Source | None = None
        self._changed: dict[int, object] = {}  # Containers, which from then on are unknown.

    def follow(self, graph: Graph, args: Sequence[object]) -> None:
        try:
            self._call(graph, args, None)
        except _Stopped as stopped:
            if stopped.obstacle:
                raise stopped.obstacle from None

    def _call(self, graph: Graph, args: Sequence[object], source: Source | None) -> object:
        key = (graph, *map(id, args))
        if key in self._active or len(self._active) > _DEEPEST_CALLS:
            return self._unfollowed()
        outer, self._callers = self._callers, self._place(source)
        self._active.append(key)
        try:
            results = self._block(graph, args, {})
        finally:
            self._callers = outer
            self._active.pop()
        return results[0] if len(results) == 1 else UNKNOWN

    def _unfollowed(self) -> object:
        """Code is run that may assign anything."""
        self._changing.update(self._names.assigned)
        return UNKNOWN

    def _place(self, source: Source | None) -> Source | None:
        return source.called_from(self._callers) if source else self._callers

    def _refuse(self, reason: str, node: Node, remedy: str = _REMEDY) -> NoReturn:
        message = f"cannot save this program: {reason}"
        raise _Stopped(CompileError(message, self._place(node.source), remedy))

    def _block(self, block: Block, args: Sequence[object], env: Environment) -> list[Any]:
        env.update(zip(block.inputs, args, strict=True))
        for node in block.nodes():
            self._steps += 1
            results = self._node(node, env) if self._steps < _MOST_STEPS else ()
            is_whole = len(results) == len(node.outputs)
            env.update((v, results[n] if is_whole else UNKNOWN) for n, v in enumerate(node.outputs))
        return [env[value] for value in block.outputs]

    def _attempt(
        self, block: Block, args: Sequence[object], env: Environment
    ) -> list[Any] | _Stopped:
        """Follow a block that may not run."""
        try:
            return self._block(block, args, env)
        except _Stopped as stopped:
            raises_anyway = any(n.kind == Kind.RAISE and not _is_obstacle(n) for n in block.nodes())
            self.passed = self.passed or stopped.obstacle
            self.is_in_doubt |= bool(stopped.obstacle) and not raises_anyway
            return stopped

    def _current(self, value: object) -> Any:
        return UNKNOWN if id(value) in self._changed else value

    def _node(self, node: Node, env: Environment) -> Sequence[object]:
        args, named = split_arguments(node, lambda value: self._current(env[value]))
        facts = node.attributes
        match node.kind:
            case Kind.CONSTANT:
                return [facts["value"]]
            case Kind.IF:
                # Arguments of which nothing is known are taken to fit their annotations.
                is_assumed = args[0] is UNKNOWN and "is_likely" in facts
                return self._branch(node, is_assumed or args[0], env)
            case Kind.LOOP:
                columns = [self._current(x) for x, _ in walked_by(node, env) or [(UNKNOWN, None)]]
                if all(isinstance(column, int | list | tuple) for column in columns):
                    trips = min(x if isinstance(x, int) else len(x) for x in columns)
                    args = [trips, True, *args[2:]]
                return self._loop(node.blocks[0], args, env)
            case Kind.RAISE if _is_obstacle(node):
                self._refuse(args[0], node)
            case Kind.RAISE if self._is_of_a_call and GuardFailed in args[1:]:
                self._refuse(f"no trace holds for its first call: {args[0]}", node, _CALL_AGAIN)
            case Kind.RAISE if GuardFailed in args[1:]:
                self.is_in_doubt = True
                raise _Stopped
            case Kind.RAISE:
                raise _Stopped
            case Kind.CALL_FUNCTION:
                return [self._call(facts["graph"], args, node.source)]
            case Kind.ATTEMPT if isinstance(args[0], Function):
                return self._try(args[0].graph, args[3:], node)
            case Kind.CALL_METHOD:
                return [self._call_method(node, facts["name"], [*args, *named.values()])]
            case Kind.GET_ATTR if args[0] is not UNKNOWN:
                return [self._attribute(node, args[0], facts["name"])]
            case Kind.SET_ATTR:
                self._changing.add(facts["name"])
                return ()
            case Kind.CREATE_OBJECT if args[0] is not UNKNOWN:
                return [object.__new__(args[0])]
            case Kind.LIST_CONSTRUCT | Kind.TUPLE_CONSTRUCT:
                return [args if node.kind == Kind.LIST_CONSTRUCT else tuple(args)]
            case Kind.LIST_UNPACK | Kind.TUPLE_UNPACK:
                return args[0] if isinstance(args[0], list | tuple) else ()
        result = self._operator(node, args, named)
        return result if len(node.outputs) > 1 and isinstance(result, list | tuple) else [result]

    def _try(self, body: Graph, args: Sequence[object], node: Node) -> Sequence[object]:
        """A handler catches no obstacle. Whether an operator raises is not known."""
        try:
            return [UNKNOWN, UNKNOWN, self._call(body, args, node.source)]
        except _Stopped as stopped:
            if stopped.obstacle:
                raise
            return ()

    def _call_method(self, node: Node, name: str, args: Sequence[object]) -> object:
        if args[0] is UNKNOWN:
            if name not in self._names.defined and not is_special(name):
                self._refuse(f"it calls `{name}` of an object that is Python's", node)
            self.is_in_doubt |= name == "__call__"
            return self._unfollowed()
        graph = resolve_call(args[0], name, len(args) - len(node.keywords) - 1, node.keywords)
        return self._call(graph, args, node.source)

    def _branch(self, node: Node, condition: object, env: Environment) -> Sequence[object]:
        if type(condition) is bool:
            return self._block(node.blocks[not condition], (), env)
        ends = [self._attempt(block, (), env) for block in node.blocks]
        if outcomes := [end for end in ends if isinstance(end, list)]:
            return [*map(_common, outcomes[0], outcomes[-1])]
        raise max(
            (end for end in ends if isinstance(end, _Stopped)), key=lambda e: bool(e.obstacle)
        )

    def _loop(self, body: Block, args: Sequence[object], env: Environment) -> Sequence[object]:
        trips, go_on, *carried = args
        counter = 0
        while type(trips) is int and counter < min(trips, _MOST_TRIPS) and go_on is True:
            go_on, *carried = self._block(body, [counter, *carried], env)
            counter += 1
        if go_on is False or (type(trips) is int and counter >= trips):
            return carried
        self._unfollowed()
        self._attempt(body, [UNKNOWN] * len(body.inputs), env)
        return ()

    def _attribute(self, node: Node, owner: Any, name: str) -> object:
        if graph := resolve_attribute(owner, name):
            return self._call(graph, [owner], node.source)
        is_missing = isinstance(owner, ArchiveObject) and not hasattr(owner, name)
        if is_missing and "__getattr__" in owner.__methods__:
            self._refuse(f"it uses `{name}` of a {type(owner).__name__}, which is Python's", node)
        is_unknown = name in self._changing or name == "__dict__"
        return UNKNOWN if is_unknown else getattr(owner, name, UNKNOWN)

    def _operator(self, node: Node, args: Sequence[object], named: dict[str, object]) -> object:
        kind = node.kind
        if args and isinstance(args[0], ArchiveObject):
            for name in _OPERATOR_METHODS.get(kind, ()):
                if name in args[0].__methods__:
                    self._call_method(node, name, args)
                    return UNKNOWN
        if kind == Kind.ISINSTANCE and args[0] is UNKNOWN and args[1] is slice:
            return False  # Or else any index into a subclass of `ModuleList` would be an obstacle.
        builtin = find_builtin(kind, args, is_array)
        if builtin and builtin.mutates and isinstance(args[0], list | dict):
            self._changed[id(args[0])] = args[0]
        needed = args[:1] if kind in _CARRIERS else [*args, *named.values()]
        is_open = kind in _SHALLOW or kind in _CARRIERS
        looked_at = needed if is_open else parts(needed)
        if any(self._current(value) is UNKNOWN for value in looked_at):
            return UNKNOWN
        if not builtin:
            return self._on_shapes(kind, args, named)
        if builtin.mutates or builtin.effect:
            return UNKNOWN
        try:
            return builtin.function(*args, **named)
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError):
            if kind in ARCHIVE_CHECKS and args[0] is not None:
                self._refuse(f"it needs Python to use a {type(args[0]).__name__} in this way", node)
            return UNKNOWN

    def _on_shapes(self, kind: str, args: Sequence[object], named: dict[str, object]) -> object:
        if not self._operators_left:
            return UNKNOWN
        from lampwork.hosts.torch import shapes_only

        self._operators_left -= 1
        return shapes_only.run(kind, args, named, UNKNOWN)


def _is_obstacle(raising: Node) -> bool:
    classes = (value.node.attributes.get("value") for value in raising.inputs[1:])
    return any(isinstance(cls, type) and issubclass(cls, CompileError) for cls in classes)


def _common(first: object, second: object) -> object:
    return first if first is second else UNKNOWN
