"""Writes the nodes that build, at each call, the Python values that a traced program has made."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import FunctionType, MemberDescriptorType
from typing import TYPE_CHECKING

import numpy as np
import torch

from lampwork.frontend.constants import is_definition, is_immutable
from lampwork.frontend.lowering.function import Compiled
from lampwork.hosts.torch.constants import constant_form
from lampwork.hosts.torch.values import to_operand
from lampwork.ir.dtypes import is_numpy_number
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.tracer import purity
from lampwork.tracer.numbers import Number
from lampwork.tracer.pins import is_program_object

if TYPE_CHECKING:
    from lampwork.tracer.objects import Objects

MOST_NESTED = 100


class Results:
    def __init__(self, objects: Objects) -> None:
        self.objects, self.tape = objects, objects.tape
        self._built: dict[int, tuple[object, Value | None]] = {}

    def value_of(self, real: object, depth: int = 0) -> Value:
        """The value that stands for anything that the program holds."""
        tape, known = self.tape, self.objects.known
        if isinstance(real, Number):
            return real.value if real.tape is tape else tape.constant(real.actual)
        if isinstance(real, torch.Tensor):
            if (value := tape.find(real)) is None:
                self._require_older_than_run(real)
                tape.bind(real, value := tape.constant(real), is_exposed=True)
            return value
        if id(real) in known and id(real) not in self._built:
            return known[id(real)].value
        if is_numpy_number(real):
            return tape.constant(real)
        if isinstance(real, (tuple, slice)):
            return self.construct(real, depth)
        if self._is_constant(real):
            return tape.constant(constant_form(real))
        is_record = is_program_object(real) or _is_torchs_record(real)
        if isinstance(real, (list, dict)) or (is_record and not callable(real)):
            return self._construct_once(real, depth)
        tape.give_up(f"a {type(real).__name__} that it makes outlives the traced code")

    def _require_older_than_run(self, tensor: torch.Tensor) -> None:
        """Torch makes some aliases without telling any mode, as `as_subclass` does."""
        if self.tape.is_in_calls_memory(tensor):
            self.tape.give_up("it makes a view of a tensor in a way that a trace cannot see")

    def _is_constant(self, real: object) -> bool:
        """Whether every call that the trace holds for would have this object, or its equal."""
        if isinstance(real, torch.nn.Module):
            return id(real) not in self.objects.made
        if isinstance(real, Compiled | range | np.dtype) or is_immutable(real):
            return True
        if id(real) in self.objects.pins.pinned:
            return True
        if type(real) is FunctionType:
            return not (real.__closure__ or real.__defaults__ or real.__kwdefaults__)
        is_torchs = type(real).__module__.startswith("torch") and not hasattr(real, "__dict__")
        return is_torchs or is_definition(real)

    def operand(self, real: object) -> Value:
        """`value_of`, for an operator, which only looks at a list or an array, and keeps none."""
        if isinstance(real, list | torch.Size) and type(real) in (list, torch.Size):
            return self.tape.list([self.operand(item) for item in real])
        if type(real) is tuple:
            return self.tape.tuple([self.operand(item) for item in real])
        if isinstance(real, np.ndarray):
            return self.tape.literal(to_operand(real))
        return self.value_of(real)

    def forget_built(self) -> None:
        self._built.clear()

    def _construct_once(self, real: object, depth: int) -> Value:
        if id(real) not in self._built:
            self._built[id(real)] = real, None
            self._built[id(real)] = real, self.construct(real, depth)
        if (value := self._built[id(real)][1]) is None:
            self.tape.cannot(f"a {type(real).__name__} that holds itself", "")
        return value

    def construct(self, real: object, depth: int = 0) -> Value:
        tape, kind = self.tape, type(real)
        if depth > MOST_NESTED:
            tape.cannot(f"containers nested more than {MOST_NESTED} deep", "")

        def values(items: Iterable[object]) -> list[Value]:
            return [self.value_of(item, depth + 1) for item in items]

        def table(mapping: Mapping[str, object]) -> Value:
            return tape.dict(values(mapping.keys()), values(mapping.values()))

        if isinstance(real, slice):
            return tape.emit(Kind.SLICE, *values((real.start, real.stop, real.step)))
        if isinstance(real, tuple):
            if kind is torch.Size:
                return tape.emit(Kind.SIZE, tape.list(values(real)))
            if kind is tuple:
                return tape.tuple(values(real))
            if hasattr(kind, "n_fields"):  # What `x.max(dim)` gives is not made as tuples are.
                return tape.emit(Kind.PYTHON_OP, tape.tuple(values(real)), function=kind)
            return tape.emit(Kind.NAMED_TUPLE, tape.constant(kind), *values(real))
        items = tape.constant(None)
        if isinstance(real, (list, dict)):
            items = tape.list(values(real)) if isinstance(real, list) else table(real)
            if kind in (list, dict) or id(real) in self.objects.known:
                return items
        return tape.emit(Kind.OBJECT, tape.constant(kind), table(_attributes(real)), items)


def _is_torchs_record(real: object) -> bool:
    """A distribution is one."""
    return type(real).__module__.startswith("torch.") and purity.is_written_in_python(type(real))


def slots_of(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [
        name for name, each in members if type(each) is MemberDescriptorType and name != "__dict__"
    ]


def _attributes(real: object) -> dict[str, object]:
    filled = {name: getattr(real, name) for name in slots_of(type(real)) if hasattr(real, name)}
    return getattr(real, "__dict__", {}) | filled
