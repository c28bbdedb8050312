"""A compiled program as plain data, and its loading, for which the compiler is not needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lampwork.hosts.torch.values import to_numpy
from lampwork.runtime.guards.queries import Inputs
from lampwork.runtime.native.binding import ScalarParameter, TensorParameter, bind
from lampwork.runtime.native.jit import ObjectCode, link
from lampwork.runtime.weights.ownership import PrivateWeights
from lampwork.runtime.weights.packing import Preparation, prepare

Call = Callable[..., tuple[Any, ...] | None]


class Routine(NamedTuple):
    code: ObjectCode
    preparation: Preparation
    result_words: int
    may_be_long: bool
    written: list[int]  # The positions of the parameters that it may change.
    conditions: str = ""  # A loop program that has only its guards on symbols, if it has any.


def constants_for(preparation: Preparation, inputs: Inputs) -> list[np.ndarray]:
    sources = [to_numpy(tensor) for tensor in inputs.constants.values()]
    return prepare(preparation, sources, inputs.weights or PrivateWeights(None))


def load_routine(routine: Routine, inputs: Inputs) -> Call:
    return bind_routine(routine, inputs, constants_for(routine.preparation, inputs))


def bind_routine(routine: Routine, inputs: Inputs, constants: list[np.ndarray]) -> Call:
    signature = [
        ScalarParameter(p.symbol.dtype)
        if p.array is None
        else TensorParameter(
            p.array.host,
            p.array.dtype,
            len(p.array.shape),
            position in routine.written,
            inputs.required_grad.get(p.symbol),
        )
        for position, p in enumerate(inputs.parameters)
    ]
    code = link(routine.code)
    return bind(code, signature, constants, routine.result_words, routine.may_be_long, inputs.host)
