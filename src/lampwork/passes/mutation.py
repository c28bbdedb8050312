"""Turns in-place operators into functional ones, where nobody can tell.

A value is *owned* while it is the only name for a new tensor or list: from its definition until a
view is taken, or it is stored, passed on by a block or given to unknown code. Writing to an owned
value in its own block can then define a new value, which takes its place from there on.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cache

from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.parser import parse_ir
from lampwork.ir.types import TensorType
from lampwork.ops.builtins.table import builtin_named
from lampwork.ops.custom import is_custom
from lampwork.ops.symbolic.table import overloads
from lampwork.passes.analysis import Analysis
from lampwork.passes.analysis.behaviour import UNPACKS, aten, behaviour_of
from lampwork.passes.analysis.evaluate import evaluate, is_elementwise
from lampwork.passes.analysis.facts import (
    NUMBER_TYPES,
    TensorFact,
    has_known_layout,
    have_same_sizes,
)
from lampwork.passes.edits import insert

# Twins that ignore the old contents, and keep the dtype and layout by definition.
_FILLS = {"aten::zero_": "aten::zeros_like", "aten::fill_": "aten::full_like"}
_DRAWS = {"aten::normal_": "aten::randn_like", "aten::uniform_": "aten::rand_like"}
_NO_TWIN = aten("copy_ fill_ float_power_")
# As `//=` this may be given Python numbers, which only one of its twins takes.
_RENAMED = {"aten::floor_divide_": "aten::floordiv"}
_READS_ITEMS = frozenset({*UNPACKS, "aten::__getitem__"})
# Reading a list between two edits copies its items, which may cost this many for each node.
_ITEMS_PER_NODE = 4

# `aten::copy` would be shorter, but it has no derivative.
_AS_WRITTEN = """
graph(%target : Tensor, %result : Tensor):
  %tensor : Any = prim::Constant[value=Tensor]()
  %is_tensor : bool = prim::isinstance(%target, %tensor)
  %written : Tensor = prim::If(%is_tensor)
    block0():
      %from : int = prim::dtype(%result)
      %to : int = prim::dtype(%target)
      %fits : bool = aten::can_cast(%from, %to)
       = prim::If(%fits)
        block0():
          -> ()
        block1():
          %message : str = prim::Constant[value="the result cannot be cast to the target's type"]()
           = prim::RaiseException(%message)
          -> ()
      %same_shape : Tensor = aten::expand_as(%result, %target)
      %same_dtype : Tensor = aten::type_as(%same_shape, %target)
      %bool : int = prim::Constant[value=torch.bool]()
      %everywhere : Tensor = aten::ones_like(%target, dtype=%bool)
      %same_layout : Tensor = aten::where(%everywhere, %same_dtype, %target)
      -> (%same_layout)
    block1():
      -> (%result)
  return (%written)
"""
# After `old = x; x += 1`, `old` has changed if it is a tensor, and not if it is a number.
_AS_LEFT = """
graph(%target : Tensor, %result : Tensor):
  %tensor : Any = prim::Constant[value=Tensor]()
  %is_tensor : bool = prim::isinstance(%target, %tensor)
  %left : Tensor = prim::If(%is_tensor)
    block0():
      -> (%result)
    block1():
      -> (%target)
  return (%left)
"""


def remove_mutation(graph: Graph, analysis: Analysis | None = None) -> bool:
    """Replace in-place operators on owned tensors, and fold edits into the lists being built.

    Unless the twin is known to give the target's own type, its result goes through a call of
    `as_written`, which converts it and raises as the in-place operator would have.
    """
    remover = _Remover(analysis or Analysis(graph), _sure_tensors(graph))
    remover.visit(graph)
    for value, draft in remover.drafts.items():
        if not value.uses and (value in remover.latest or not draft.is_built):
            value.node.remove()
    return remover.changed


def _sure_tensors(graph: Graph) -> set[Value]:
    """The targets of writes that `x += y` does not spell, or whose results get no name or use."""
    tensors: set[Value] = set()
    for node in reversed(list(graph.walk())):
        if node.kind.endswith("_") and node.inputs and node.inputs[0].node.block is node.block:
            taken = (value for value in node.outputs if value.uses or value.name.isidentifier())
            is_assigned = any(value not in tensors for value in taken)
            if not (is_assigned and builtin_named(node.kind)):
                tensors.add(node.inputs[0])
    return tensors


def _call(name: str, text: str, target: Value, result: Value, anchor: Node) -> Value:
    output = insert(Kind.CALL_FUNCTION, [target, result], result.type, anchor)
    output.node.attributes["graph"] = _parsed(name, text)
    return output


@cache
def _parsed(name: str, text: str) -> Graph:
    graph = parse_ir(text)
    graph.name = name
    for node in graph.walk():
        node.source = None  # An error then points at the in-place operator alone.
    return graph


@dataclass(slots=True)
class _Draft:
    """The items that an owned list has now, and whether its latest value has them yet."""

    items: list[Value]
    block: Block | None
    is_built: bool = True


class _Remover:
    def __init__(self, analysis: Analysis, tensors: set[Value]) -> None:
        self.analysis, self.tensors = analysis, tensors
        self.changed = False
        self.owned: dict[Value, int] = {}  # Each with the `mode` in which it was made.
        self.drafts: dict[Value, _Draft] = {}
        self.latest: dict[Value, Value] = {}
        self.named: dict[tuple[Node, int], Value] = {}  # The version that each use was given.
        self.cursors: dict[Block | None, Node] = {}
        self.mode = 0
        self.spare_items = 64

    def visit(self, block: Block) -> None:
        for node in block.nodes():
            self.cursors[block] = node
            self.spare_items += _ITEMS_PER_NODE
            target = node.inputs[0] if node.inputs else None
            if target and self.owned.get(target) == self.mode and target.node.block is block:
                edit = self.edit_list if target in self.drafts else self.replace_write
                if edit(node, target):
                    self.changed = True
                    continue
            self.use_inputs(node)
            for nested in node.blocks:
                self.visit(nested)
            self.mode += self.analysis.behaviour(node).switches_mode
            self.own_outputs(node)
        self.cursors[block] = block.tail
        passed_on = Counter(block.outputs)
        new = [v for v in passed_on if passed_on[v] == 1 and v.node.block is block]
        still_owned = {v: self.owned[v] for v in new if v in self.owned and v not in self.drafts}
        self.use_inputs(block.tail)
        self.owned.update((self.latest.get(v, v), mode) for v, mode in still_owned.items())

    def use_inputs(self, node: Node, dropped: int = 0) -> None:
        """Give the node the latest of each value, and disown those that it may keep."""
        behaviour = self.analysis.behaviour(node)
        keeps_all = behaviour.opaque or behaviour.stores or node.blocks or node.kind == Kind.RETURN
        shared = set(behaviour.shared) if any(value.uses for value in node.outputs) else set()
        inputs = []
        for position, value in enumerate(node.inputs):
            draft = self.drafts.get(value)
            if draft and not draft.is_built:
                self.build(value, draft)
            latest, named = (
                self.latest.get(value, value),
                self.named.get((node, position + dropped), value),
            )
            if named is not latest and not draft and self.may_be_number(value):
                latest = _call("as_left", _AS_LEFT, named, latest, node)
            inputs.append(latest)
            kept = position in shared and not (draft and node.kind in _READS_ITEMS)
            if keeps_all or kept or (draft and self.spare_items < len(draft.items)):
                self.owned.pop(value, None)
        if inputs != node.inputs:
            node.set_inputs(inputs)

    def own_outputs(self, node: Node) -> None:
        if node.kind == Kind.LIST_CONSTRUCT:
            self.owned[node.output], self.drafts[node.output] = (
                self.mode,
                _Draft(list(node.inputs), node.block),
            )
        elif node.kind == Kind.IF:
            for output, *results in zip(
                node.outputs, *(b.outputs for b in node.blocks), strict=True
            ):
                if all(self.owned.get(result) == self.mode for result in results):
                    self.owned[output] = self.mode
        elif not node.blocks and node.kind.startswith("aten::"):
            behaviour = self.analysis.behaviour(node)
            # Writing to a leaf that requires grad raises.
            if not (behaviour.shared or behaviour.opaque or "requires_grad" in node.keywords):
                tensors = (value for value in node.outputs if isinstance(value.type, TensorType))
                self.owned.update(dict.fromkeys(tensors, self.mode))

    def replace_write(self, node: Node, target: Value) -> bool:
        if self.analysis.behaviour(node).written != (0,) or len(node.outputs) > 1:
            return False
        twin, is_exact = self.twin(node, target)
        if not twin or (self.analysis.specialised and not is_exact):
            return False
        self.use_inputs(node)
        self.owned[target] = self.mode
        type = self.analysis.tensor_type(target)
        operands = node.inputs[:1] if node.kind in _DRAWS else node.inputs
        result = insert(twin, operands, type, node, () if node.kind in _DRAWS else node.keywords)
        result.node.infallible = node.infallible
        if not is_exact:
            twins, result = result, _call("as_written", _AS_WRITTEN, node.inputs[0], result, node)
            twins.type = TensorType()
        result.name = target.name
        self.latest[target] = result
        for output in node.outputs:
            self.named.update(dict.fromkeys(output.uses, result))
            output.replace_uses(target)
        node.remove()
        return True

    def may_be_number(self, value: Value) -> bool:
        """An unannotated parameter may be one, and so may what is computed from it."""
        made = value.node
        is_python = bool(made.blocks or builtin_named(made.kind)) and value not in self.tensors
        return is_python and self.analysis.tensor_type(value).dtype is None

    def twin(self, node: Node, target: Value) -> tuple[str, bool]:
        """The functional operator, and whether it is sure to give the target's own type."""
        analysis = self.analysis
        others = [value for value in node.inputs if value is not target]
        numbers = [v for v in others if analysis.is_immutable(v) or v.type in NUMBER_TYPES]
        if node.kind in _FILLS and len(numbers) == len(node.inputs) - 1 and not node.keywords:
            return _FILLS[node.kind], True
        if node.kind in _DRAWS:
            given = [analysis.known(value, "unknown") for value in others]
            is_standard = not node.keywords and given == [0, 1, None][: len(given)]
            return _DRAWS[node.kind] if is_standard else "", True
        name = node.kind.replace("::__i", "::__") if "::__i" in node.kind else node.kind[:-1]
        name = _RENAMED.get(node.kind, name)
        has_twin = node.kind.endswith("_") and not is_custom(node.kind) and overloads(name)
        if node.kind in _NO_TWIN or not has_twin:
            return "", False
        trial = Node(name, node.inputs, (), keywords=node.keywords)
        behaviour = behaviour_of(trial)
        trial.set_inputs(())
        elementwise = is_elementwise(name)
        if behaviour.shared or not behaviour.is_pure or analysis.behaviour(node).effect:
            return "", False
        if not elementwise and len(others) < len(node.inputs) - 1:
            return "", False  # It would read what it is writing.
        if elementwise and all(map(analysis.is_immutable, others)):
            return name, analysis.keeps_dtype(node, target, name)
        before, fact = analysis.tensor_type(target), evaluate(analysis.call(node, name)).result
        after = fact.type if isinstance(fact, TensorFact) else TensorType()
        same = before.dtype is not None and before.dtype is after.dtype
        # A new tensor is dense, and as the first operand it decides an elementwise result's layout.
        laid_out = has_known_layout(before) and before.strides == after.strides
        laid_out |= elementwise and not (has_known_layout(before) and has_known_layout(after))
        return name, same and have_same_sizes(before, after) and laid_out

    def edit_list(self, node: Node, target: Value) -> bool:
        draft, operands = self.drafts[target], node.inputs[1:]
        if node.keywords or any(value.uses for value in node.outputs) or target in operands:
            return False
        index = self.analysis.known(operands[0]) if len(operands) == 2 else None
        length = len(draft.items)
        if node.kind == "aten::append" and len(operands) == 1:
            place = slice(length, length)
        elif node.kind == "aten::insert" and isinstance(index, int):
            place = slice(index, index)
        elif (
            node.kind == "aten::_set_item" and isinstance(index, int) and -length <= index < length
        ):
            place = slice(index % length, index % length + 1)
        else:
            return False
        node.set_inputs(operands)
        self.use_inputs(node, dropped=1)
        draft.items[place], draft.is_built = node.inputs[-1:], False
        node.remove()
        return True

    def build(self, target: Value, draft: _Draft) -> None:
        result = insert(Kind.LIST_CONSTRUCT, draft.items, target.type, self.cursors[draft.block])
        result.node.attributes.update(target.node.attributes)
        result.name, draft.is_built = target.name, True
        self.latest[target] = result
        self.spare_items -= len(draft.items)
