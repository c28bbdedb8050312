"""`lampwork prepare`."""

from pathlib import Path
from typing import Annotated

import typer

import lampwork
from lampwork.cli.arguments import ModelFile
from lampwork.cli.common import UsageError
from lampwork.cli.output import warn_of_gaps
from lampwork.cli.precision import Calibration, KeptLayers, Precision, PrecisionName
from lampwork.codegen.target import target_names


def prepare(
    model: ModelFile,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where to write it.")
    ],
    call: Annotated[
        list[str],
        typer.Option(
            "--call",
            "-c",
            metavar="METHOD(ARGUMENT, ...)",
            help="A call to cover. Repeat it for other methods, sizes or numbers.",
        ),
    ],
    target: Annotated[
        str,
        typer.Option(
            help=f"native (this machine), {target_names()}. Join several levels with commas, "
            "and the server takes the best that it can run. This machine must be able to run all."
        ),
    ] = "native",
    precision: PrecisionName = None,
    calibration: Calibration = None,
    keep_float32: KeptLayers = None,
) -> None:
    """Compile a model ahead, into a folder that lw.load_prepared opens without the compiler.

    \b
      lampwork prepare net.lamp -o net.prepared --call 'float32[batch=1..32,512]'
      lampwork prepare silero_vad.jit -o silero.prepared --target x86-64-v3,x86-64-v4 \\
          --call 'forward(float32[batch=1..32,512], 16000)' --call 'reset_states()'
    """
    loaded = Precision(precision, calibration, keep_float32).load(model)
    try:
        summary = lampwork.prepare(loaded, call, output, target)
    except ValueError as error:
        raise UsageError(str(error)) from None
    warn_of_gaps(summary.gaps, "is not prepared")
    variants = f"{summary.variants} variant{'s' * (summary.variants != 1)}"
    typer.echo(f"Wrote {output} ({variants} for {' and '.join(summary.targets)}).")
