"""What the commands share: reading and writing graphs, and reporting a user's mistakes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from lampwork.errors import CompileError
from lampwork.ir.graph import Graph
from lampwork.ir.parser import parse_ir
from lampwork.passes.pipeline import find_pass

GraphFile = Annotated[Path, typer.Argument(help="A file of IR text, or - for standard input.")]
OutputFile = Annotated[
    Path | None, typer.Option("--output", "-o", help="Write the graph here, and not to the screen.")
]


class UsageError(Exception):
    """The command cannot do what was asked."""


def without_traceback(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except (UsageError, CompileError, OSError) as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(1) from None

    return guarded


def read_graph(file: Path) -> Graph:
    try:
        if str(file) == "-":
            return parse_ir(sys.stdin.read(), "<stdin>")
        return parse_ir(file.read_text(encoding="utf-8"), str(file))
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not IR text; write `str(f.graph)` to a file") from None


def write_graph(graph: Graph, file: Path | None) -> None:
    if file is None:
        typer.echo(str(graph), nl=False)
    else:
        file.write_text(str(graph), encoding="utf-8")


def pass_names(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    for name in names:
        try:
            find_pass(name)
        except ValueError as error:
            raise UsageError(str(error)) from None
    return names
