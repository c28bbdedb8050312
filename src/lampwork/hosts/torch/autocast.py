"""The autocast blocks that the interpreter is in, and torch's mode as it sees them."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from lampwork.hosts.torch.constants import from_torch
from lampwork.hosts.torch.loaded import load_torch, loaded_torch
from lampwork.hosts.torch.values import to_torch
from lampwork.ir.dtypes import DType


class _Block(NamedTuple):
    device: str
    dtype: DType
    is_enabled: bool
    manager: AbstractContextManager[object]


class _Open(threading.local):
    blocks: tuple[_Block, ...] = ()


_open = _Open()


def enter_block(
    device: str, dtype: int | None, enabled: object, cache_enabled: bool | None = None
) -> bool:
    """The result is only for a graph to pass to `leave_block`."""
    wanted = block_dtype(device) if dtype is None else DType(dtype)
    manager: AbstractContextManager[object] = nullcontext()
    if load_torch() and (torch := loaded_torch()):
        wanted = dtype_in_torch(device) if dtype is None else wanted
        manager = torch.autocast(device, to_torch(wanted), bool(enabled), cache_enabled)
    manager.__enter__()
    _open.blocks += (_Block(device, wanted, bool(enabled), manager),)
    return True


def leave_block(_: object = None) -> None:
    leave_blocks_after(depth() - 1)


def depth() -> int:
    return len(_open.blocks)


def leave_blocks_after(count: int) -> None:
    left, _open.blocks = _open.blocks[count:], _open.blocks[:count]
    for block in reversed(left):
        block.manager.__exit__(None, None, None)


def _innermost(device: str) -> _Block | None:
    return next((block for block in reversed(_open.blocks) if block.device == device), None)


def is_in_enabled_block(device: str) -> bool:
    """A call with NumPy arrays goes by the program's own blocks, and not by torch's mode."""
    block = _innermost(device) if _open.blocks else None
    return block is not None and block.is_enabled


def block_dtype(device: str) -> DType:
    block = _innermost(device)
    return block.dtype if block else DType.BFLOAT16 if device == "cpu" else DType.FLOAT16


def is_enabled_in_torch(device: str = "cuda") -> bool:
    torch = loaded_torch()
    return bool(torch.is_autocast_enabled(device)) if torch else is_in_enabled_block(device)


def dtype_in_torch(device: str) -> DType:
    torch = loaded_torch()
    dtype: DType = from_torch(torch.get_autocast_dtype(device)) if torch else block_dtype(device)
    return dtype
