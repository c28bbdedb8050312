"""Values with arrays in them, sent so that their strides, aliases and identities survive."""

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Place(NamedTuple):
    """Where an array's elements lie. Its offset and strides are in bytes."""

    block: int
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Message(NamedTuple):
    skeleton: bytes  # The value, pickled with a number for each array.
    places: list[Place]
    blocks: list[bytearray]


def skeleton_of(value: object, kind: type, arrays: list[Any]) -> bytes:
    """Each object of this kind is added to `arrays`, unless it is there already."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: object) -> int | None:
            if not isinstance(item, kind):
                return None
            if not any(item is known for known in arrays):
                arrays.append(item)
            return [item is known for known in arrays].index(True)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def filled(skeleton: bytes, array_at: Callable[[int], Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return array_at(number)

    return Unpickler(io.BytesIO(skeleton)).load()
