"""Which names a piece of syntax binds, captures or leaves, by Python's scoping rules."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from inspect import Parameter, Signature
from typing import Any

Definition = ast.FunctionDef | ast.Lambda
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.DictComp)


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes that belong to one function: not nested bodies, nor comprehension targets."""
    pending = list(roots)[::-1]
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):
            pending += (*node.ifs, node.iter)
        elif isinstance(node, Definition):
            pending += filter(None, (*node.args.defaults, *node.args.kw_defaults))
        else:
            pending += list(ast.iter_child_nodes(node))[::-1]


def bindings(
    roots: Iterable[ast.AST],
) -> Iterator[tuple[str, ast.stmt | ast.expr | ast.ExceptHandler]]:
    for node in own_nodes(roots):
        match node:
            case ast.Name(name, ast.Store() | ast.Del()) | ast.FunctionDef(name):
                yield name, node
            case ast.ExceptHandler(_, str(name)):
                yield name, node
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                yield from ((a.asname or a.name.partition(".")[0], node) for a in aliases)


def body_of(definition: Definition) -> list[ast.stmt]:
    if isinstance(definition, ast.Lambda):
        return [ast.copy_location(ast.Return(definition.body), definition.body)]
    return definition.body


def parameters_of(definition: Definition) -> list[ast.arg]:
    """In the order of `inspect.Signature`."""
    args = definition.args
    every = (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg)
    return [parameter for parameter in every if parameter]


def signature_of(definition: Definition, default: Callable[[ast.expr], object]) -> Signature:
    args = definition.args
    positional = [*args.posonlyargs, *args.args]
    defaults = dict(
        zip(positional[len(positional) - len(args.defaults) :], args.defaults, strict=True)
    )
    defaults |= {
        p: value for p, value in zip(args.kwonlyargs, args.kw_defaults, strict=True) if value
    }
    kinds: dict[ast.arg | None, Any] = {
        **dict.fromkeys(args.posonlyargs, Parameter.POSITIONAL_ONLY),
        **dict.fromkeys(args.kwonlyargs, Parameter.KEYWORD_ONLY),
        args.vararg: Parameter.VAR_POSITIONAL,
        args.kwarg: Parameter.VAR_KEYWORD,
    }
    return Signature(
        [
            Parameter(
                p.arg,
                kinds.get(p, Parameter.POSITIONAL_OR_KEYWORD),
                default=default(defaults[p]) if p in defaults else Parameter.empty,
            )
            for p in parameters_of(definition)
        ]
    )


def local_names(definition: Definition) -> set[str]:
    body = body_of(definition)
    names = {name for name, _ in bindings(body)} | {p.arg for p in parameters_of(definition)}
    return names - _nonlocal_names(own_nodes(body)) - global_names(definition)


def global_names(definition: Definition) -> set[str]:
    nodes = own_nodes(body_of(definition))
    return {name for node in nodes if isinstance(node, ast.Global) for name in node.names}


def free_names(definition: Definition) -> list[str]:
    """Every name that it may take from the functions around it."""
    nodes = (node for statement in body_of(definition) for node in ast.walk(statement))
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return sorted(names - local_names(definition) - global_names(definition))


def shared_names(definition: Definition) -> set[str]:
    """The locals that may change after a nested function has captured them."""
    body = body_of(definition)
    nested = [node for node in own_nodes(body) if isinstance(node, Definition)]
    if not nested:
        return set()
    bound = list(bindings(body))
    counts = Counter([name for name, _ in bound] + [p.arg for p in parameters_of(definition)])
    loops = [node for node in own_nodes(body) if isinstance(node, _LOOPS)]
    changing = {name for name, count in counts.items() if count > 1}
    changing |= {name for name, _ in bindings(loops)}
    shared: set[str] = set()
    for inner in nested:
        later = {name for name, node in bound if (node.end_lineno or 0) >= inner.lineno}
        shared |= (changing | later) & set(free_names(inner)) | _nonlocal_names(ast.walk(inner))
    return shared & local_names(definition)


def recursive_closure(definition: Definition) -> Definition | None:
    """A nested function that can reach itself through the names that it captures."""
    named: dict[str, Definition] = {}
    for node in own_nodes(body_of(definition)):
        match node:
            case ast.FunctionDef(name):
                named[name] = node
            case ast.Assign([ast.Name(name)], ast.Lambda() as function):
                named[name] = function
    for name, start in named.items():
        reached = [start]
        for inner in reached:
            if name in (names := free_names(inner)):
                return start
            reached += [named[n] for n in names if n in named and named[n] not in reached]
    return None


def always_leaves(body: list[ast.stmt]) -> bool:
    """Whether control never reaches the end of `body`."""
    match body[-1:]:
        case [ast.Return() | ast.Break() | ast.Continue() | ast.Raise()]:
            return True
        case [ast.If(_, then, otherwise)]:
            return always_leaves(then) and always_leaves(otherwise)
    return False


def _nonlocal_names(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in nodes if isinstance(node, ast.Nonlocal) for name in node.names}
