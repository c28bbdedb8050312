"""The `lampwork` command. Each of its commands is a function in a file of its own."""

from __future__ import annotations

import typer

from lampwork.cli.arguments import TAKES_WORDS
from lampwork.cli.bench import bench
from lampwork.cli.common import without_traceback
from lampwork.cli.explain import explain
from lampwork.cli.export import export
from lampwork.cli.opt import opt
from lampwork.cli.prepare import prepare
from lampwork.cli.reduce import reduce
from lampwork.cli.run import run

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    help="Run, prepare, export, inspect and debug PyTorch programs.",
)
for caller in (run, explain, bench, export):
    app.command(context_settings=TAKES_WORDS)(without_traceback(caller))
for command in (prepare, opt, reduce):
    app.command()(without_traceback(command))


def main() -> None:
    app(prog_name="lampwork")
