"""A live program from `torch.export`, as a module of its tensors and a `forward` for that."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from lampwork.frontend.exported.constraints import Constraints, Dynamic, Expected, Sizes
from lampwork.frontend.exported.forward import Forward, Interface
from lampwork.frontend.exported.trees import Form, Tree, fields_in, is_plain_dataclass
from lampwork.frontend.fx.importer import import_method
from lampwork.hosts.torch.fx import expression_of, guards_of
from lampwork.hosts.torch.pytrees import Container
from lampwork.ops.symbolic.host_objects import record_class

_SEQUENCES = {
    tuple: Form.TUPLE,
    list: Form.LIST,
    torch.Size: Form.SIZE,
    fx.immutable_collections.immutable_list: Form.LIST,
}


class Exported(nn.Module):  # type: ignore[misc]
    """Holds an exported program's tensors, under the names that they had."""

    _lampwork_forward: Any  # On a subclass for each program, so that copies of a module share it.


def import_program(program: ExportedProgram) -> nn.Module:
    module = program.module()
    ranges = {
        Dynamic.parse(str(size)): (_bound(limits.lower), _bound(limits.upper))
        for size, limits in program.range_constraints.items()
    }
    leaves = [_expected(node.meta["val"]) for node in module.graph.find_nodes(op="placeholder")]
    signature = program.module_call_graph[0].signature
    interface = Interface(
        _tree(Container.of(program.call_spec.in_spec)),
        _tree(Container.of(program.call_spec.out_spec)),
        (signature and signature.forward_arg_names) or (),
        Constraints(leaves, ranges, guards_of(program)),
    )
    (forward := Forward(interface, import_method(module))).compile()
    cls = type("ExportedProgram", (Exported,), {"_lampwork_forward": forward})
    return _with_tensors(cls(), module).eval()


def _with_tensors(holder: nn.Module, module: nn.Module) -> nn.Module:
    """torch's module also has hooks, and graphs, which can be neither frozen nor saved."""
    holder._parameters.update(module._parameters)
    holder._buffers.update(module._buffers)
    holder._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
    for name, value in vars(module).items():
        if isinstance(value, torch.Tensor | torch.ScriptObject):
            setattr(holder, name, value)
    for name, child in module._modules.items():
        if type(child) is nn.Module:
            holder.add_module(name, _with_tensors(nn.Module(), child))
    return holder


def _bound(limit: Any) -> int | None:
    return int(limit) if limit.is_Integer else None


def _size(size: int | torch.SymInt) -> int | Dynamic | None:
    if isinstance(size, int):
        return size
    text = expression_of(size)
    return int(text) if text.isdigit() else Dynamic.parse(text)


def _expected(example: object) -> Expected:
    if isinstance(example, torch.Tensor):
        return Sizes([*map(_size, example.shape)])
    if isinstance(example, torch.SymInt):
        return _size(example)
    return example if isinstance(example, int | float | str) else None


def _tree(container: Container) -> Tree:
    cls, context, children = container.cls, container.context, [*map(_tree, container.children)]
    if cls is None:
        return Tree(Form.LEAF)
    if cls in _SEQUENCES:
        return Tree(_SEQUENCES[cls], children)
    if cls in (dict, OrderedDict, fx.immutable_collections.immutable_dict):
        return Tree(Form.DICT, children, context, cls)
    if issubclass(cls, tuple) and hasattr(record := record_class(cls), "_fields"):
        return Tree(Form.RECORD, children, record._fields, record)
    keys, absent = fields_in(context, len(children)) or ((), ())
    if len(keys) == len(children) and is_plain_dataclass(cls, [*keys, *absent]):
        return Tree(Form.OBJECT, children, keys, cls, absent)
    flatten, unflatten = container.flatten, container.unflatten
    return Tree(Form.CUSTOM, children, keys, flatten=flatten, unflatten=unflatten)
