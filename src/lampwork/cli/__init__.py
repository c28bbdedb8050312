"""The `lampwork` command. Each of its commands is a function in a file of its own."""

from __future__ import annotations

import typer

from lampwork.cli.common import without_traceback
from lampwork.cli.opt import opt
from lampwork.cli.reduce import reduce

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    help="Compile, inspect and debug PyTorch programs.",
)
for command in (opt, reduce):
    app.command()(without_traceback(command))


def main() -> None:
    app(prog_name="lampwork")
