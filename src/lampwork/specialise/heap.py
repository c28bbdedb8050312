"""Reads and writes the attributes of objects and the contents of lists and dicts.

Nothing real is changed while specialising. Each path keeps what it has written in
`State.attributes`, and each exit makes those writes.
"""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import is_dataclass
from functools import partial
from typing import Any, TypeGuard

from lampwork.frontend.constants import is_immutable
from lampwork.ops.symbolic.emission import require
from lampwork.ops.symbolic.host_objects import HostObject, Local, NeedsTorch, NeverNative
from lampwork.ops.symbolic.joins import UNDEFINED, may_be_one
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract, Owner, leaves, parts
from lampwork.specialise.contents import APPENDED, CONTENTS, Container, packed, unpacked
from lampwork.specialise.state import State

# To change one item of the caller's, all are guarded, and each takes about 1 ms to compile.
_MOST_ITEMS_TO_EDIT = 1024


def is_container(value: Abstract) -> TypeGuard[Owner]:
    """Whether it stands for a list or dict whose contents only `opened` can give."""
    return isinstance(value, (HostObject, Local)) and isinstance(value.value, (list, dict))


def is_edited(state: State, container: Owner) -> bool:
    return any((container, name) in state.attributes for name in (CONTENTS, APPENDED))


def opened(state: State, value: Abstract, deep: bool = False) -> Abstract:
    """A copy of what such a container holds now. Any other value is given back."""
    if is_container(value):
        contents = unpacked(state.read_attribute(state.attributes, (value, CONTENTS)))
        if isinstance(contents, dict) and isinstance(value, HostObject):
            contents.update(assigned_in(state, value))
        value = OrderedDict(contents) if isinstance(value.value, OrderedDict) else contents
    if deep and type(value) in (list, tuple) and any(map(is_container, parts(value))):
        return type(value)(opened(state, item, deep) for item in value)
    return value


def assigned_in(
    state: State, mapping: HostObject, names: Collection[object] | None = None
) -> Iterator[tuple[str, Abstract]]:
    """The attributes assigned so far that this dict holds for their object, as `__dict__` does."""
    for (owner, name), value in list(state.attributes.items()):
        is_wanted = name in names if names is not None else name not in (CONTENTS, APPENDED)
        if is_wanted and isinstance(owner, HostObject):
            is_module = isinstance(value, HostObject) and hasattr(type(value.value), "add_module")
            if is_module:  # Assigning one may move the name to another of the owner's tables.
                require(name not in mapping.value, "it reads a submodule that is being assigned")
            if state.caller.keeps_attribute(mapping, owner, name):
                require(not is_module, "it reads a submodule that is being assigned")
                yield name, value


def make_container(state: State, contents: Container) -> Local:
    made = Local(type(contents)(), state.top_node)
    store_contents(state, made, contents)
    return made


def check_may_edit(container: Owner) -> None:
    if isinstance(container, HostObject) and len(container.value) > _MOST_ITEMS_TO_EDIT:
        raise NeverNative("it changes a long list or dict of the caller's")


def store_contents(state: State, container: Owner, contents: Container) -> None:
    if isinstance(contents, dict):
        require(not leaves([*contents]), "it uses a run-time value as a key")
        require(all(map(is_immutable, contents)), "it uses an object as a key")
    if isinstance(container, HostObject):
        state.caller.will_edit(container)
        if isinstance(contents, dict):
            require(not any(assigned_in(state, container)), _TWO_WAYS)
            state.edited_dicts.setdefault(container, set()).update(container.value, contents)
    state.write(container, CONTENTS, packed(contents))


def append_unopened(state: State, container: Abstract, items: tuple[Abstract, ...]) -> bool:
    """Add to a list of the caller's without guarding what it holds, if that can be done."""
    is_unopened = isinstance(container, HostObject) and type(container.value) is list
    if not is_unopened or (container, CONTENTS) in state.attributes:
        return False
    state.caller.will_edit(container)
    state.write(container, APPENDED, state.attributes.get((container, APPENDED), ()) + items)
    return True


_TWO_WAYS = "it reaches an attribute both by its name and through its object's dict"


def _check_not_edited(state: State, owner: HostObject, name: str) -> None:
    for mapping, keys in state.edited_dicts.items():
        require(
            name not in keys or not state.caller.keeps_attribute(mapping, owner, name), _TWO_WAYS
        )


def read_attribute(state: State, owner: Owner, name: str) -> Abstract:
    """An attribute that is plain data. Of a `Local` it must have been assigned."""
    if isinstance(owner, HostObject):
        _check_not_edited(state, owner, name)
    value = state.read_attribute(state.attributes, (owner, name))
    require(value is not UNDEFINED, "the attribute may not have been set")
    if (owner, name) not in state.attributes:
        state.first_values[owner, name] = value
    return value


def assign_attribute(state: State, owner: Abstract, name: str, value: Abstract) -> None:
    require(isinstance(owner, (HostObject, Local)), "it assigns to what is not an object")
    if name == CONTENTS:  # As `State.write` recorded it.
        is_dict = isinstance(owner.value, dict)
        store_contents(state, owner, dict(zip(*value, strict=True)) if is_dict else list(value))
    elif name == APPENDED:
        state.write(owner, name, value)
    elif isinstance(owner, Local):
        _check_class_allows(state, owner, name)
        state.write(owner, name, value)
    else:
        _assign_callers(state, owner, name, value)


def _check_class_allows(state: State, owner: Local, name: str) -> None:
    cls: Any = type(owner.value)
    is_property = hasattr(inspect.getattr_static(cls, name, None), "fset")
    is_field = is_dataclass(cls) and name in cls.__dataclass_fields__
    is_initialised = is_field and (owner, name) not in state.attributes
    require(cls.__dictoffset__ or hasattr(cls, name), "its class has no slot for it")
    is_plain = inspect.getattr_static(cls, "__setattr__") is object.__setattr__
    is_checked = owner.serial < state.first_serial  # When an earlier graph was specialised.
    require(
        is_checked or ((is_plain or is_initialised) and not is_property), "its class assigns it"
    )


def _assign_callers(state: State, owner: HostObject, name: str, value: Abstract) -> None:
    _check_not_edited(state, owner, name)
    state.caller.will_write(owner, name)
    # As in `self.weight += 1`. What native code gave back might not be a Parameter.
    is_unassigned, is_tensor = (owner, name) not in state.attributes, isinstance(value, Tensor)
    if is_unassigned and is_tensor and state.first_values.get((owner, name)) is value:
        return
    given = value if is_tensor and any(value is x for x in state.recorder.inputs) else None
    # If it has just been given a Parameter, it will now take nothing else.
    candidates = [given, *_inputs_it_may_be(state, state.attributes.get((owner, name)))]
    registers = partial(state.caller.registers, owner, name, is_tensor or value is None)
    if any(map(registers, candidates)):
        # Between regions, a call on NumPy would make an array of a Parameter.
        raise NeedsTorch("the module has rules for assigning parameters and buffers")
    state.write(owner, name, value)


def _inputs_it_may_be(state: State, value: Abstract) -> list[Tensor]:
    """The caller's torch tensors that a value from a branch or a loop may be."""
    given = (x for x in state.recorder.inputs if isinstance(x, Tensor) and x.grad_sources)
    if not isinstance(value, Tensor) or not value.grad_sources:
        return []
    return [x for x in given if x.grad_sources <= value.grad_sources and may_be_one(value, x)]
