"""Rewrites `match`, `contextlib.suppress`, sets and clamped bounds in terms of other syntax."""

from __future__ import annotations

import ast
import contextlib
from collections import abc
from collections.abc import Callable, Sequence
from typing import TypeVar

from lampwork.frontend.python import prelude

Resolve = Callable[[ast.expr], object]
Syntax = TypeVar("Syntax", bound=ast.AST)

# A pattern such as `int(n)` matches the subject itself, and not an attribute.
_SELF_MATCHING = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)
_READERS_OF_SETS = (len, sorted, bool, list, tuple, min, max, sum, any, all, frozenset)
_SET_TESTS = ("issubset", "issuperset", "isdisjoint")


def desugar(definition: ast.AST, resolve: Resolve) -> None:
    """`resolve` says what a name or a module's attribute stands for."""
    nodes = list(ast.walk(definition))
    _clamp_bounds_as_ints(nodes, resolve)
    if any(isinstance(x, ast.Match | ast.With) or _is_set(x, resolve) for x in nodes):
        _Desugarer(nodes, resolve).generic_visit(definition)


class _Desugarer(ast.NodeTransformer):
    def __init__(self, nodes: Sequence[ast.AST], resolve: Resolve) -> None:
        self.resolve = resolve
        parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        sets = [node for node in nodes if _is_set(node, resolve)]
        self.is_frozen = {node: _is_only_read(node, parents, resolve) for node in sets}

    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Match():
                return _located(self._as_ifs(node), node)
            case ast.With([ast.withitem(ast.Call(function, classes, []), None)], body):
                if self.resolve(function) is contextlib.suppress:
                    handler = ast.ExceptHandler(ast.Tuple(classes, ast.Load()), None, [ast.Pass()])
                    return _located(ast.Try(body, [handler], [], []), node)
            case ast.Set() | ast.SetComp() | ast.Call() if node in self.is_frozen:
                cls = frozenset if self.is_frozen[node] else set
                return _located(_call(cls, *_items_of(node)), node)
        return node

    def _as_ifs(self, node: ast.Match) -> ast.stmt:
        name = f"subject.{node.lineno}"
        chain: list[ast.stmt] = []
        for case in reversed(node.cases):
            tests = [self._test(case.pattern, ast.Name(name, ast.Load())), case.guard]
            chain = [ast.copy_location(ast.If(_all(*tests), case.body, chain), case.pattern)]
        start = ast.Assign([ast.Name(name, ast.Store())], node.subject)
        return ast.If(ast.Constant(True), [start, *chain], [])

    def _test(self, pattern: ast.pattern, subject: ast.expr) -> ast.expr:
        """An expression that says whether the subject matches, and assigns what is captured."""
        match pattern:
            case ast.MatchValue(value):
                return ast.Compare(subject, [ast.Eq()], [value])
            case ast.MatchSingleton(value):
                return ast.Compare(subject, [ast.Is()], [ast.Constant(value)])
            case ast.MatchOr(patterns):
                return ast.BoolOp(ast.Or(), [self._test(one, subject) for one in patterns])
            case ast.MatchAs(inner, name):
                return _all(self._test(inner, subject) if inner else None, _capture(name, subject))
            case ast.MatchStar(name):
                return _all(_capture(name, _call(list, subject)))
            case ast.MatchSequence(patterns):
                return self._sequence(patterns, subject)
            case ast.MatchMapping(keys, patterns, rest):
                return self._mapping(keys, patterns, rest, subject)
        assert isinstance(pattern, ast.MatchClass)
        return self._instance(pattern, subject)

    def _sequence(self, patterns: Sequence[ast.pattern], subject: ast.expr) -> ast.expr:
        stars = [at for at, one in enumerate(patterns) if isinstance(one, ast.MatchStar)]
        count, length = len(patterns), _call(len, subject)
        is_text = _call(isinstance, subject, _constant((str, bytes, bytearray)))
        tests: list[ast.expr] = [
            _call(isinstance, subject, _constant((list, tuple, range, abc.Sequence))),
            ast.UnaryOp(ast.Not(), is_text),
            ast.Compare(
                length, [ast.GtE() if stars else ast.Eq()], [ast.Constant(count - len(stars))]
            ),
        ]
        for at, pattern in enumerate(patterns):
            index: ast.expr = ast.Constant(at - count if stars and at > stars[0] else at)
            if at in stars:
                index = ast.Slice(index, ast.Constant(at + 1 - count or None))
            whole = _call(list, subject) if at in stars else subject
            tests.append(self._test(pattern, ast.Subscript(whole, index, ast.Load())))
        return _all(*tests)

    def _mapping(
        self,
        keys: Sequence[ast.expr],
        patterns: Sequence[ast.pattern],
        rest: str | None,
        subject: ast.expr,
    ) -> ast.expr:
        tests: list[ast.expr] = [_call(isinstance, subject, _constant((dict, abc.Mapping)))]
        for key, pattern in zip(keys, patterns, strict=True):
            tests.append(ast.Compare(key, [ast.In()], [subject]))
            tests.append(self._test(pattern, ast.Subscript(subject, key, ast.Load())))
        key = ast.Name("key.of.rest", ast.Load())
        is_other = ast.Compare(key, [ast.NotIn()], [ast.Tuple(list(keys), ast.Load())])
        each = ast.comprehension(ast.Name(key.id, ast.Store()), subject, [is_other], 0)
        others = ast.DictComp(key, ast.Subscript(subject, key, ast.Load()), [each])
        return _all(*tests, _capture(rest, others))

    def _instance(self, pattern: ast.MatchClass, subject: ast.expr) -> ast.expr:
        tests: list[ast.expr] = [_call(isinstance, subject, pattern.cls)]
        for at, inner in enumerate(pattern.patterns):
            names = ast.Attribute(pattern.cls, "__match_args__", ast.Load())
            part = _call(getattr, subject, ast.Subscript(names, ast.Constant(at), ast.Load()))
            is_itself = self.resolve(pattern.cls) in _SELF_MATCHING
            tests.append(self._test(inner, subject if is_itself else part))
        for name, inner in zip(pattern.kwd_attrs, pattern.kwd_patterns, strict=True):
            tests.append(_call(hasattr, subject, ast.Constant(name)))
            tests.append(self._test(inner, ast.Attribute(subject, name, ast.Load())))
        return _all(*tests)


def _clamp_bounds_as_ints(nodes: Sequence[ast.AST], resolve: Resolve) -> None:
    """In `start = max(box[0], 0)`, data decide whether `start` is a tensor or an int. If it only
    goes into the bounds of slices, nothing can tell, and it may as well be an int."""
    clamps = {}
    for node in nodes:
        match node:
            case ast.Assign(
                [ast.Name() as target], ast.Call(ast.Name() as callee, [_, _], []) as call
            ):
                if resolve(callee) is max or resolve(callee) is min:
                    clamps[target] = call
    if not clamps:
        return
    in_bounds = [x for x in nodes if isinstance(x, ast.Slice)]
    terms: list[ast.AST | None] = [bound for x in in_bounds for bound in (x.lower, x.upper)]
    for term in terms:
        if isinstance(term, ast.BinOp) and isinstance(term.op, ast.Add | ast.Sub):
            terms += (term.left, term.right)
    for target, call in clamps.items():
        uses = [
            x for x in nodes if isinstance(x, ast.Name) and x.id == target.id and x is not target
        ]
        if uses and all(use in terms for use in uses):
            call.args = [_located(_call(prelude.as_bound, arg), arg) for arg in call.args]


def _capture(name: str | None, value: ast.expr) -> ast.expr | None:
    if name is None:
        return None
    assignment = ast.NamedExpr(ast.Name(name, ast.Store()), value)
    pair = ast.Tuple([assignment, ast.Constant(True)], ast.Load())
    return ast.Subscript(pair, ast.Constant(1), ast.Load())


def _all(*tests: ast.expr | None) -> ast.expr:
    return ast.BoolOp(ast.And(), [ast.Constant(True), *filter(None, tests)])


def _is_set(node: ast.AST, resolve: Resolve) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and resolve(node.func) is set and not node.keywords
    return isinstance(node, ast.Set | ast.SetComp)


def _items_of(node: ast.Set | ast.SetComp | ast.Call) -> Sequence[ast.expr]:
    if isinstance(node, ast.Set):
        return [ast.Tuple(node.elts, ast.Load())]
    return [ast.ListComp(node.elt, node.generators)] if isinstance(node, ast.SetComp) else node.args


def _is_only_read(node: ast.AST, parents: dict[ast.AST, ast.AST], resolve: Resolve) -> bool:
    """Whether a `frozenset`, which is a constant, could not be told from the set."""
    match parent := parents[node]:
        case ast.Compare() | ast.For() | ast.comprehension() | ast.If() | ast.UnaryOp():
            return True
        case ast.Call(function) if function is not node:
            is_test = isinstance(function, ast.Attribute) and function.attr in _SET_TESTS
            return is_test or any(resolve(function) is reader for reader in _READERS_OF_SETS)
        case ast.Attribute(_, name):
            return name in _SET_TESTS
        case ast.BinOp():
            return _is_only_read(parent, parents, resolve)
        case ast.Assign([ast.Name(name) as target]) if not isinstance(node, ast.Name):
            uses = (x for x in parents if isinstance(x, ast.Name) and x.id == name)
            is_shared = any(isinstance(x, ast.Global | ast.Nonlocal) for x in parents)
            return not is_shared and all(
                use is target
                or (not _is_assigned(use, parents) and _is_only_read(use, parents, resolve))
                for use in uses
            )
    return False


def _is_assigned(name: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    """Whether it is assigned, or is part of what is assigned to another name."""
    while isinstance(parents[name], ast.BinOp):
        name = parents[name]
    return isinstance(parents[name], ast.Assign | ast.AugAssign)


def _constant(value: object) -> ast.Constant:
    """Lowering takes any object here, where Python takes only literals."""
    return ast.Constant(value)  # type: ignore[arg-type]


def _call(callee: object, *args: ast.expr) -> ast.Call:
    return ast.Call(_constant(callee), list(args), [])


def _located(new: Syntax, old: ast.AST) -> Syntax:
    return ast.fix_missing_locations(ast.copy_location(new, old))
