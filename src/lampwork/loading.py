"""`load`: a TorchScript archive as a module, with or without torch."""

from __future__ import annotations

import os
import sys
from contextlib import nullcontext
from typing import IO, Any

from lampwork.errors import CompileError
from lampwork.frontend.archive.code import ArchiveModule, Code
from lampwork.frontend.archive.container import Container
from lampwork.frontend.archive.tensors import Tensors
from lampwork.frontend.archive.unpickle import Unpickler
from lampwork.ir.graph import Block, Node
from lampwork.modules import ArrayModule
from lampwork.runtime.interpreter import Environment, Interpreter
from lampwork.runtime.weights import PrivateWeights

# The `__setstate__` methods of real archives take some tens of steps each.
_STEPS_WHILE_LOADING = 1_000_000
# What malformed data raises where a pickle's values are put to use.
_MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    MemoryError,
)


def load(
    path_or_file: str | os.PathLike[str] | IO[bytes],
    map_location: Any = None,
    _extra_files: dict[str, Any] | None = None,
) -> Any:
    """Read an archive. Its tensors are torch's if torch has been imported, and NumPy's otherwise.

    `map_location` is a device for all of them. Each key of `_extra_files` is given the bytes that
    were saved under that name.
    """
    if callable(map_location) or isinstance(map_location, dict):
        raise TypeError("map_location must be None, a device or a device's name")
    is_path = isinstance(path_or_file, str | os.PathLike)
    name = os.fspath(path_or_file) if is_path else getattr(path_or_file, "name", "the file")  # type: ignore[arg-type]
    with open(name, "rb") if is_path else nullcontext(path_or_file) as file:
        container = Container(file, str(name))  # type: ignore[arg-type]
        root = _read_module(container, None if map_location is None else str(map_location))
        for key in _extra_files or ():
            if f"extra/{key}" in container:
                _extra_files[key] = container.read(f"extra/{key}")  # type: ignore[index]
    if "torch" not in sys.modules:
        return ArrayModule(root, PrivateWeights(root))
    from lampwork.torch_modules import TensorModule

    return TensorModule(root, PrivateWeights(root))


def _read_module(container: Container, device: str | None) -> ArchiveModule:
    code, tensors, interpreter = Code(container), Tensors(container, device), _Bounded()

    def restore(instance: Any, state: Any) -> None:
        interpreter.call_method(instance, "__setstate__", [state], {})

    def read(name: str) -> Any:
        try:
            return Unpickler(code, tensors, name, restore).load(container.read(f"{name}.pkl"))
        except CompileError:
            raise
        except _MALFORMED as error:
            cause = error if isinstance(error, ValueError) else f"it is malformed ({error!r})"
            raise container.refusal(f"in {name}.pkl, {cause}") from None

    code.constants = read("constants")
    root = read("data")
    if not isinstance(root, ArchiveModule) or not isinstance(code.constants, tuple):
        raise container.refusal("it does not hold a module")
    return root


class _Bounded(Interpreter):
    """Loading ends, whatever the code that restores an object's state does."""

    def __init__(self) -> None:
        self._steps_left = _STEPS_WHILE_LOADING

    def _step(self) -> None:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise CompileError(f"loading takes more than {_STEPS_WHILE_LOADING} steps of its code")

    def run_block(self, block: Block, env: Environment) -> None:
        self._step()
        super().run_block(block, env)

    def run_node(self, node: Node, env: Environment) -> None:
        self._step()
        super().run_node(node, env)
