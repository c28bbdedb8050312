"""Reads a live TorchScript object's own archive.

A *twin* runs that code on the live object's attributes, so the two share parameters and state.
A *snapshot* has the attributes as they are now, and is what a saved file holds.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from functools import partial
from inspect import Signature
from weakref import WeakValueDictionary

from lampwork.errors import CompileError
from lampwork.formats.classes import ArchiveModule
from lampwork.formats.tensors import Tensors
from lampwork.formats.torchscript.code import Code
from lampwork.formats.torchscript.container import Container
from lampwork.formats.torchscript.reader import read_module
from lampwork.formats.zips import Zip
from lampwork.frontend.lowering.builder import Builder
from lampwork.frontend.lowering.function import Default, Function
from lampwork.frontend.lowering.result_types import name_of, without_none
from lampwork.hosts.torch.constants import constant_form
from lampwork.hosts.torch.loaded import is_torch_tensor
from lampwork.hosts.torch.torchscript import Handle, defaults_of, handle_and_method, hook_count
from lampwork.ir.containers import parts
from lampwork.ir.graph import Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, Type
from lampwork.ops.builtins.objects import ArchiveObject
from lampwork.ops.builtins.scalars import AUGMENTED
from lampwork.ops.builtins.table import builtin_named

_HANDLE = "_lampwork_handle"
_NEW_CONTAINERS = (Kind.LIST_CONSTRUCT, Kind.DICT_CONSTRUCT, "aten::list", "aten::dict")

# By the hash of its handle, which a twin keeps alive. Compiled code keeps the twin alive.
_twins: WeakValueDictionary[int, ArchiveModule] = WeakValueDictionary()


class _Attribute:
    """Reads and writes an attribute of the live module."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, twin: ArchiveModule | None, cls: type) -> object:
        return self if twin is None else vars(twin)[_HANDLE].getattr(self._name)

    def __set__(self, twin: ArchiveModule, value: object) -> None:
        vars(twin)[_HANDLE].setattr(self._name, value)


class _Child(_Attribute):
    """A submodule may be replaced by another of its type."""

    def __get__(self, twin: ArchiveModule | None, cls: type) -> object:
        if twin is None:
            return self
        handle = vars(twin)[_HANDLE].getattr(self._name)
        child = vars(twin)[self._name]
        if hash(vars(child)[_HANDLE]) != hash(handle):
            child = vars(twin)[self._name] = _twin(handle)
        return child


def twin_of(live: object) -> Function | ArchiveModule | None:
    """None if it has to run in TorchScript."""
    handle, method = handle_and_method(live)
    try:
        twin = _twin(handle)
    except CompileError:
        return None
    if method is None:
        return twin
    return _bound(twin, method, live) if method in twin.__live_methods__ else None


def snapshot_of(live: object) -> Function | ArchiveModule:
    handle, method = handle_and_method(live)
    root, code = _read(handle, is_trusted=False)
    for module, own in _modules(root, handle):
        for name in [name for name, value in vars(module).items() if is_torch_tensor(value)]:
            vars(module)[name] = own.getattr(name)  # So it is saved once, if others hold it.
    if method is not None:
        return _bound(root, method, live)
    if hook_count(live) > len(root.__forward_hooks__) + len(root.__forward_pre_hooks__):
        raise CompileError("a TorchScript module has hooks that run in Python")
    methods = type(code.adopt_weights(root)).__methods__
    for function in methods.values():
        function.compile()  # While they still find each other, and not the entries.
    methods.update({name: function.entry for name, function in methods.items() if function.entry})
    return root


def _read(handle: Handle, is_trusted: bool) -> tuple[ArchiveModule, Code]:
    try:
        archive = handle.save_to_buffer()
    except RuntimeError as error:
        raise CompileError(f"TorchScript cannot save it: {str(error).strip()}") from None
    container = Container(Zip(io.BytesIO(archive), "TorchScript"))
    code = Code(container.name, container.version, container.code(), is_trusted)
    return read_module(container, code, Tensors(None)), code


def _modules(module: ArchiveModule, handle: Handle) -> Iterator[tuple[ArchiveModule, Handle]]:
    """Each module of the tree, with the live one that it was saved from."""
    yield module, handle
    for name, child in list(vars(module).items()):
        if isinstance(child, ArchiveModule):
            yield from _modules(child, handle.getattr(name))  # type: ignore[arg-type]


def _twin(handle: Handle) -> ArchiveModule:
    if (known := _twins.get(hash(handle))) is not None:
        return known
    root, code = _read(handle, is_trusted=True)
    modules = list(_modules(root, handle))
    _require_shareable([module for module, _ in modules], code)
    for module, own in reversed(modules):  # Children come first.
        methods = module.__methods__.items()
        type(module).__live_methods__ = [n for n, f in methods if not code.exchanges_objects(f)]
        _connect(module, own)
    return _twins[hash(handle)]


def _connect(module: ArchiveModule, handle: Handle) -> None:
    """Make it the twin of this live module, and drop its copies of the attributes."""
    cls, held = type(module), vars(module)
    if _HANDLE in held:  # It has two parents.
        return
    children = [name for name, value in held.items() if isinstance(value, ArchiveModule)]
    cls.__live_data__ = held.keys() - children
    for name in held:
        setattr(cls, name, (_Child if name in children else _Attribute)(name))
    twins = {name: _twins[hash(handle.getattr(name))] for name in children}
    held.clear()
    held |= {**twins, _HANDLE: handle}
    _twins.setdefault(hash(handle), module)


def _require_shareable(modules: Sequence[ArchiveModule], code: Code) -> None:
    """Python is shown a copy of a live list, dict or object, so a change to one would be lost."""
    containers: set[Type] = set()
    for module in modules:
        # torch's quantized layers save their weights unpacked, and pack them again.
        is_torchs = type(module).__module__.startswith("__torch__.torch.ao.nn.")
        if "__setstate__" in module.__methods__ and not is_torchs:
            raise CompileError("its archive does not hold its attributes as they are")
        for function in module.__methods__.values():
            function.compile()
        for name, value in vars(module).items():
            if isinstance(value, ArchiveModule):
                continue
            if any(isinstance(part, ArchiveObject) for part in parts(value)):
                raise CompileError(f"`{name}` holds an object of a TorchScript class")
            if any(isinstance(part, list | dict) for part in parts(value)):
                containers |= set(_nested(module.__types__.get(name, ANY)))
    nodes = (node for function in code.functions() for node in function.graph.walk())
    if containers and any(_may_change(node, containers) for node in nodes):
        raise CompileError("it may change a list or a dict that a module holds")


def _nested(type: Type) -> Iterator[Type]:
    yield type
    for parameter in getattr(type, "parameters", ()):
        yield from _nested(parameter)


def _may_change(node: Node, types: set[Type]) -> bool:
    """Whether it may change a container of one of these types that it has not made itself."""
    callee = node.attributes["graph"].name if node.kind == Kind.CALL_FUNCTION else ""
    builtin = builtin_named(node.kind)
    if not (callee in ("popitem", "sort") or (builtin and builtin.mutates)):
        return False
    target = node.inputs[0]
    type = without_none(target.type)
    if target.node.kind in _NEW_CONTAINERS or (node.kind in AUGMENTED and name_of(type) != "List"):
        return False
    return type in types or ANY in (*_nested(type), *types)


def _constant(value: object, builder: Builder, _: Sequence[Value]) -> Value:
    return builder.constant(value)


def _bound(module: ArchiveModule, name: str, live: object) -> Function:
    """A method as a function, which takes its arguments from Python."""
    method = module.__methods__[name]
    _, *parameters = method.signature.parameters.values()
    for position, value in defaults_of(live).items():  # A function's archive leaves them out.
        default = Default(partial(_constant, constant_form(value)))
        parameters[position] = parameters[position].replace(default=default)

    def build(graph: Graph) -> None:
        builder = Builder(graph)
        args = [graph.add_input(ANY, parameter.name) for parameter in parameters]
        callee = (method.entry or method).graph
        result = builder.emit(Kind.CALL_FUNCTION, builder.constant(module), *args, graph=callee)
        graph.set_outputs([result])

    return Function(getattr(live, "name", name), Signature(parameters), build)
