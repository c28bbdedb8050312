"""What the nodes that have no native form gave when they were interpreted."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence

from lampwork.errors import NotNative
from lampwork.frontend.constants import is_immutable
from lampwork.hosts.torch.constants import from_torch
from lampwork.hosts.torch.loaded import is_torch_tensor
from lampwork.hosts.torch.values import is_tensor
from lampwork.ir.graph import Node
from lampwork.ops.symbolic.host_calls import (
    ConstantForm,
    ContainerForm,
    Form,
    NumberForm,
    OperandForm,
    Sample,
    TensorForm,
)
from lampwork.runtime import arrays

# Layers of many sizes may share one node. With this many, sizes that follow others have shown it.
_MOST_SAMPLES = 128
# Each costs a compilation. After that the node ends native code, which is compiled round it.
_MOST_SURPRISES = 6
_MOST_REQUESTS = 2
# A longer result is left to the interpreter, since each item costs about 1 ms to compile.
_MOST_ITEMS = 64

Facts = tuple[Hashable, tuple[int, ...]]


class Profile:
    def __init__(self) -> None:
        self.has_run = False
        self._samples: dict[Node, tuple[Sample, ...]] = {}
        self._surprises: Counter[Node] = Counter()
        self._requests: Counter[Node] = Counter()

    def learn_from(self, other: Profile) -> None:
        self.has_run, self._samples = other.has_run, dict(other._samples)
        self._surprises = other._surprises.copy()

    def samples(self, node: Node) -> Sequence[Sample] | None:
        """None if the node is no longer worth calling from native code."""
        return None if self._surprises[node] >= _MOST_SURPRISES else self._samples.get(node, ())

    def wants_run(self, node: Node, is_certain: bool) -> bool:
        """Whether to interpret a call before compiling, so as to see what this node gives."""
        is_wanted = (is_certain or not self.has_run) and self._requests[node] < _MOST_REQUESTS
        self._requests[node] += is_wanted
        return is_wanted

    def note_surprise(self, node: Node) -> None:
        self._surprises[node] += 1

    def give_up(self, node: Node) -> None:
        self._surprises[node] = _MOST_SURPRISES

    def note(self, node: Node, operands: Sequence[object], result: object, grad: bool) -> None:
        facts = [_facts(operand, grad) for operand in operands]
        values: list[tuple[int, ...]] = []
        form = _form(result, operands, values)
        kinds, numbers = tuple(kind for kind, _ in facts), tuple(own for _, own in facts)
        sample = Sample(grad, kinds, numbers, form, tuple(values) if form else ())
        if sample not in (earlier := self._samples.get(node, ())):
            self._samples[node] = (*earlier[-_MOST_SAMPLES:], sample)

    def note_items(self, lookup: Node, items: Sequence[object], grad: bool) -> None:
        for item in items[:_MOST_ITEMS]:
            # An item's sizes have nothing to do with its position, and no size is negative.
            self.note(lookup, (None, -1), item, grad)


def _described(tensor: object) -> arrays.Array | None:
    try:
        return arrays.describe(tensor)
    except NotNative:
        return None


def _facts(operand: object, grad: bool) -> Facts:
    """As `specialise.predictions.described` has them of an abstract operand."""
    if is_tensor(operand) and (array := _described(operand)):
        is_tracked = grad and getattr(operand, "requires_grad", False)
        return (array.dtype, len(array.shape), is_tracked), array.shape
    if type(operand) is int:
        return "int", (operand,)
    if type(operand) is float:
        return "float", ()
    if isinstance(operand, (list, tuple)) and not any(item is operand for item in operand):
        items = [_facts(item, grad) for item in operand]
        return tuple(kind for kind, _ in items), tuple(n for _, own in items for n in own)
    return (repr(from_torch(operand)), ()) if is_immutable(operand) else ("object", (id(operand),))


def _form(
    result: object, operands: Sequence[object], values: list[tuple[int, ...]], is_top: bool = True
) -> Form | None:
    """None if native code cannot hold it. Its sizes and numbers are added to `values`."""
    kind = type(result)
    if is_torch_tensor(result):
        if (place := next((n for n, x in enumerate(operands) if x is result), None)) is not None:
            return OperandForm(place) if _described(result) else None
        if (array := _described(result)) is None or getattr(result, "requires_grad", False):
            return None
        values.append((*array.shape, *array.strides))
        return TensorForm(array.dtype, len(array.shape))
    if kind in (bool, int, float):
        values.append((int(result),) if isinstance(result, int) else ())
        return NumberForm(kind)
    # Only of the outermost list or dict can it be checked that nothing else holds it.
    is_changeable = is_top and kind in (list, dict, OrderedDict)
    if isinstance(result, (tuple, list, dict)):
        keys = tuple(result) if isinstance(result, dict) else ()
        is_plain = is_changeable or (isinstance(result, tuple) and not hasattr(result, "__dict__"))
        if not is_plain or len(result) > _MOST_ITEMS or any(type(key) is not str for key in keys):
            return None
        held = result.values() if isinstance(result, dict) else result
        items = tuple(filter(None, (_form(item, operands, values, False) for item in held)))
        return ContainerForm(kind, items, keys) if len(items) == len(result) else None
    is_constant = result is None or kind is str or from_torch(result) is not result
    return ConstantForm(kind, result) if is_constant else None
