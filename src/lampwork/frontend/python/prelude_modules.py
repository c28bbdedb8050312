"""The generators of `nn.Module` that go through its members, restated to give lists."""

from __future__ import annotations

from typing import Any

import torch


def are_distinct(*members: object) -> bool:
    """A query: the guards call it."""
    return len({*map(id, members)}) == len(members)


def has_no_repeats(pairs: Any) -> Any:
    return are_distinct(*[member for _, member in pairs])


def without_repeats(pairs: Any) -> Any:
    """The first pair that names each member. Comparing all with all suits only a few."""
    if len(pairs) > 8 and has_no_repeats(pairs):
        return pairs
    found: list[Any] = []
    for name, member in pairs:
        if not any(member is other for _, other in found):
            found.append((name, member))
    return found


def held_in(table: Any, prefix: Any) -> Any:
    start = prefix + "." if prefix else ""
    return [(start + name, member) for name, member in table.items() if member is not None]


def named_children(module: Any) -> Any:
    return without_repeats(held_in(module._modules, ""))


def children(module: Any) -> Any:
    return [child for _, child in module.named_children()]


def named_modules(
    module: Any, memo: Any = None, prefix: Any = "", remove_duplicate: Any = True
) -> Any:
    if memo is not None:
        return named_modules_in_python(module, memo, prefix, remove_duplicate)
    found = [(prefix, module)]
    for name, child in held_in(module._modules, prefix):
        found += child.named_modules(None, name, False)
    return without_repeats(found) if remove_duplicate else found


def named_modules_in_python(*args: Any) -> Any:
    return torch.nn.Module.named_modules(*args)


def modules(module: Any, remove_duplicate: Any = True) -> Any:
    return [part for _, part in module.named_modules(remove_duplicate=remove_duplicate)]


def named_tensors(module: Any, table: Any, prefix: Any, recurse: Any, is_once: Any) -> Any:
    parts = [(prefix, module)]
    if recurse:
        parts = list(module.named_modules(prefix=prefix, remove_duplicate=False))
    found = [pair for name, part in parts for pair in held_in(getattr(part, table), name)]
    return without_repeats(found) if is_once else found


def named_parameters(
    module: Any, prefix: Any = "", recurse: Any = True, remove_duplicate: Any = True
) -> Any:
    return named_tensors(module, "_parameters", prefix, recurse, remove_duplicate)


def named_buffers(
    module: Any, prefix: Any = "", recurse: Any = True, remove_duplicate: Any = True
) -> Any:
    return named_tensors(module, "_buffers", prefix, recurse, remove_duplicate)


def parameters(module: Any, recurse: Any = True) -> Any:
    return [parameter for _, parameter in module.named_parameters(recurse=recurse)]


def buffers(module: Any, recurse: Any = True) -> Any:
    return [buffer for _, buffer in module.named_buffers(recurse=recurse)]


def first_member(module: Any, name: Any, *default: Any) -> Any:
    """`next(module.parameters())`, by which code finds a module's dtype and device. A query."""
    return next(getattr(module, name)(), *default)


def first_member_in_file(module: Any, name: Any, *default: Any) -> Any:
    if name == "parameters":
        found = list(module.named_parameters(remove_duplicate=False))
    else:
        found = list(module.named_buffers(remove_duplicate=False))
    if not found and not default:
        raise StopIteration
    return found[0][1] if found else default[0]


GENERATORS = (
    children, named_children, modules, named_modules, parameters, named_parameters, buffers,
    named_buffers,
)  # fmt: skip
named_modules_in_python._torchscript_modifier = "ignore"  # type: ignore[attr-defined]
