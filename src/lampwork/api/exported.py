"""`lw.compile` of a program from `torch.export`."""

from __future__ import annotations

from collections.abc import Sequence

from torch.export import ExportedProgram

from lampwork.api.torch_modules import ScriptModule
from lampwork.frontend.fx.programs import import_program
from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.lowering.function import Function
from lampwork.ir.graph import Value


def compile_exported(program: ExportedProgram) -> ExportedModule:
    return ExportedModule(import_program(program), None)


class ExportedModule(ScriptModule):
    def _lampwork_compile(self, name: str) -> Function | None:
        return self._lampwork_receiver._lampwork_forward if name == "forward" else None

    @classmethod
    def _lampwork_lower_call(
        cls, builder: Builder, this: Value, name: str, args: Sequence[Value], named: Keywords
    ) -> Value:
        if name not in ("__call__", "forward"):
            return super()._lampwork_lower_call(builder, this, name, args, named)
        module = builder.get_attribute(this, "_lampwork_target")
        forward = builder.get_attribute(module, "_lampwork_forward")
        return builder.call_method(forward, "__call__", module, *args, named=named)
