"""Makes a program's entry point callable from Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lampwork.codegen.abi import ENTRY, Descriptor
from lampwork.codegen.support.interface import BUILTIN, ELEMENT_DTYPES, Binding, Host, Parameter
from lampwork.hosts.torch.profiler import watch_profiler
from lampwork.ir.dtypes import DType
from lampwork.runtime.native.jit import Code
from lampwork.runtime.native.support import support_library
from lampwork.runtime.native.threads import thread_settings

__all__ = ["Host", "ScalarParameter", "TensorParameter", "bind"]


class ScalarParameter(NamedTuple):
    dtype: DType  # INDEX, FLOAT64 or BOOL


class TensorParameter(NamedTuple):
    host: Host
    dtype: DType
    rank: int
    written: bool = False
    requires_grad: bool | None = None  # None where either will do.


class Recipe(NamedTuple):
    """What `bind` was given, beside the code."""

    parameters: Sequence[ScalarParameter | TensorParameter]
    constants: Sequence[np.ndarray]
    result_words: int
    long_running: bool
    host: Host


def recipe_of(builtin: Any) -> Recipe:
    recipe: Recipe = builtin.__self__[-1]
    return recipe


def bind(
    code: Code,
    parameters: Sequence[ScalarParameter | TensorParameter],
    constants: Sequence[np.ndarray],
    result_words: int,
    long_running: bool,
    host: Host,
    entry: str = ENTRY,
) -> Callable[..., tuple[Any, ...] | None]:
    """A builtin that runs the code and returns `(exit_code, *results)`, with tensors of `host`.

    It returns None if an argument does not fit its parameter, if a guard fails, or if the
    floating-point mode is not what it is now. `result_words` is the most that the code writes to
    `results`, the count included. A long-running call releases the GIL.
    """
    tensors = [parameter for parameter in parameters if isinstance(parameter, TensorParameter)]
    if unknown := {tensor.dtype for tensor in tensors}.difference(ELEMENT_DTYPES):
        raise ValueError(f"native code has no tensors of {unknown.pop()}")
    library = support_library()
    watch_profiler()
    if Host.TORCH in (host, *(tensor.host for tensor in tensors)):
        library.torch()

    addresses = np.array([constant.ctypes.data for constant in constants], np.uint64)
    threads = thread_settings()
    descriptor_words = sum(Descriptor.SIZES + 2 * tensor.rank for tensor in tensors)
    fields = {
        Binding.RUN: code.address(entry),
        Binding.CONSTANTS: addresses.ctypes.data,
        Binding.THREADS: threads.words.ctypes.data,
        Binding.HOST: host,
        Binding.LONG_RUNNING: long_running,
        Binding.ARGUMENT_WORDS: descriptor_words + len(parameters) - len(tensors),
        Binding.RESULT_WORDS: result_words,
        Binding.PARAMETER_COUNT: len(parameters),
        Binding.FLOAT_MODE: library.float_mode(),
    }
    words = [fields[field] for field in Binding]
    for parameter in parameters:
        words += _parameter_words(parameter)
    wrong_count = f"this program takes {len(parameters)} arguments"
    table = np.array(words, np.int64).tobytes()
    recipe = Recipe(parameters, tuple(constants), result_words, long_running, host)
    held = (table, wrong_count, code, addresses, threads, recipe)
    return library.builtin(BUILTIN, held)


def _parameter_words(parameter: ScalarParameter | TensorParameter) -> list[int]:
    fields: dict[Parameter, int] = {Parameter.RANK: -1, Parameter.DTYPE: parameter.dtype}
    if isinstance(parameter, TensorParameter):
        fields[Parameter.RANK] = parameter.rank
        fields[Parameter.HOST] = parameter.host
        fields[Parameter.WRITTEN] = parameter.written
        wanted = parameter.requires_grad
        fields[Parameter.REQUIRES_GRAD] = -1 if wanted is None else wanted
    return [fields.get(field, 0) for field in Parameter]
