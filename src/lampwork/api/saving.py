"""`save`: a compiled program as one file of data."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from lampwork.api.callables import Callable, ScriptMethod
from lampwork.api.modules import CompiledModule
from lampwork.errors import CompileError
from lampwork.formats.lamp import container
from lampwork.formats.lamp.obstacles import Example, Names, refuse_obstacles
from lampwork.formats.lamp.reader import Reader
from lampwork.formats.lamp.writer import describe
from lampwork.formats.tensors import Bytes, Tensors
from lampwork.frontend.lowering.function import COMPILING, Function
from lampwork.ir.kinds import Kind
from lampwork.system.atomic_files import write_files


def save(
    program: object,
    path_or_file: str | os.PathLike[str] | IO[bytes],
    _extra_files: Mapping[str, str | bytes] | None = None,
) -> None:
    """Write a compiled function or module, with its weights and its state, for `load` to read.

    A path is replaced in one step, so a reader finds either the old file or the whole new one.
    """
    content = _as_script_or_traces(program, _extra_files)
    if isinstance(path_or_file, str | os.PathLike):
        write_files({Path(path_or_file): content})
    else:
        path_or_file.write(content)


def _as_script_or_traces(program: object, extra_files: Mapping[str, str | bytes] | None) -> bytes:
    """A script that a file can hold serves more calls than the traces that run in its place."""
    if not isinstance(program, Callable) or (traced := program._lampwork_traced_form()) is None:
        return to_bytes(program, extra_files)
    from lampwork.formats.lamp.python_graphs import needs_python

    callers = [program, *filter(None, getattr(program, "_lampwork_methods", {}).values())]
    obstacles = (x.obstacle for caller in callers for x in caller._lampwork_executors.values())
    if not any(needs_python(x.culprit) for x in obstacles if x and not x.is_in_branch):
        with suppress(CompileError):
            return to_bytes(program, extra_files)
    return to_bytes(traced, extra_files, script=program)


def to_bytes(
    program: object,
    extra_files: Mapping[str, str | bytes] | None = None,
    is_whole: bool = False,
    script: Callable | None = None,
) -> bytes:
    """With `is_whole`, even Python that may never be reached is refused. If the program is traces
    that stand in for a `script`, they must hold for the calls that were made of that."""
    if not isinstance(program, Callable):
        given = type(program).__name__
        raise TypeError(f"save takes what script, trace, freeze or load gives, not a {given}")
    if isinstance(program, ScriptMethod):
        raise TypeError("save takes a whole module, and not one of its methods")
    if not program._lampwork_is_from_file and isinstance(program, CompiledModule):
        from lampwork.api.torch_modules import without_torchao

        program = without_torchao(program)
    root, methods = program._lampwork_saved_form()
    with COMPILING:
        try:
            if not program._lampwork_is_from_file:
                from lampwork.formats.lamp.python_values import translate

                root = translate(program)
            description, storages = describe(root, program._lampwork_weights)
        except RecursionError:
            raise CompileError("cannot save this program: it nests too deeply") from None
        copy = _read_back(description, storages)
        if not program._lampwork_is_from_file:
            entries = _entries(program if script is None else script, copy, methods)
            refuse_obstacles(copy, entries, _names(description), is_whole)
    return container.pack(description, storages, extra_files or {})


def _read_back(description: dict[str, Any], storages: Sequence[Bytes]) -> object:
    """No file is written that would not open."""
    text, named = json.dumps(description), {str(n): data for n, data in enumerate(storages)}
    try:
        return Reader(named, Tensors(None), len(text)).read(json.loads(text), None)
    except ValueError as error:
        raise CompileError(f"cannot save this program: {error}") from None


def _entries(program: Callable, copy: object, methods: Collection[str]) -> dict[str, list[Example]]:
    """The methods that must work, each with the calls that have been made of it."""
    if isinstance(copy, Function):
        return {"__call__": [*program._lampwork_examples.values()]}
    entries: dict[str, list[Example]] = {}
    for name in {"forward", *methods} & getattr(copy, "__methods__", {}).keys() - {"__call__"}:
        if name in methods or not methods:
            callers = [getattr(program, name), *[program] * (name == "forward")]
            entries[name] = [
                x for c in callers for x in getattr(c, "_lampwork_examples", {}).values()
            ]
    return dict(sorted(entries.items()))


def _names(description: Mapping[str, Any]) -> Names:
    assigned = _assigned(description["graphs"])
    tables = ("methods", "getters", "constants", "attributes", "fields")
    held = (
        name for entry in description["values"] for key in tables for name in entry.get(key, ())
    )
    return Names(assigned, {*assigned, *held})


def _assigned(blocks: Sequence[Mapping[str, Any]]) -> set[str]:
    nodes = [node for block in blocks for node in block["nodes"]]
    inner = [block for node in nodes for block in node.get("blocks", ())]
    names = {node["name"] for node in nodes if node["op"] == Kind.SET_ATTR}
    return names | _assigned(inner) if inner else names
