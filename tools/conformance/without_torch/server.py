"""The process without torch. It answers each pickled request on its input with one reply."""

import ctypes
import io
import pickle
import sys
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from conformance.without_torch.messages import Message, Place, filled, skeleton_of


class NoTorch:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch":
            raise ModuleNotFoundError("this process has no torch", name=name)


def _owner(array: np.ndarray) -> np.ndarray:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


def _reply(result: object, arrays: list[np.ndarray], given: Message) -> Message:
    """The arguments keep their numbers and their blocks. New ones come after them."""
    skeleton = skeleton_of(result, np.ndarray, arrays)
    fresh = arrays[len(given.places) :]
    spans = [byte_bounds(np.frombuffer(block, np.uint8)) for block in given.blocks]
    for low, high in sorted(byte_bounds(_owner(array)) for array in fresh if array.size):
        if not any(start <= low and high <= end for start, end in spans):
            overlaps = len(spans) > len(given.blocks) and low < spans[-1][1]
            spans.append((spans.pop()[0] if overlaps else low, high))
    places = list(given.places)
    for array in fresh:
        if array.size:
            address = array.ctypes.data
            block = next(n for n, (start, end) in enumerate(spans) if start <= address < end)
        else:
            address, block = 0, len(spans)
            spans.append((0, 0))
        offset = address - spans[block][0]
        places.append(Place(block, offset, array.dtype, array.shape, array.strides))
    blocks = [bytearray(ctypes.string_at(start, end - start)) for start, end in spans]
    return Message(skeleton, places, blocks)


def _portable(error: Exception) -> Exception:
    """A loaded program has error classes of its own, which cannot be pickled."""
    known = next(cls for cls in type(error).__mro__ if cls.__module__ in ("builtins", "lampwork"))
    return known(str(error))


def _call(program: Any, given: Message) -> Message:
    memory = [np.frombuffer(block, np.uint8) for block in given.blocks]
    arrays = [
        np.ndarray(p.shape, p.dtype, memory[p.block], p.offset if all(p.shape) else 0, p.strides)
        for p in given.places
    ]
    args, kwargs = filled(given.skeleton, arrays.__getitem__)
    try:
        result = _plain(program(*args, **kwargs))
    except Exception as error:
        result = _portable(error)
    return _reply(result, arrays, given)


def _plain(value: Any) -> Any:
    """Likewise for its named tuples."""
    if type(value) is list:
        return list(map(_plain, value))
    is_named = isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_fields"))
    return tuple(map(_plain, value)) if is_named else value


def serve() -> None:
    sys.meta_path.insert(0, NoTorch())
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    import lampwork as lw

    program = None
    while sys.stdin.buffer.peek():
        request = pickle.load(sys.stdin.buffer)
        try:
            if isinstance(request, bytes):
                program, reply = lw.load(io.BytesIO(request)), None
            else:
                reply = _call(program, request)
        except Exception as error:
            reply = _portable(error)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
