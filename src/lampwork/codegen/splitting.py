"""Splits a program's LLVM text into modules that can be compiled apart and then linked."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

# Each part costs LLVM 3 ms to start on, and this many lines take it 20 ms.
_LEAST_LINES = 500
_MOST_PARTS = 8

_NAME = re.compile(r"@([\w.]+)")
_LINKAGE = re.compile(r"^define (internal )?")


class Part(NamedTuple):
    text: str
    is_glue: bool


def split(text: str, glue: Collection[str] = ()) -> list[Part]:
    """The longest comes first. The functions named in `glue` get a part of their own, if they are
    long enough for one. The text may have no global variable."""
    declarations, *bodies = re.split(r"^(?=define )", text, flags=re.M)
    functions = {_NAME.findall(_head(body))[0]: body for body in bodies}
    lines = {name: body.count("\n") for name, body in functions.items() if not _is_inlined(body)}
    groups = []
    if sum(lines.get(name, 0) for name in glue) >= _LEAST_LINES:
        groups.append([*glue])
        lines = {name: count for name, count in lines.items() if name not in glue}
    count = min(max(sum(lines.values()) // _LEAST_LINES, 1), _MOST_PARTS, len(lines))
    if len(groups) + count < 2:
        return [Part(text, False)]
    parts = [Part(declarations + _module(group, functions), True) for group in groups]
    parts += [Part(declarations + _module(x, functions), False) for x in _shared_out(lines, count)]
    return sorted(parts, key=lambda part: (part.is_glue, -len(part.text)))


def _shared_out(lines: dict[str, int], count: int) -> list[list[str]]:
    """Groups of about equal length. A kernel's task, `NAME.task`, stays with it."""
    units: dict[str, list[str]] = {}
    for name in lines:
        units.setdefault(name.removesuffix(".task"), []).append(name)

    def length(names: list[str]) -> int:
        return sum(map(lines.__getitem__, names))

    groups: list[list[str]] = [[] for _ in range(count)]
    for unit in sorted(units.values(), key=length, reverse=True):
        min(groups, key=length).extend(unit)
    return [group for group in groups if group]


def _module(own: list[str], functions: dict[str, str]) -> str:
    """It has a copy of each function that is inlined into its own, and declares the others."""
    texts = {name: _LINKAGE.sub("define ", functions[name], count=1) for name in own}
    pending = [*texts.values()]
    while pending:
        for name in dict.fromkeys(_NAME.findall(pending.pop())):
            if name in texts or (body := functions.get(name)) is None:
                continue
            if _is_inlined(body):
                texts[name] = body
                pending.append(body)
            else:
                texts[name] = _LINKAGE.sub("declare ", _head(body)).removesuffix("{")
    return "\n".join(texts.values())


def _head(body: str) -> str:
    return body[: body.index("\n")]


def _is_inlined(body: str) -> bool:
    return " alwaysinline " in _head(body)
