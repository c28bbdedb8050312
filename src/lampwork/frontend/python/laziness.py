"""Rewrites a function's iterators, generator expressions and dict views by how each is used.

One that is consumed whole, and at once, may as well be a list. One that a loop steps through
becomes part of that loop. Any other could be told from a list, so Python makes the real thing.
"""

from __future__ import annotations

import ast
import copy
import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

import torch

from lampwork.frontend.lowering import syntax
from lampwork.frontend.python import prelude, prelude_modules

VIEWS = ("keys", "values", "items")
_LAZY_METHODS = (*VIEWS, *(generator.__name__ for generator in prelude_modules.GENERATORS))
_ITERATORS = (zip, enumerate, map, filter, reversed, iter)
_CONSUMERS = (
    frozenset,
    set,
    list,
    tuple,
    dict,
    OrderedDict,
    sorted,
    min,
    max,
    len,
    math.prod,
    torch.Size,
)
_SEARCHES = (any, all, next, sum)
_ITEM = "_lampwork_item"


class Use(Enum):
    WHOLE = auto()
    STEPS = auto()
    POSITIONS = auto()  # In steps that are counted, so that none may be skipped.
    KEPT = auto()


def settle_laziness(
    definition: syntax.Definition, resolve: Callable[[ast.expr], object], is_torchs: bool
) -> None:
    """`resolve` says what a name or a module's attribute stands for. torch's own code may hand on a
    list for an iterator, since its callers' uses are rewritten too."""
    for node in ast.walk(definition):
        if isinstance(node, ast.FunctionDef):
            _forward_single_uses(node, _Rewriter(resolve, is_torchs))
    _Rewriter(resolve, is_torchs).rewrite(definition)


class _Rewriter:
    def __init__(self, resolve: Callable[[ast.expr], object], is_torchs: bool) -> None:
        self.resolve, self.is_torchs = resolve, is_torchs
        self.uses: dict[ast.AST, Use] = {}

    def callee(self, node: ast.AST) -> object:
        return self.resolve(node.func) if isinstance(node, ast.Call) else None

    def is_lazy(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Attribute(owner, name), args, keywords) if name in _LAZY_METHODS:
                is_another_method = name in VIEWS and bool(args or keywords)
                return self.callee(owner) is not super and not is_another_method
        return isinstance(node, ast.GeneratorExp) or _among(self.callee(node), _ITERATORS)

    def runs_code(self, node: ast.AST) -> bool:
        """Whether taking an item may do more than read one."""
        if isinstance(node, ast.GeneratorExp) or _among(self.callee(node), (map, filter)):
            return True
        return self.is_lazy(node) and any(map(self.runs_code, getattr(node, "args", ())))

    def rewrite(self, root: ast.AST) -> None:
        pending = [root]
        while pending:
            parent = pending.pop()
            self.uses |= dict(self._uses_in(parent, root))
            for field, value in ast.iter_fields(parent):
                if isinstance(value, list):
                    value[:] = map(self._rewritten, value)
                else:
                    setattr(parent, field, self._rewritten(value))
            pending += ast.iter_child_nodes(parent)

    def _uses_in(self, parent: ast.AST, root: ast.AST) -> Iterator[tuple[ast.AST, Use]]:
        match parent:
            case ast.For(iter=items) | ast.comprehension(iter=items):
                yield items, Use.STEPS
            case ast.Starred(items) | ast.Assign([ast.Tuple() | ast.List()], items):
                yield items, Use.WHOLE
            case ast.Subscript(items) | ast.Compare(_, [ast.In() | ast.NotIn()], [items]):
                yield items, Use.KEPT if self.runs_code(items) else Use.WHOLE
            case ast.Return(ast.expr() as items) if getattr(root, "name", "") == "__iter__":
                yield items, Use.KEPT if self.runs_code(items) else Use.WHOLE
            case ast.AugAssign(receiver, _, items) | ast.Call(
                ast.Attribute(receiver, "extend" | "update" | "join"), [items]
            ):
                sees_itself = ast.unparse(receiver) in map(ast.unparse, _places(items))
                yield items, Use.KEPT if sees_itself and self.runs_code(items) else Use.WHOLE
            case ast.Call():
                yield from self._argument_uses(parent)

    def _argument_uses(self, call: ast.Call) -> Iterator[tuple[ast.AST, Use]]:
        callee, args, use = self.callee(call), call.args, self.uses.get(call, Use.KEPT)
        is_torchs = str(getattr(callee, "__module__", "")).startswith("torch")
        if _among(callee, (*_CONSUMERS, reversed)) or is_torchs:
            yield from ((arg, Use.WHOLE) for arg in args[:1])
        elif callee is next and args and _lists_tensors(args[0]):
            yield args[0], Use.STEPS
        elif _among(callee, _SEARCHES) and args:
            if not isinstance(args[0], ast.GeneratorExp) and self.is_lazy(args[0]):
                args[0] = _located(ast.GeneratorExp(_item(), [_each(args[0])]), call)
            is_loop = isinstance(args[0], ast.GeneratorExp) and not call.keywords
            is_loop = is_loop and (callee is sum or len(args[0].generators) == 1)  # type: ignore[attr-defined]
            yield args[0], Use.WHOLE if is_loop or callee is sum else Use.KEPT
        elif _among(callee, _ITERATORS):
            columns = args[1:] if callee is map or callee is filter else args
            is_counted = callee is zip or callee is enumerate or len(columns) > 1
            for column in columns:
                # Python takes one item too many from a column that comes before the shortest.
                is_overrun = column is not columns[-1] and self.runs_code(column)
                is_strict = len(columns) > 1 and self.callee(column) is zip and column.keywords  # type: ignore[attr-defined]
                steps = Use.POSITIONS if is_counted else use
                yield column, Use.KEPT if is_overrun or is_strict else steps

    def _rewritten(self, node: object) -> Any:
        if not isinstance(node, ast.expr) or not self.is_lazy(node):
            return node
        use = self.uses.get(node, Use.KEPT)
        use = Use.WHOLE if use is Use.KEPT and self.is_torchs else use
        new = self._for_use(node, use)
        self.uses[new] = use
        return new if new is node else _located(new, node)

    def _for_use(self, node: Any, use: Use) -> ast.expr:
        if use is Use.WHOLE:
            is_listed = isinstance(node, ast.GeneratorExp) or not self.runs_code(node)
            return node if is_listed else ast.ListComp(_item(), [_each(node)])
        if isinstance(node, ast.GeneratorExp):
            node = _as_calls(node)
        if not self.is_lazy(node):
            return node  # type: ignore[no-any-return]
        if use is Use.KEPT or (use is Use.POSITIONS and self.callee(node) is filter):
            if isinstance(node.func, ast.Attribute) and node.func.attr in _LAZY_METHODS:
                method = node.func.value, ast.Constant(node.func.attr)
                real = _call(prelude.kept_view, *method, *node.args)
            else:
                real = _call(_InPython(self.callee(node)), *node.args)
            real.keywords = node.keywords
            return real
        return node  # type: ignore[no-any-return]


class _InPython:
    """A builtin that the compiler does not recognise, and so leaves to Python."""

    def __init__(self, builtin: Any) -> None:
        self.builtin, self.__qualname__ = builtin, builtin.__qualname__

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.builtin(*args, **kwargs)


def _as_calls(node: ast.GeneratorExp) -> ast.expr:
    """The generator expression spelt with `map`, `filter` and lambdas."""
    first, *others = node.generators

    def of_item(body: ast.expr) -> ast.Lambda:
        name, target = _ITEM, first.target
        if isinstance(target, ast.Name):
            name = target.id
        else:
            once = ast.comprehension(copy.deepcopy(target), ast.Tuple([_item()], ast.Load()), [], 0)
            body = ast.Subscript(ast.ListComp(body, [once]), ast.Constant(0), ast.Load())
        function = ast.Lambda(ast.arguments([], [ast.arg(name)], None, [], [], None, []), body)
        function.is_generators = True  # type: ignore[attr-defined]
        return function

    items = first.iter
    for test in first.ifs:
        items = _call(filter, of_item(test), items)
    if not others:
        return _call(map, of_item(node.elt), items)
    inner = _located(ast.GeneratorExp(node.elt, others), node)
    return _call(_InPython(itertools.chain.from_iterable), _call(map, of_item(inner), items))


def _forward_single_uses(definition: ast.FunctionDef, rewriter: _Rewriter) -> None:
    """`pairs = zip(a, b)` moves into the next statement, if that starts with its only use."""
    counts = Counter(node.id for node in ast.walk(definition) if isinstance(node, ast.Name))
    for node in [definition, *syntax.own_nodes(definition.body)]:
        for block in (getattr(node, "body", None), getattr(node, "orelse", None)):
            for at in reversed(range(len(block) - 1) if isinstance(block, list) else ()):
                match block[at]:  # type: ignore[index]
                    case ast.Assign([ast.Name(name)], items) if counts[name] == 2:
                        if rewriter.is_lazy(items) and _substitute(block[at + 1], name, items):  # type: ignore[index]
                            del block[at]  # type: ignore[union-attr]


def _substitute(node: object, name: str, value: ast.expr) -> bool:
    """Put `value` for the name, if that is the first thing that `node` evaluates."""
    while True:
        holder: Any
        match node:
            case ast.For() | ast.comprehension():
                holder, key = vars(node), "iter"
            case ast.Assign() | ast.Return() | ast.Expr() | ast.Starred():
                holder, key = vars(node), "value"
            case ast.Call(function, [_, *_]) if not any(
                isinstance(part, ast.Call) for part in ast.walk(function)
            ):
                holder, key = node.args, 0  # type: ignore[assignment]
            case ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
                holder, key = node.generators, 0  # type: ignore[assignment]
            case _:
                return False
        node = holder[key]
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
            holder[key] = value
            return True


def _lists_tensors(node: ast.AST) -> bool:
    """`next` of this has a lowering of its own."""
    match node:
        case ast.Call(ast.Attribute(_, "parameters" | "buffers"), [], []):
            return True
    return False


def _among(callee: object, candidates: tuple[object, ...]) -> bool:
    return any(callee is candidate for candidate in candidates)


def _places(node: ast.AST) -> Iterator[ast.AST]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute))


def _item() -> ast.Name:
    return ast.Name(_ITEM, ast.Load())


def _each(items: ast.expr) -> ast.comprehension:
    return ast.comprehension(ast.Name(_ITEM, ast.Store()), items, [], 0)


def _call(callee: Any, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Constant(callee), list(args), [])


def _located(new: Any, old: ast.AST) -> Any:
    return ast.fix_missing_locations(ast.copy_location(new, old))
