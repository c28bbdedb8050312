"""Calls on tensors, which the process without torch makes on NumPy arrays."""

import atexit
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from conformance.verdicts import NotApplicable
from conformance.without_torch.messages import Message, Place, filled, skeleton_of
from lampwork.hosts.torch.values import from_torch, to_torch
from lampwork.ir.dtypes import DType

_NUMPY_TYPES = {
    to_torch(dtype): dtype.numpy
    for dtype in DType
    if dtype.name != "INDEX" and (dtype.is_native or dtype.name in ("COMPLEX64", "COMPLEX128"))
}
_TORCH_TYPES = {theirs: ours for ours, theirs in _NUMPY_TYPES.items()}


@cache
def _server(owner: int) -> subprocess.Popen[bytes]:
    """One for each process that asks, since a forked child must not share its parent's pipes."""
    command = [sys.executable, "-m", "conformance.without_torch.server"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    pipe = subprocess.PIPE
    server = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
    atexit.register(server.communicate)  # It ends when its input does.
    return server


def _ask(request: bytes | Message) -> Any:
    data, server = pickle.dumps(request), _server(os.getpid())
    try:
        server.stdin.write(data)
        server.stdin.flush()
        reply = pickle.load(server.stdout)
    except (EOFError, BrokenPipeError):
        _server.cache_clear()
        raise SystemError(f"the process without torch died with {server.wait()}") from None
    if isinstance(reply, Exception):
        raise reply
    return reply


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def _place(x: Tensor, block: int) -> Place:
    strides = tuple(step * x.itemsize for step in x.stride())
    offset = x.storage_offset() * x.itemsize
    return Place(block, offset, _NUMPY_TYPES[x.dtype], tuple(x.shape), strides)


def _tensor(place: Place, storage: torch.UntypedStorage) -> Tensor:
    size = place.dtype.itemsize
    strides = [step // size for step in place.strides]
    blank = torch.empty(0, dtype=_TORCH_TYPES[place.dtype])
    return blank.set_(storage, place.offset // size, place.shape, strides)


def _call(*args: Any, **kwargs: Any) -> Any:
    tensors: list[Tensor] = []
    skeleton = skeleton_of(from_torch((args, kwargs)), Tensor, tensors)
    if any(x.dtype not in _NUMPY_TYPES or x.layout is not torch.strided for x in tensors):
        raise NotApplicable("NumPy has no form for an argument")
    storages = list(dict.fromkeys(x.untyped_storage() for x in tensors))
    places = [_place(x, storages.index(x.untyped_storage())) for x in tensors]
    blocks = [bytearray(_bytes_of(storage).numpy()) for storage in storages]
    reply = _ask(Message(skeleton, places, blocks))
    storages += [torch.UntypedStorage(len(block)) for block in reply.blocks[len(storages) :]]
    for storage, block in zip(storages, reply.blocks, strict=True):
        memoryview(_bytes_of(storage).numpy())[:] = block
    tensors += [_tensor(place, storages[place.block]) for place in reply.places[len(tensors) :]]
    result = filled(reply.skeleton, tensors.__getitem__)
    if isinstance(result, Exception):
        raise result
    return to_torch(result)


def load_without_torch(file: bytes) -> Callable[..., Any]:
    """The process holds one program at a time, so this replaces the last."""
    _ask(file)
    return _call
