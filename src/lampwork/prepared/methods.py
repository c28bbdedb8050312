"""Runs a call of a prepared model on its stored variants, and any other call in the usual way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from lampwork.errors import NotNative
from lampwork.hosts.numpy import foreign
from lampwork.hosts.torch.dynamo import hidden_from_dynamo
from lampwork.hosts.torch.loaded import is_grad_enabled, is_torch_tensor
from lampwork.hosts.torch.profiler import watch_profiler
from lampwork.hosts.torch.values import sharing_array, to_operand
from lampwork.ir.containers import map_parts, parts
from lampwork.prepared.storage import Form, Group
from lampwork.runtime import arrays, turns
from lampwork.runtime.python_code import MISS
from lampwork.runtime.variants import Function, observed
from lampwork.runtime.weights.ownership import reachable
from lampwork.signatures.methods import by_position


class PreparedMethod:
    """`call` stands in for the method's own `__call__`."""

    def __init__(self, method: Any, name: str, groups: Mapping[Form, Group], calls: str) -> None:
        """`calls` are the declared ones, for messages."""
        self._method, self._name, self._receiver = method, name, method._lampwork_receiver
        self._groups = {form: group for form, group in groups.items() if form[0] == name}
        self._functions = {form: [*_entries(group)] for form, group in self._groups.items()}
        self._latest: tuple[int, Function] = -1, _miss  # With its number of arguments.
        self._why_none = f"the prepared calls are {calls}"

    def forget(self) -> None:
        """The model is no longer the one that was prepared."""
        self._groups, self._functions, self._latest = {}, {}, (-1, _miss)
        self._why_none = "the model has been changed or handed out since it was prepared"

    @hidden_from_dynamo
    def call(self, /, *args: object, **kwargs: object) -> Any:
        count, latest = self._latest
        if count == len(args) and not kwargs:
            result = latest(self._receiver, *args)
            if result is not MISS:
                return result
        if kwargs:
            args, kwargs = by_position(self._method, args, kwargs)
        form, values = (self._name, len(args), tuple(kwargs)), (*args, *kwargs.values())
        if (result := self._try(form, values)) is not MISS:
            return result
        if (group := self._groups.get(form)) is None:
            return self._compile(form, values)
        if has_torchs := any(map(is_torch_tensor, parts(values))):
            watch_profiler()
        if (lent := _as_prepared(values, group, has_torchs)) is None:
            return self._compile(form, values)
        result = self._try(form, lent)
        if result is MISS and any(variant.updates_state for variant in group.variants):
            # Other threads may have changed the state between one variant and the next.
            with turns.holding(reachable(self._receiver)):
                result = self._try(form, lent)
        if result is MISS:
            result = self._compile(form, lent)
        return to_operand(result) if has_torchs else result

    def _try(self, form: Form, values: Sequence[object]) -> Any:
        for function, next_time in self._functions.get(form, ()) if observed.get() is None else ():
            if (result := function(self._receiver, *values)) is not MISS:
                self._latest = (-1 if form[2] else form[1]), next_time
                # Looking only afterwards leaves another thread no gap in which to forget it.
                if not self._functions:
                    self._latest = -1, _miss
                return result
        return MISS

    def _compile(self, form: Form, values: Sequence[object]) -> Any:
        _, count, keywords = form
        named = dict(zip(keywords, values[count:], strict=True))
        executor, everything = self._method.executor_for(values[:count], named)
        group = self._groups.get(form)
        executor.compare_misses_with(group.variants if group else [], self._why_none)
        return executor.call(*everything)


def _entries(group: Group) -> Iterator[tuple[Function, Function]]:
    """Each one's function, and what the call after it should try first. A variant with guards on
    sizes keeps its calls, since a later one may take them too without being tuned for them."""
    for position, variant in enumerate(group.variants):
        function = next_time = variant.entry(_miss)
        for earlier in reversed(group.variants[:position]):
            if earlier in group.conditional:
                next_time = earlier.entry(next_time)
        yield function, next_time


def _miss(*_: object) -> Any:
    return MISS


def _as_prepared(values: tuple[object, ...], group: Group, has_torchs: bool) -> Any:
    """The arguments with contiguous NumPy arrays for their tensors, as far as the program cannot
    tell. None if torch must see the call."""
    if has_torchs and (group.changes_arguments or _is_torch_watching(values)):
        return None

    def convert(value: Any) -> Any:
        if is_torch_tensor(value):
            value = sharing_array(value)
        elif foreign.is_foreign(value):
            value = foreign.as_array(value)
        if not isinstance(value, np.ndarray):
            return value
        foreign.refuse_mask(value)
        if value.flags.c_contiguous and not arrays.is_awkward(value):
            return with_usual_strides(np.asarray(value))
        may_copy = not (group.changes_arguments or group.exposes_arguments)
        return arrays.tidied(np.asarray(value)) if may_copy else value

    converted: dict[int, object] = {}

    def once(value: object) -> object:
        """An argument that is passed twice stays one."""
        is_container = isinstance(value, list | tuple | dict)
        return value if is_container else converted.setdefault(id(value), convert(value))

    # A container in which a tensor is replaced is a copy, so the caller would not see it edited.
    return tuple(map(once, values)) if group.changes_arguments else map_parts(values, once)


def with_usual_strides(array: np.ndarray) -> np.ndarray:
    """A dim of size 1 may have any stride, as that of `x[None]` is 0."""
    strides, step = [], array.itemsize
    for size in reversed(array.shape):
        strides.append(step)
        step *= max(size, 1)
    if (usual := tuple(reversed(strides))) == array.strides:
        return array
    return np.ndarray(array.shape, array.dtype, array, 0, usual)


def _is_torch_watching(values: Sequence[object]) -> bool:
    """Whether a mode is on, a gradient is wanted, or a tensor is not a plain one."""
    from lampwork.hosts.torch import modes

    if modes.active_mode() or modes.is_in_forward_mode():
        return True
    tensors = [*filter(is_torch_tensor, parts(values))]
    with suppress(NotNative):
        wants_gradient = is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        return wants_gradient or not all(map(arrays.describe, tensors))
    return True
