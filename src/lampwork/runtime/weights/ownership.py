"""Which parts of a frozen or loaded module may be treated as constants."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from lampwork.errors import NotNative
from lampwork.frontend.constants import is_identified, is_immutable
from lampwork.frontend.lowering.function import COMPILING, Compiled
from lampwork.hosts.torch.loaded import HostTensor
from lampwork.hosts.torch.values import is_tensor, to_numpy, to_operand
from lampwork.ir.dtypes import DType
from lampwork.runtime.arrays import describe
from lampwork.runtime.weights.encodings import Encoded
from lampwork.runtime.weights.paging import Pages, Spill

Encodings: TypeAlias = "list[tuple[HostTensor, Encoded]]"

# From here on, compiling takes so long that tidying up after it (some 20 ms) does not show.
_LARGE_BYTES = 32 << 20


def reachable(root: object, into_objects: bool = True) -> Iterator[Any]:
    """Each tensor, container and object that `root` holds, once."""
    seen: set[int] = set()
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) in seen or is_immutable(value) or is_identified(value):
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list):
            pending += value
        elif isinstance(value, tuple):
            pending += tuple.__iter__(value)  # A subclass's own methods may say anything.
        elif not is_tensor(value):
            if not into_objects:
                continue
            if isinstance(value, Compiled):
                pending.append(value._lampwork_state())
                continue
            pending.append(getattr(value, "__dict__", None))
        yield value


def _memory(value: Any) -> object:
    """What two values have in common if a change to one can change the other."""
    if isinstance(value, np.ndarray):
        while getattr(value, "base", None) is not None:
            value = value.base
    elif is_tensor(value):
        from lampwork.hosts.torch.tensors import storage_address

        if (address := storage_address(value)) is not None:
            return ("storage", address)
    return id(value)


class PrivateWeights:
    """The state of a module that nobody else can reach, until part of it is handed out.

    Each of its `watchers` is called once, when something that was constant stops being so.
    """

    def __init__(self, root: object, pages: Pages | None = None) -> None:
        self.root: Any = root
        self.pages = pages  # Whatever lies in them is as their file has it, while it is private.
        self.watchers: dict[Callable[[], None], None] = {}
        # Folded and packed weights, for as long as some variant uses them.
        self.prepared: WeakValueDictionary[Hashable, np.ndarray] = WeakValueDictionary()
        self.sources: dict[int, np.ndarray] = {}  # What they were made from, by address.
        # Each weight that has a form at lower precision, with that, by the weight's `id`.
        self.encodings: dict[int, tuple[HostTensor, Encoded]] = {}
        self._private = {_memory(value): value for value in reachable(root)}
        self._assigned: set[tuple[int, str]] = set()

    @property
    def is_large(self) -> bool:
        return self.pages is not None and len(self.pages.bytes) >= _LARGE_BYTES

    def holds(self, value: object) -> bool:
        return _memory(value) in self._private

    def unshared(self) -> set[int]:
        """The `id` of each tensor whose memory no other views."""
        tensors = [value for value in reachable(self.root) if is_tensor(value)]
        views = Counter(map(_memory, tensors))
        return {id(tensor) for tensor in tensors if views[_memory(tensor)] == 1}

    def valid_encodings(self) -> Encodings:
        """One whose weight has been handed out counts only if that is still as it was."""
        return [
            (weight, encoded)
            for weight, encoded in self.encodings.values()
            if self.holds(weight) or encoded.stands_for(to_numpy(weight))
        ]

    def take_encodings(self, encodings: Encodings) -> None:
        self.encodings |= {id(weight): (weight, encoded) for weight, encoded in encodings}

    def is_fixed(self, owner: object, name: str) -> bool:
        on_class = name not in getattr(owner, "__dict__", ()) and hasattr(type(owner), name)
        return (
            self.holds(owner)
            and (id(owner), name) not in self._assigned
            and (not on_class or name == "__dict__" or hasattr(owner, "__methods__"))
        )

    def hand_out(self, value: object, into_objects: bool = True) -> bool:
        """`value`, and all that it holds, is about to reach code that may change it.

        Says whether any of it was private until now.
        """
        return self.hand_out_only(reachable(value, into_objects))

    def hand_out_only(self, values: Iterable[object]) -> bool:
        """The same for just these, and not for what they hold."""
        lost = self._private.keys() & map(_memory, values)
        if lost:
            with self._changing():
                for memory in lost:
                    self._private.pop(memory, None)
        return bool(lost)

    def assigned_of(self, owners: Iterable[object]) -> list[tuple[object, str]]:
        """Their attributes that `note_write` has been told of."""
        by_id = {id(owner): owner for owner in owners}
        return [(by_id[key], name) for key, name in sorted(self._assigned) if key in by_id]

    def note_write(self, owner: object, name: str) -> None:
        """An attribute is about to be assigned."""
        if self.holds(owner) and (id(owner), name) not in self._assigned:
            with self._changing():
                self._assigned.add((id(owner), name))
                self.hand_out(getattr(owner, name, None))

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Under the lock, so that no code is being compiled on what was true before."""
        with COMPILING:
            yield
            self.prepared.clear()
            self.sources.clear()
            while self.watchers:
                self.watchers.popitem()[0]()


def private_copy(
    root: object, memo: dict[int, Any], encodings: Encodings | None = None
) -> PrivateWeights:
    """A deep copy, whose large weights lie in a file until they are used."""
    held = {id(value) for value in reachable(root)} if encodings else ()
    encodings = [pair for pair in encodings or () if id(pair[0]) in held]
    everything = reachable([root, encodings])
    plain = [value for value in everything if id(value) not in memo and _is_plain(value)]
    with Spill(sum(weight.nbytes for weight in plain), len(plain)) as spill:
        for weight in plain if spill.pages else ():
            if (twin := _spilled(weight, spill)) is not None:
                memo[id(weight)] = twin
        weights = PrivateWeights(copy.deepcopy(root, memo), spill.pages)
        weights.take_encodings(copy.deepcopy(encodings, memo))
        return weights


def _spilled(weight: HostTensor, spill: Spill) -> HostTensor | None:
    array = to_numpy(weight)
    dense = array.transpose(np.argsort(array.strides, kind="stable")[::-1])
    if not dense.flags.c_contiguous:
        return None
    if (data := spill.copy_of(dense.reshape(-1).view(np.uint8))) is None:
        return None
    twin = np.ndarray(array.shape, array.dtype, data, 0, array.strides)
    if isinstance(weight, np.ndarray):
        return twin
    tensor = to_operand(twin)
    return tensor if type(weight) is type(tensor) else type(weight)(tensor, weight.requires_grad)


def _is_plain(value: object) -> bool:
    """Whether it is a weight whose deep copy would be a copy of its elements and nothing more."""
    if isinstance(value, np.ndarray):
        return type(value) is np.ndarray and value.dtype.isnative and _is_number(value.dtype)
    try:
        if not is_tensor(value) or describe(value) is None:
            return False
    except NotNative:
        return False
    from lampwork.hosts.torch.tensors import is_only_its_elements

    return is_only_its_elements(value)


def _is_number(dtype: np.dtype[np.generic]) -> bool:
    return dtype.kind in "biuf" or dtype == DType.BFLOAT16.numpy
