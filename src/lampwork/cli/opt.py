"""`lampwork opt`."""

from typing import Annotated

import typer

from lampwork.cli.common import GraphFile, OutputFile, pass_names, read_graph, write_graph
from lampwork.ir.verify import verify
from lampwork.passes import PASSES, run_pass


def opt(
    file: GraphFile,
    passes: Annotated[
        str,
        typer.Option("--passes", "-p", help=f"Any of {', '.join(PASSES)}, with commas between."),
    ] = "",
    output: OutputFile = None,
) -> None:
    """Run passes on a graph, in the order given, and print the result."""
    names = pass_names(passes)
    graph = read_graph(file)
    for name in names:
        run_pass(name, graph)
        verify(graph)
    write_graph(graph, output)
