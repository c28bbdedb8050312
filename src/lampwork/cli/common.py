"""What the commands share: reading and writing graphs, and reporting a user's mistakes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated

import typer

from lampwork.codegen.target import Target, named_target
from lampwork.errors import CompileError
from lampwork.ir.graph import Graph
from lampwork.ir.parser import parse_ir
from lampwork.passes.pipeline import find_pass

GraphFile = Annotated[Path, typer.Argument(help="A file of IR text, or - for standard input.")]
OutputFile = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="Write the result here, not to the screen."),
]


class UsageError(Exception):
    """The command cannot do what was asked."""


def without_traceback(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def guarded(*args: object, **kwargs: object) -> None:
        try:
            command(*args, **kwargs)
        except (UsageError, CompileError, OSError) as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(1) from None

    return guarded


def read_text(file: Path) -> tuple[str, str]:
    """The text of a file of IR, and what errors call the file."""
    try:
        if str(file) == "-":
            return sys.stdin.read(), "<stdin>"
        return file.read_text(encoding="utf-8-sig"), str(file)
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not IR text in UTF-8, such as `str(f.graph)`") from None


def read_graph(file: Path) -> Graph:
    return parse_ir(*read_text(file))


def write_text(text: str, file: Path | None) -> None:
    if file is None:
        typer.echo(text, nl=False)
    else:
        file.write_text(text, encoding="utf-8")


def target_named(name: str) -> Target:
    try:
        return named_target(name)
    except ValueError as error:
        raise UsageError(str(error)) from None


def pass_names(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    for name in names:
        try:
            find_pass(name)
        except ValueError as error:
            raise UsageError(str(error)) from None
    return names
