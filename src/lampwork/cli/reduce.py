"""`lampwork reduce`."""

import importlib.util
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from lampwork.cli.common import (
    GraphFile,
    OutputFile,
    UsageError,
    pass_names,
    read_graph,
    write_text,
)
from lampwork.cli.reducer import disagreement, reduce_graph
from lampwork.errors import CompileError
from lampwork.ir.graph import Graph
from lampwork.system import process


def reduce(
    file: GraphFile,
    command: Annotated[
        str | None,
        typer.Option(
            "--command",
            "-c",
            help="Shrink while this shell command fails with the same status. It gets the path of"
            " each candidate in place of {}, or else as its last argument.",
        ),
    ] = None,
    passes: Annotated[
        str, typer.Option("--passes", "-p", help="Run these passes before compiling.")
    ] = "",
    seed: Annotated[int, typer.Option(min=0, help="Seeds the made-up arguments.")] = 0,
    output: OutputFile = None,
) -> None:
    """Shrink a graph while it disagrees with the interpreter, or while a command still fails."""
    graph = read_graph(file)
    symptom: Callable[[Graph], str]
    if command is not None:
        if passes:
            raise UsageError("--passes has no effect with --command")
        symptom, healthy = partial(_failure, command), "the command succeeds on it"
    elif importlib.util.find_spec("torch"):
        symptom = partial(disagreement, passes=pass_names(passes), seed=seed)
        healthy = "compiled code agrees with the interpreter"
    else:
        raise UsageError("the interpreter needs torch; install it, or use --command")
    if not (original := symptom(graph.copy())):
        raise UsageError(f"there is nothing to reduce in {file}: {healthy}")

    def still_fails(candidate: Graph) -> bool:
        try:
            return symptom(candidate) == original
        except CompileError:  # It has gained an input for which no argument can be made up.
            return False

    reduced = reduce_graph(graph, still_fails)
    write_text(str(reduced), output)
    before, after = (len(list(each.walk())) for each in (graph, reduced))
    typer.echo(f"# {before} nodes reduced to {after}; {original}", err=True)


def _failure(command: str, graph: Graph) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "candidate.ir")
        write_text(str(graph), path)
        quoted = process.quote_for_shell(str(path))
        line = command.replace("{}", quoted) if "{}" in command else f"{command} {quoted}"
        done = subprocess.run(line, shell=True, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode in (126, 127):  # The shell's own statuses for what it cannot start.
        raise UsageError(f"cannot run the command: {done.stderr.decode(errors='replace').strip()}")
    return f"the command exits with {done.returncode}" if done.returncode else ""
