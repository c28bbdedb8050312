"""Tells the user's code from torch's and lampwork's."""

from __future__ import annotations

import sys
from functools import lru_cache
from itertools import pairwise
from pathlib import PurePath
from types import ModuleType

from lampwork.errors import Source
from lampwork.hosts.torch.loaded import loaded_torch


def users_line(source: Source, caller: Source | None = None) -> Source:
    """The innermost call that is not inside torch or lampwork."""
    source = source.called_from(caller)
    while source.caller and _is_library(source.file, loaded_torch()):
        source = source.caller
    return source


@lru_cache(maxsize=1024)
def _is_library(file: str, torch: ModuleType | None) -> bool:
    path, modules = PurePath(file), (torch, sys.modules["lampwork"])
    packages = (PurePath(module.__path__[0]) for module in modules if module)
    in_archive = ("__torch__", "torch") in pairwise(path.parts)
    return in_archive or any(map(path.is_relative_to, packages))
