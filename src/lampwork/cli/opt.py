"""`lampwork opt`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from lampwork.cli.common import (
    GraphFile,
    OutputFile,
    UsageError,
    pass_names,
    read_text,
    target_named,
    write_text,
)
from lampwork.ir.loops.parser import is_loop_text, parse_program
from lampwork.ir.loops.printer import print_program
from lampwork.ir.loops.program import Program
from lampwork.ir.loops.verify import InvalidProgram
from lampwork.ir.parser import parse_ir
from lampwork.ir.verify import verify
from lampwork.loops.pipeline import Pass, remaining_passes, run_passes, times_text
from lampwork.passes import PASSES, run_pass

_PASSES_HELP = (
    f"Names with commas between. For a graph: {', '.join(PASSES)}. For a loop program: those that"
    " docs/loop-ir.md lists, or `lower` for all that it still needs."
)


def opt(
    file: GraphFile,
    passes: Annotated[str, typer.Option("--passes", "-p", help=_PASSES_HELP)] = "",
    output: OutputFile = None,
    target: Annotated[str, typer.Option(help="The processor for a loop program.")] = "native",
    times: Annotated[bool, typer.Option("--times", help="Time each loop pass.")] = False,
) -> None:
    """Run passes on a graph or a loop program, in the order given, and print the result."""
    text, name = read_text(file)
    if is_loop_text(text):
        program = parse_program(text, name)
        names = passes.replace(",", " ").split()
        seconds = _lower(program, names, target_named(target).loop_passes)
        if times:
            typer.echo(times_text(seconds), err=True)
        write_text(print_program(program), output)
        return
    graph = parse_ir(text, name)
    for pass_name in pass_names(passes):
        run_pass(pass_name, graph)
        verify(graph)
    write_text(str(graph), output)


def _lower(program: Program, names: Sequence[str], known: Sequence[Pass]) -> dict[str, float]:
    by_name = {each.name: each for each in known}
    for name in names:
        if name not in (*by_name, "lower"):
            raise UsageError(f"there is no loop pass called {name!r}; try {', '.join(by_name)}")
    # What `lower` stands for depends on what has run before it, so this is lazy.
    chosen = (
        each
        for name in names
        for each in (remaining_passes(program, known) if name == "lower" else [by_name[name]])
    )
    try:
        return run_passes(program, chosen, checks=True)
    except InvalidProgram as error:
        raise UsageError(str(error)) from None
