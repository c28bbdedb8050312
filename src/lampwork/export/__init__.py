"""A model as an object file and a C header, which need only the system's C library.

`closure` compiles the variants, with the same passes and the same driver as a call from Python.
`dispatch` and `instance` put C functions in front of them, and `header` declares those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lampwork.codegen.kernels import KernelTable
from lampwork.codegen.target import Target, host_target
from lampwork.errors import CompileError
from lampwork.export import ownership
from lampwork.export.closure import Closure
from lampwork.export.dispatch import define_method
from lampwork.export.header import header_text
from lampwork.export.instance import Instance
from lampwork.export.interface import Method, Symbols, identifier
from lampwork.export.levels import combine
from lampwork.export.library import Library
from lampwork.export.samples import form_of, sample_call
from lampwork.export.stack import compile_and_measure
from lampwork.export.x86_routines import define_stack_probe
from lampwork.frontend.lowering.function import COMPILING
from lampwork.ir.dtypes import DType
from lampwork.signatures.declared import AnyNumber, AnyTensor, Signature, Symbol
from lampwork.signatures.methods import find_method, parameters_of
from lampwork.signatures.notation import read_calls

__all__ = ["AnyNumber", "AnyTensor", "DType", "Exported", "Signature", "Symbol", "export_object"]


@dataclass(frozen=True)
class Exported:
    object: bytes
    header: str
    variants: int
    gaps: dict[str, str]  # Calls that the signatures allow but that are not covered, and why.


def export_object(
    model: object,
    signatures: str | Sequence[Signature | str],
    name: str = "model",
    target: Target | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> Exported:
    """Compile what `load`, `script`, `trace` or `freeze` returned, as C functions after `name`.

    A call may be text, such as `forward(float32[batch=1..32,512])`.
    The model is left as it was. `target` is this machine's processor unless given.
    """
    if identifier(name, set()) != name:
        raise CompileError(
            f"{name!r} cannot start a C function's name; try {identifier(name, set())}"
        )
    target = target or host_target()
    libraries, gaps = {}, dict[str, str]()
    with COMPILING:
        calls = read_calls(model, signatures)
        for level in target.levels or [target]:
            methods = _methods(model, calls)
            closure = Closure(methods, level, progress, getattr(model, "_lampwork_weights", None))
            symbols = Symbols.of(name, methods)
            libraries[level] = _library(closure, symbols)
            gaps |= closure.gaps.reasons
        progress("Generating machine code")
        library = combine(libraries)
        if target.system_name == "windows":
            _adapt_to_windows(library, target)
        code, stack_bytes = compile_and_measure(library, target)
    header = header_text(symbols, stack_bytes, target)
    return Exported(code, header, sum(len(method.variants) for method in methods), gaps)


def _library(closure: Closure, symbols: Symbols) -> Library:
    library, target = Library(), closure.target
    instance, kernels = Instance(library, closure.layout, target), KernelTable(library, target)
    ownership.define(library)
    for method, symbol in symbols.methods.items():
        define_method(instance, kernels, method, symbol, symbols.filling.get(method))
    instance.finish(symbols)
    return library


def _adapt_to_windows(library: Library, target: Target) -> None:
    library.annotate("uwtable")  # Debuggers and crash reports can walk a stack in no other way.
    if target.is_x86:
        define_stack_probe(library, target.system.stack_probe)


def _methods(model: object, signatures: Sequence[Signature]) -> list[Method]:
    """Calls of one method share a C function if they differ only in sizes and numbers."""
    methods: dict[object, Method] = {}
    for signature in signatures:
        typical = signature.typical()
        sample, compiled = sample_call(signature, typical), find_method(model, signature.method)
        executor, (receiver, *_) = compiled.executor_for(signature.args, signature.kwargs)
        names = [parameter.name for parameter in parameters_of(compiled)][: len(signature.args)]
        names += [*["argument"] * (len(signature.args) - len(names)), *signature.kwargs]
        method = methods.setdefault(
            (signature.method, *names, len(signature.args), form_of(sample)),
            Method(signature.method, executor.graph, receiver, names, sample),
        )
        method.signatures.append(signature)
    return list(methods.values())
