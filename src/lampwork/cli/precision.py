"""The options that lower a model's precision as a command loads it."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from lampwork.api.loading import load
from lampwork.api.modules import LoadedModule
from lampwork.api.scripting import freeze
from lampwork.cli.common import UsageError
from lampwork.cli.output import model_errors
from lampwork.signatures.declared import AnyNumber, AnyTensor
from lampwork.signatures.methods import find_method
from lampwork.signatures.notation import parse_arguments, split_call

PrecisionName = Annotated[
    str | None,
    typer.Option("--precision", metavar="bfloat16|int8|int4", help="Compute products in this."),
]
Calibration = Annotated[
    list[str] | None,
    typer.Option(
        "--calibration",
        metavar="CALL",
        help="Real arguments of forward, to choose ranges by: x.npy, or 'x.npy, 16000'. Repeat it.",
    ),
]
KeptLayers = Annotated[
    list[str] | None,
    typer.Option("--keep-float32", metavar="LAYER", help="A layer to leave as it is. Repeat it."),
]


class Precision(NamedTuple):
    name: str | None = None
    calibration: list[str] | None = None
    kept: list[str] | None = None

    def load(self, file: Path) -> Any:
        if self.name is None and (self.calibration or self.kept):
            raise UsageError("--calibration and --keep-float32 need a --precision")
        model = load(file)
        if self.name is None:
            return model
        if not isinstance(model, LoadedModule):
            raise UsageError(f"--precision takes a module with weights, and {file} is a function")
        examples = [_example(model, call) for call in self.calibration or ()]
        with model_errors():
            return freeze(model, self.name, examples or None, self.kept or ())


def _example(model: object, call: str) -> tuple[object, ...]:
    method, words = split_call(call)
    args, kwargs = parse_arguments(find_method(model, "forward"), words)
    if method != "forward" or kwargs or any(isinstance(x, AnyTensor | AnyNumber) for x in args):
        raise UsageError(f"--calibration takes real arguments of forward in order, unlike {call!r}")
    return tuple(args)
