"""Local rewrites. Each is exact for NaN, signed zero, dtype, layout, aliasing and errors."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Graph, Node, Value, split_arguments
from lampwork.ir.kinds import Kind
from lampwork.ir.schema import parse_schema
from lampwork.ir.types import BOOL, INT, TensorType
from lampwork.passes.analysis import Analysis
from lampwork.passes.analysis.behaviour import CONSTRUCTS, UNPACKS, aten
from lampwork.passes.analysis.evaluate import is_elementwise
from lampwork.passes.analysis.facts import (
    Known,
    TensorFact,
    has_known_layout,
    have_same_sizes,
    type_of,
)
from lampwork.passes.constants import fold_value
from lampwork.passes.dead_code import eliminate_dead_code
from lampwork.passes.edits import insert
from lampwork.passes.no_ops import bypass_view

Rewrite = Callable[[Node, Analysis], bool]

_REWRITES: dict[str, list[Rewrite]] = {}
_WITH_ALPHA = parse_schema("aten::add(Operand self, Operand other, Scalar alpha=1) -> Tensor")


def peephole(graph: Graph, analysis: Analysis | None = None) -> bool:
    """Apply each rewrite of this module wherever what is known of the types allows it."""
    analysis = analysis or Analysis(graph)
    changed = False
    for node in graph.walk():
        has_form = len(node.outputs) == 1 or node.kind in UNPACKS or node.kind == Kind.IF
        if node.kind in _REWRITES and node.inputs and has_form and analysis.is_pure(node):
            changed |= any(rewrite(node, analysis) for rewrite in _REWRITES[node.kind])
    if changed:
        eliminate_dead_code(graph, analysis)
    return changed


def rewrites(kinds: Iterable[str]) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for kind in kinds:
            _REWRITES.setdefault(kind, []).append(rewrite)
        return rewrite

    return register


def _forward(node: Node, values: Iterable[Value], analysis: Analysis) -> bool:
    for output, value in zip(node.outputs, values, strict=True):
        analysis.replace(output, value)
    node.remove()
    return True


def _types(node: Node, analysis: Analysis) -> tuple[TensorType, TensorType]:
    """The types of a node's first input and of its result."""
    return analysis.tensor_type(node.inputs[0]), analysis.tensor_type(node.outputs[0])


@rewrites(aten("type_as to cpu bool byte char short int long half bfloat16 float double"))
def drop_same_conversion(node: Node, analysis: Analysis) -> bool:
    """`x.type_as(y)` and `x.to(...)` are `x`, where dtype and device are known not to change."""
    before, after = _types(node, analysis)
    if before.dtype is None or before.device is None:
        return False
    if (before.dtype, before.device) != (after.dtype, after.device):
        return False
    if node.kind != "aten::type_as":
        given = analysis.arguments(node)
        options = [given.get(name) for name in ("copy", "memory_format", "pin_memory")]
        if not given or not all(_is_unset(option, analysis) for option in options):
            return False
    return _forward(node, node.inputs[:1], analysis)


def _is_unset(option: object, analysis: Analysis) -> bool:
    value = analysis.known(option, True) if isinstance(option, Value) else option
    return value is None or value is False


@rewrites(["aten::contiguous"])
def drop_contiguous(node: Node, analysis: Analysis) -> bool:
    """`x.contiguous()` is `x`, where its strides are known not to change."""
    before, after = _types(node, analysis)
    same = has_known_layout(before) and before.strides == after.strides
    return same and analysis.is_infallible(node) and _forward(node, node.inputs[:1], analysis)


@rewrites(aten("view view_as reshape reshape_as expand expand_as alias"))
def drop_same_view(node: Node, analysis: Analysis) -> bool:
    """A view of `x` with the sizes of `x` is `x`."""
    before, after = _types(node, analysis)
    if not have_same_sizes(before, after) or before.dtype != after.dtype:
        return False
    if has_known_layout(before) and before.strides != after.strides:
        return False
    # A view made without grad does not pass it on.
    return (
        analysis.is_infallible(node) and not analysis.switches_mode and bypass_view(node, analysis)
    )


def _operands(node: Node, analysis: Analysis) -> tuple[Value, Value] | None:
    """The two operands of an arithmetic node that has no other argument but `alpha=1`."""
    bound = _WITH_ALPHA.bind(*split_arguments(node), lambda value: "Any")
    if bound is None:
        return None
    left, right, alpha = bound
    has_alpha = node.kind in ("aten::add", "aten::sub")
    plain = not isinstance(alpha, Value) or (has_alpha and analysis.fact(alpha) == Known(1))
    return (left, right) if plain else None


def _beside_neutral(node: Node, analysis: Analysis) -> Value | None:
    """The other operand, where one is a number that leaves every value as it was."""
    if (operands := _operands(node, analysis)) is None:
        return None
    commutes = node.kind in ("aten::add", "aten::mul")
    for x, number in (operands, operands[::-1])[: 1 + commutes]:
        constant = analysis.fact(number)
        fact = analysis.fact(x)
        floating = isinstance(fact, TensorFact) and any(d.is_floating for d in fact.dtypes)
        # Adding 0.0 turns -0.0 into 0.0, and so does subtracting -0.0.
        neutrals = {
            "aten::add": [Known(-0.0)] if floating else [Known(0)],
            "aten::sub": [Known(0), Known(0.0)],
        }.get(node.kind, [Known(1), Known(1.0)])
        if constant in neutrals:
            return x
    return None


@rewrites(aten("add sub mul div pow"))
def drop_neutral_operand(node: Node, analysis: Analysis) -> bool:
    """`x * 1`, `x / 1`, `x ** 1`, `x - 0` and, for integers, `x + 0` are `x`."""
    x = _beside_neutral(node, analysis)
    if x is None:
        return False
    if type_of(analysis.fact(x)) == INT == type_of(analysis.fact(node.output)):
        return _forward(node, [x], analysis)
    return analysis.keeps_dtype(node, x) and _drop_copy(node, x, analysis)


@rewrites(["aten::clone"])
def drop_clone(node: Node, analysis: Analysis) -> bool:
    """`x.clone()` is `x`, where nobody can tell the copy from the original."""
    plain = all(analysis.fact(option) == Known(None) for option in node.inputs[1:])
    return plain and _drop_copy(node, node.inputs[0], analysis)


@rewrites(["aten::neg"])
def drop_double_negation(node: Node, analysis: Analysis) -> bool:
    """`-(-x)` is `x`."""
    inner = node.inputs[0].node
    if inner.kind != node.kind or len(inner.inputs) != 1 or analysis.is_written(inner.output):
        return False
    return analysis.is_infallible(inner) and _drop_copy(node, inner.inputs[0], analysis)


def _drop_copy(node: Node, x: Value, analysis: Analysis) -> bool:
    """Use `x` for the node's result, which is a new tensor with the same elements."""
    copy = node.output
    if not isinstance(analysis.fact(x), TensorFact) or not analysis.is_infallible(node):
        return False
    if analysis.is_written(x) or copy in analysis.mutated or analysis.switches_mode:
        return False
    is_new = is_elementwise(x.node.kind) and not analysis.behaviour(x.node).shared
    if analysis.is_visible(copy) and not (
        is_new and len(x.uses) == 1 and x.node.block is node.block
    ):
        return False
    before, after = analysis.tensor_type(x), analysis.tensor_type(copy)
    same_layout = is_new or (has_known_layout(before) and before.strides == after.strides)
    if not same_layout and not all(_ignores_gaps(user, copy, analysis) for user, _ in copy.uses):
        return False
    return _forward(node, [x], analysis)


def _ignores_gaps(user: Node, x: Value, analysis: Analysis) -> bool:
    """Whether the layout of the user's result is the same for `x` as for a dense copy of it."""
    if not is_elementwise(user.kind) or analysis.behaviour(user).shared:
        return False
    sizes = analysis.tensor_type(x).sizes
    is_alone = all(value is x or analysis.is_immutable(value) for value in user.inputs)
    return is_alone or (sizes is not None and len(sizes) <= 1)


@rewrites(["aten::add"])
def fuse_addmm(node: Node, analysis: Analysis) -> bool:
    """`mm(a, b) + c` is `addmm(c, a, b)`, where `c` has their dtype and adds no dims."""
    operands = _operands(node, analysis)
    if operands is None or not analysis.is_infallible(node) or analysis.switches_mode:
        return False
    for product, bias in (operands, operands[::-1]):
        mm = product.node
        if mm.kind != "aten::mm" or len(product.uses) != 1 or mm.block is not node.block:
            continue
        if (
            mm.keywords
            or not analysis.is_infallible(mm)
            or any(map(analysis.is_written, mm.inputs))
        ):
            continue
        made, added, total = map(analysis.tensor_type, (product, bias, node.output))
        if made.dtype not in (DType.FLOAT32, DType.FLOAT64) or not have_same_sizes(made, total):
            continue
        if (added.dtype, added.device) != (made.dtype, made.device) or added.sizes is None:
            continue
        row_major = has_known_layout(total) and total.strides == made.strides
        if row_major or product is operands[0] or len(added.sizes) < 2:
            fused = insert("aten::addmm", [bias, *mm.inputs], node.output.type, node)
            fused.name, fused.node.infallible = node.output.name, node.infallible
            analysis.facts[fused] = analysis.fact(node.output)
            return _forward(node, [fused], analysis)
    return False


@rewrites([*aten("len size dim numel __is__ __isnot__"), Kind.DTYPE])
def fold_query(node: Node, analysis: Analysis) -> bool:
    """A length, a size, a dtype or a test for None is a constant, where the types settle it."""
    return fold_value(node.output, analysis)


@rewrites([*UNPACKS, "aten::__getitem__", Kind.TUPLE_INDEX])
def read_through_container(node: Node, analysis: Analysis) -> bool:
    """An item of a tuple, or of a list that never changes, is the value that was put there."""
    container = node.inputs[0]
    made = container.node
    if made.kind not in CONSTRUCTS:
        return False
    if made.kind == Kind.LIST_CONSTRUCT and container in analysis.mutated:
        return False
    if node.kind in UNPACKS:
        return len(made.inputs) == len(node.outputs) and _forward(node, made.inputs, analysis)
    index, length = analysis.known(node.inputs[-1]), len(made.inputs)
    if not isinstance(index, int) or not -length <= index < length:
        return False
    return _forward(node, [made.inputs[index]], analysis)


@rewrites([Kind.UNCHECKED_CAST])
def drop_needless_cast(node: Node, analysis: Analysis) -> bool:
    """A cast to the type that a value already has is that value."""
    before, after = node.inputs[0].type, node.outputs[0].type
    same = before == after or (isinstance(before, TensorType) and isinstance(after, TensorType))
    return same and _forward(node, node.inputs[:1], analysis)


@rewrites(aten("Int Float Bool"))
def drop_same_number_type(node: Node, analysis: Analysis) -> bool:
    """`int(n)` is the int `n`, and likewise for floats and bools."""
    same = type_of(analysis.fact(node.inputs[0])) == analysis.behaviour(node).number
    return same and len(node.inputs) == 1 and _forward(node, node.inputs, analysis)


@rewrites(["aten::Int", "aten::__not__"])
def drop_round_trip(node: Node, analysis: Analysis) -> bool:
    """`int(tensor(n))` is the int `n`, and `not not b` is the bool `b`."""
    inverse, type = (Kind.NUM_TO_TENSOR, INT) if node.kind == "aten::Int" else (node.kind, BOOL)
    inner = node.inputs[0].node
    if inner.kind != inverse or len(inner.inputs) != 1 or node.inputs[0] in analysis.mutated:
        return False
    return type_of(analysis.fact(inner.inputs[0])) == type and _forward(
        node, inner.inputs, analysis
    )


@rewrites([Kind.IF])
def bypass_branch(node: Node, analysis: Analysis) -> bool:
    """A result that both branches agree on is that value, and `True if b else False` is `b`."""
    (condition,) = node.inputs
    changed = False
    for output, yes, no in zip(node.outputs, *(b.outputs for b in node.blocks), strict=True):
        repeats_condition = (
            analysis.fact(condition) == BOOL
            and (yes is condition or analysis.known(yes) is True)
            and (no is condition or analysis.known(no) is False)
        )
        if output.uses and (repeats_condition or yes is no):
            analysis.replace(output, condition if repeats_condition else yes)
            changed = True
    return changed
