"""`lampwork explain`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lampwork.api.compiling import compile
from lampwork.cli.arguments import MethodName, Words, load_call
from lampwork.cli.common import UsageError, read_graph
from lampwork.cli.output import check_writable, model_errors
from lampwork.cli.precision import Calibration, KeptLayers, Precision, PrecisionName
from lampwork.cli.reducer import example_arguments
from lampwork.explanation import explain as explain_call
from lampwork.system.atomic_files import write_files
from lampwork.system.progress import progress


def explain(
    file: Annotated[
        Path, typer.Argument(help="A TorchScript archive, a .lamp file, or IR text in a .ir file.")
    ],
    words: Words = None,
    method: MethodName = "forward",
    graph: Annotated[bool, typer.Option("--graph", help="Also print the optimised graph.")] = False,
    loops: Annotated[bool, typer.Option("--loops", help="Also print the loops.")] = False,
    llvm: Annotated[bool, typer.Option("--llvm", help="Also print the LLVM IR.")] = False,
    assembly: Annotated[bool, typer.Option("--assembly", help="Also print the assembly.")] = False,
    html: Annotated[
        Path | None, typer.Option(help="Write a page with source, graph and kernels side by side.")
    ] = None,
    precision: PrecisionName = None,
    calibration: Calibration = None,
    keep_float32: KeptLayers = None,
) -> None:
    """Show the kernels of one call, why each fusion stopped, and what is not native.

    \b
      lampwork explain silero_vad.jit 'float32[1,512]' 16000 --html report.html
      lampwork explain graph.ir --loops
    """
    if html is not None:
        check_writable(html, (".html", ".htm"))
    lowering = Precision(precision, calibration, keep_float32)
    if _is_text(file) and any(lowering):
        raise UsageError("--precision is for a model with weights, and not for a graph")
    with progress(f"Compiling {file}"):
        function, (args, kwargs) = (
            _graph_call(file, words) if _is_text(file) else load_call(file, method, words, lowering)
        )
        with model_errors():
            report = explain_call(function, *args, **kwargs)
    typer.echo(report)
    if graph:
        typer.echo("".join(f"\n{one}" for one in report.graphs), nl=False)
    for wanted, part in ((loops, "loops"), (llvm, "llvm"), (assembly, "assembly")):
        if wanted:
            typer.echo(f"\n{getattr(report, part)}")
    if html is not None:
        write_files({html: report.html(file.name).encode()})


def _is_text(file: Path) -> bool:
    return str(file) == "-" or file.suffix.lower() in (".ir", ".txt")


def _graph_call(file: Path, words: Words) -> tuple[Any, tuple[list[Any], dict[str, Any]]]:
    if words:
        raise UsageError("a graph takes no arguments: they are made up from its inputs' types")
    graph = read_graph(file)
    return compile(graph), (example_arguments(graph), {})
