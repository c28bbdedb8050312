"""`lampwork export`."""

from pathlib import Path
from typing import Annotated

import typer

import lampwork
from lampwork.cli.arguments import MethodName, ModelFile
from lampwork.cli.common import UsageError, target_named
from lampwork.cli.output import check_writable, warn_of_gaps
from lampwork.cli.precision import Calibration, KeptLayers, Precision, PrecisionName
from lampwork.codegen.target import Target, target_names
from lampwork.export import Signature, export_object
from lampwork.export.header import FIRST_WORDS
from lampwork.export.interface import identifier
from lampwork.signatures.methods import find_method
from lampwork.signatures.notation import parse_arguments, split_call
from lampwork.system.atomic_files import write_files
from lampwork.system.progress import progress


def export(
    model: ModelFile,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            help="NAME.o or NAME.obj, which gets NAME.h beside it, or a portable NAME.lamp.",
        ),
    ],
    more: Annotated[list[str] | None, typer.Argument(metavar="ARGUMENT", hidden=True)] = None,
    example: Annotated[
        list[str] | None,
        typer.Option(
            "--example",
            "-e",
            metavar="ARGUMENT...",
            help="The arguments of a call of --method: .npy or .npz files, literals or types.",
        ),
    ] = None,
    method: MethodName = "forward",
    call: Annotated[
        list[str] | None,
        typer.Option(
            "--call",
            "-c",
            metavar="METHOD(ARGUMENT, ...)",
            help="A call to cover. Repeat it for other methods, sizes or numbers.",
        ),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="What the C functions' names start with.  [default: NAME]")
    ] = None,
    target: Annotated[
        str,
        typer.Option(
            help=f"native (this machine), {target_names()}. Join several levels with commas, "
            "for an object that picks among them where it runs."
        ),
    ] = "native",
    precision: PrecisionName = None,
    calibration: Calibration = None,
    keep_float32: KeptLayers = None,
) -> None:
    """Compile a model to an object file with a C header, or convert it to a .lamp file.

    An object file covers the calls that are named here, in any order. A file or a literal fixes
    the sizes or the number. A type leaves them open: float32[batch=1..32,512], int, float or bool.
    A .lamp file covers every call, and needs none to be named.

    \b
      lampwork export net.pt --example x.npy -o net.o
      lampwork export silero_vad.jit -o silero.o --target x86-64-v3 \\
          --call 'forward(float32[batch=1..32,512], 16000)' --call 'reset_states()'
      lampwork export net.pt -o net.lamp
    """
    check_writable(output, (".o", ".obj", ".lamp"))
    if more and len(example or ()) != 1:
        raise UsageError(f"unexpected {more[0]!r}: give all the arguments after a single --example")
    lowering = Precision(precision, calibration, keep_float32)
    if output.suffix.lower() == ".lamp":
        if name or target != "native":
            raise UsageError("--name and --target are for an object file; a .lamp file has no code")
        with progress(f"Converting {model}"):
            lampwork.save(lowering.load(model), output)
        typer.echo(f"Wrote {output}.")
        return
    calls = [(method, [*example, *(more or ())])] if example else []
    calls += map(split_call, call or ())
    if not calls:
        raise UsageError("name a call to compile, with --example x.npy or --call 'forward(x.npy)'")
    name = name or identifier(output.stem, set())
    _write_object(model, lowering, calls, output, name, target_named(target))


def _write_object(
    file: Path,
    precision: Precision,
    calls: list[tuple[str, list[str]]],
    output: Path,
    name: str,
    target: Target,
) -> None:
    header = output.with_suffix(".h")
    check_writable(header, (".h",))
    if header.exists() and not header.read_bytes().startswith(FIRST_WORDS.encode()):
        raise UsageError(f"{header} is not lampwork's, and would be lost: choose another output")
    with progress(f"Loading {file}") as report:
        model = precision.load(file)
        signatures = [
            Signature(method, *parse_arguments(find_method(model, method), words))
            for method, words in calls
        ]
        exported = export_object(model, signatures, name, target, report)
    write_files({header: exported.header.encode(), output: exported.object})
    warn_of_gaps(exported.gaps, "may give LAMPWORK_NOT_COVERED")
    variants = f"{exported.variants} variant{'s' * (exported.variants != 1)}"
    contents = f"{len(exported.object):,} bytes, {variants} for {target}"
    typer.echo(f"Wrote {output} ({contents}) and {header}.")
