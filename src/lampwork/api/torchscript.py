"""`script` and `trace` of what TorchScript has compiled already. Importing this also lets other
programs compile such callees in."""

from __future__ import annotations

from typing import Any

import torch

from lampwork.api.callables import Callable, CompiledFunction
from lampwork.api.torch_modules import ScriptModule
from lampwork.frontend import torchscript
from lampwork.frontend.lowering.function import Function
from lampwork.frontend.python.calls import only_in_python
from lampwork.ops.builtins.objects import ArchiveObject


def _twin_of(live: object) -> torchscript.Twin | None:
    from lampwork.formats.torchscript.live import twin_of

    return twin_of(live)


torchscript.read_with(_twin_of)


class TorchScriptFunction(CompiledFunction):
    def __init__(self, live: Any) -> None:
        twin = _twin_of(live)
        super().__init__(twin if isinstance(twin, Function) else only_in_python(live))
        self.__name__, self.__wrapped__ = live.name, live
        self._lampwork_target = live


class TorchScriptModule(ScriptModule):
    """Shares the parameters and attributes of a live `torch.jit.ScriptModule`."""

    def _lampwork_compile(self, name: str) -> Function | None:
        twin = _twin_of(self._lampwork_receiver)
        return twin.__methods__.get(name) if isinstance(twin, ArchiveObject) else None

    def _lampwork_saved_form(self) -> tuple[object, dict[str, Function]]:
        return self._lampwork_receiver, {}


def compiled(live: object) -> Callable:
    if isinstance(live, torch.nn.Module):
        return TorchScriptModule(live, None)
    return TorchScriptFunction(live)
