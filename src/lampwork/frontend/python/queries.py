"""The functions that only read a setting, or compute on constants.

Given constants, one is called by the guards, and its answer is a constant of the native code.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import logging
import math
import os
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType

import numpy as np
import torch

from lampwork.frontend.lowering.builder import NO_KEYWORDS, UNKNOWN, Builder, Keywords
from lampwork.hosts.torch import internals
from lampwork.hosts.torch.constants import constant_form
from lampwork.hosts.torch.values import to_torch
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind

_SETTINGS = (
    torch.is_autocast_cache_enabled, torch.get_default_device,
    torch.amp.autocast_mode.is_autocast_available, torch.are_deterministic_algorithms_enabled,
    torch.is_inference_mode_enabled, torch.is_anomaly_enabled, torch.get_float32_matmul_precision,
    torch.cuda.is_available, torch.backends.mps.is_available, torch.distributed.is_available,
    torch.compiler.is_dynamo_compiling, torch.compiler.is_exporting, torch.promote_types,
    torch.can_cast, *internals.SETTINGS,
)  # fmt: skip
_OTHERS = (
    os.getenv, importlib.util.find_spec, logging.getLogger,
    logging.Logger.isEnabledFor, inspect.signature, issubclass, np.prod, np.max, np.min, np.sum,
    *(value for value in vars(math).values() if isinstance(value, BuiltinFunctionType)),
)  # fmt: skip
# Found by name, since importing their modules takes long.
_NAMED_SETTINGS = ("is_in_onnx_export", "is_initialized", "is_compiling", "is_fx_tracing")
CACHED = type(functools.cache(len))


def is_setting(callee: object) -> bool:
    is_torchs = str(getattr(callee, "__module__", "")).startswith("torch.")
    is_named = is_torchs and getattr(callee, "__name__", "") in _NAMED_SETTINGS
    return is_named or any(callee is setting for setting in _SETTINGS)


def is_query(callee: object) -> bool:
    is_listed = any(callee is other for other in _OTHERS)
    return is_listed or is_setting(callee) or isinstance(callee, (CACHED, np.ufunc))


def query(
    builder: Builder,
    callee: Callable[..., object],
    args: Sequence[Value],
    named: Keywords = NO_KEYWORDS,
    may_act: bool = False,
) -> Value:
    """A cached function may do anything the first time, so it is called only where Python would."""
    when = "if reached" if may_act or isinstance(callee, CACHED) else "always"
    result = builder.emit(Kind.PYTHON_OP, *args, named=named, function=callee, query=when)
    known = [builder.known(arg) for arg in args]
    if is_setting(callee) and not named and all(value is not UNKNOWN for value in known):
        try:
            result.node.attributes["saved_as"] = constant_form(callee(*to_torch(known)))
        except (TypeError, RuntimeError):
            return result  # It is raised again, with its line, if the code runs.
    return result
