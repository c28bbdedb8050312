"""Finds the weights that a module multiplies by or looks up in, without running it.

Only a guess is needed. A weight that is missed stays as it is, and one that turns out to be used
in another way is read as floats.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lampwork.errors import CompileError
from lampwork.formats.classes import ArchiveModule
from lampwork.frontend.lowering.function import Compiled
from lampwork.frontend.resolve import resolve_attribute, resolve_call
from lampwork.hosts.torch.loaded import is_module
from lampwork.hosts.torch.values import is_tensor
from lampwork.ir.graph import Block, Graph, Node, Value, split_arguments
from lampwork.ir.kinds import Kind


class Use(NamedTuple):
    """Where an operator takes a weight, and which dim of that has the output channels."""

    position: int
    name: str
    dim: int = 0
    input: int | None = 0  # The position of what it multiplies, if calibration can measure that.


def _aten(names: str, *uses: Use) -> dict[str, tuple[Use, ...]]:
    return {f"aten::{name}": uses for name in names.split()}


CONVOLUTIONS = _aten("conv1d conv2d conv3d convolution _convolution", Use(1, "weight"))
USES = {
    **CONVOLUTIONS,
    **_aten("linear", Use(1, "weight")),
    **_aten("matmul linalg_matmul mm mv", Use(1, "other", 1), Use(0, "self", 0, None)),
    **_aten("addmm", Use(2, "mat2", 1, 1)),
    **_aten("embedding", Use(0, "weight", 0, None)),
    **_aten("lstm gru rnn_tanh rnn_relu", Use(2, "params", 0, None), Use(3, "params", 0, None)),
    **_aten(
        "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
        Use(2, "w_ih", 0, None),
        Use(3, "w_hh", 0, None),
    ),
}
# A buffer that these multiply by is no layer, but a filter bank or the like, which must be exact.
_PLAIN_PRODUCTS = {*_aten("matmul linalg_matmul mm mv addmm")}
_TRANSPOSES = {*_aten("t transpose permute numpy_T T mT")}
# Their results are their first operand, or a part of it.
_PASSES_ON = {
    *_aten("chunk split split_with_sizes slice narrow detach contiguous to __getitem__ list"),
    *_aten("_unwrap_optional values"),
    Kind.LIST_UNPACK, Kind.TUPLE_UNPACK, Kind.TUPLE_INDEX, Kind.UNCHECKED_CAST, Kind.TUPLE,
    Kind.UNWRAP_OPTIONAL, Kind.ARCHIVE_OBJECT, Kind.ARCHIVE_CALLABLE, Kind.ARCHIVE_OWNER,
}  # fmt: skip
_DEEPEST_CALL = 48


def _is_any_module(value: object) -> bool:
    return is_module(value) or isinstance(value, ArchiveModule)


def named_members(module: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A module, and then its tensors and submodules at any depth, under each of their names."""
    yield prefix, module
    if isinstance(module, Compiled) and (module := module._lampwork_state()) is None:
        return  # It is frozen, and its weights are its own.
    own = dict(vars(module))
    for table in ("_parameters", "_buffers", "_modules") if is_module(module) else ():
        own |= own.pop(table, {})
    registered = getattr(module, "_modules", {}) if is_module(module) else own
    for name, value in own.items():
        path = f"{prefix}.{name}" if prefix else name
        if is_tensor(value):
            yield path, value
        elif name in registered and _is_any_module(value):
            yield from named_members(value, path)


@dataclass(frozen=True, eq=False)
class _Held:
    """Something of the module's that a value may be, or be a part of."""

    value: Any
    is_transposed: bool = False
    is_learnt: bool = True


Candidates = dict[tuple[int, bool], _Held]


def _candidates(values: Iterable[object]) -> Candidates:
    """A container stands for any of its items."""
    found: Candidates = {}
    for value in values:
        if isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            found |= _candidates(x for x in items if is_tensor(x) or _is_any_module(x))
        elif is_tensor(value) or _is_any_module(value):
            found[id(value), False] = _Held(value)
    return found


def _transposed(many: Iterable[_Held]) -> Candidates:
    flipped = (replace(held, is_transposed=not held.is_transposed) for held in many)
    return {(id(held.value), held.is_transposed): held for held in flipped}


class Search:
    """Follows graphs with every branch taken. `dims` is the result, by the `id` of each weight."""

    def __init__(self) -> None:
        self.dims: dict[int, int] = {}
        self.tables: set[int] = set()  # Those whose rows are looked up.
        self._results: dict[object, Candidates] = {}
        self._depth = 0

    def in_method(self, graph: Graph, module: object) -> None:
        self._call(graph, [_candidates([module])])

    def _call(self, graph: Graph, args: list[Candidates]) -> Candidates:
        key = graph, *map(frozenset, args)
        if key not in self._results and any(args) and self._depth < _DEEPEST_CALL:
            self._results[key] = {}
            known = dict(zip(graph.inputs, args, strict=False))
            self._depth += 1
            self._results[key] = _union(self._block(graph, known))
            self._depth -= 1
        return self._results.get(key, {})

    def _block(self, block: Block, known: dict[Value, Candidates]) -> list[Candidates]:
        for node in block.nodes():
            if node.blocks:
                ends = [self._block(inner, known) for inner in node.blocks]
                for position, output in enumerate(node.outputs, -len(node.outputs)):
                    known[output] = _union(end[position] for end in ends)
            elif any(args := [known.get(value, {}) for value in node.inputs]):
                with suppress(CompileError):
                    known.update(dict.fromkeys(node.outputs, self._node(node, args, known)))
        return [known.get(value, {}) for value in block.outputs]

    def _node(
        self, node: Node, args: list[Candidates], known: dict[Value, Candidates]
    ) -> Candidates:
        first = args[0].values()
        modules = [held.value for held in first if not is_tensor(held.value)]
        if node.kind in USES:
            self._note_uses(node, known)
        elif node.kind in _TRANSPOSES:
            return _transposed(first)
        elif node.kind in _PASSES_ON:
            return args[0] | _candidates(x for owner in modules for _, x in _own(owner))
        elif node.kind in (Kind.LIST_CONSTRUCT, Kind.TUPLE_CONSTRUCT):
            return _union(args)
        elif node.kind == Kind.GET_ATTR:
            return _union(self._attribute(held, node.attributes["name"]) for held in first)
        elif node.kind == Kind.CALL_FUNCTION:
            return self._call(node.attributes["graph"], args)
        elif node.kind == Kind.CALL_METHOD:
            form = node.attributes["name"], len(args) - len(node.keywords) - 1, node.keywords
            calls = ((resolve_call(x, *form), _candidates([x])) for x in modules)
            return _union(self._call(graph, [owner, *args[1:]]) for graph, owner in calls)
        return {}

    def _attribute(self, owner: _Held, name: str) -> Candidates:
        if is_tensor(owner.value):
            return _transposed([owner] if name in ("T", "mT") else [])
        if (graph := resolve_attribute(owner.value, name)) is not None:
            return self._call(graph, [_candidates([owner.value])])
        found = _candidates([getattr(owner.value, name, None)])
        buffers = getattr(owner.value, "_buffers" if is_module(owner.value) else "__buffers__")
        return {key: replace(x, is_learnt=name not in buffers) for key, x in found.items()}

    def _note_uses(self, node: Node, known: dict[Value, Candidates]) -> None:
        args, named = split_arguments(node, lambda value: known.get(value, {}))
        for use in USES[node.kind]:
            given = args[use.position] if use.position < len(args) else named.get(use.name, {})
            for held in given.values():
                rank = len(held.value.shape) if is_tensor(held.value) else 0
                fits = rank > 2 if node.kind in CONVOLUTIONS else rank == 2
                if fits and (held.is_learnt or node.kind not in _PLAIN_PRODUCTS):
                    self.dims.setdefault(id(held.value), use.dim ^ held.is_transposed)
                    if node.kind == "aten::embedding":
                        self.tables.add(id(held.value))


def _own(container: object) -> Iterator[tuple[str, Any]]:
    return ((name, x) for name, x in named_members(container) if name and "." not in name)


def _union(many: Iterable[Candidates]) -> Candidates:
    return {key: held for candidates in many for key, held in candidates.items()}
