"""Loads the model that a command names, and reads the arguments of a call from its words."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import lampwork
from lampwork.cli.common import UsageError
from lampwork.cli.precision import Precision
from lampwork.ir.containers import map_leaves
from lampwork.ir.dtypes import DType
from lampwork.signatures.declared import AnyNumber, AnyTensor
from lampwork.signatures.methods import find_method
from lampwork.signatures.notation import Call, parse_arguments

ModelFile = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A TorchScript archive or a .lamp file.")
]
Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="ARGUMENT",
        help="A .npy or .npz file, a Python literal, or a type such as float32[1,512] for random"
        " numbers. NAME=... passes it by keyword.",
    ),
]
MethodName = Annotated[str, typer.Option("--method", "-m", help="The method to call.")]
# With these settings, a negative number is an argument and not an unknown option.
TAKES_WORDS = {"ignore_unknown_options": True}


def load_call(
    file: Path,
    name: str,
    words: Sequence[str] | None,
    precision: Precision,
    is_prepared: bool = False,
) -> tuple[Any, Call]:
    """The method, and arguments that it can be called with."""
    if is_prepared and any(precision):
        raise UsageError("a prepared model has its precision already: give it to `prepare`")
    method = find_method(
        lampwork.load_prepared(file) if is_prepared else precision.load(file), name
    )
    args, kwargs = map_leaves(parse_arguments(method, words or ()), _maker())
    return method, (args, kwargs)


def _maker() -> Any:
    """Makes up a value for each type, the same on every run."""

    def make(value: object) -> Any:
        if isinstance(value, AnyNumber):
            raise UsageError(f"give a value in place of `{value}`")
        if not isinstance(value, AnyTensor):
            return value
        sizes = [size for size in value.sizes if isinstance(size, int)]
        if len(sizes) < len(value.sizes):
            raise UsageError(f"give a number for each size of {value}")
        try:
            if not value.dtype.is_floating:
                return generator().integers(2, size=sizes).astype(value.dtype.numpy)
            numbers = generator().standard_normal(sizes, np.float32)
        except (MemoryError, ValueError):
            raise UsageError(f"there is not enough memory for {value}") from None
        if value.dtype is DType.BFLOAT16:
            return np.asarray(numbers.view(np.uint32) >> 16, np.uint16).view(value.dtype.numpy)
        return numbers.astype(value.dtype.numpy)

    # NumPy's generators take a while to import, so only a type makes one.
    generator = cache(lambda: np.random.default_rng(0))
    return make
