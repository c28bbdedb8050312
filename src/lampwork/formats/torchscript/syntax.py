"""Parses an archive's code, which is nearly Python.

An attribute may have a keyword for a name. Each early return is printed as one more level of
`else`, so blocks may nest more deeply than Python's parser allows.
"""

from __future__ import annotations

import ast
import keyword
import re
from itertools import groupby

# Added before parsing to an attribute whose name is one of Python's keywords.
KEYWORD_SUFFIX = "__keyword"

_STRING = r'"(?:\\.|[^"\\\n])*+"?'
_KEYWORDS = "|".join(keyword.kwlist)
_KEYWORD_AS_NAME = re.compile(rf"{_STRING}|(\.(?:{_KEYWORDS})\b|^  (?:{_KEYWORDS})(?= : ))", re.M)
# So many levels of two spaces are parsed at once. Python takes 100.
_LEVELS = 32


def parse(source: str) -> list[ast.stmt]:
    valid = _KEYWORD_AS_NAME.sub(lambda m: m[0] + KEYWORD_SUFFIX * bool(m[1]), source)
    if "  " * _LEVELS not in valid:
        return ast.parse(valid).body
    body = _parse_in_layers(valid.split("\n"), 0, _LEVELS)
    members = (node for top in body for node in (top, *getattr(top, "body", ())))
    for function in (node for node in members if isinstance(node, ast.FunctionDef)):
        _restore_early_returns(function.body)
    return body


def _parse_in_layers(lines: list[str], offset: int, levels: int) -> list[ast.stmt]:
    """Each block that is `levels` deep is parsed by itself, and put in the place of a `pass`."""
    indent = "  " * levels
    shallow: list[str] = []
    blocks: dict[int, list[ast.stmt]] = {}
    for is_deep, group in groupby(lines, lambda line: line.startswith(indent)):
        run, start = list(group), offset + len(shallow)
        if is_deep:
            (holder,) = _parse_in_layers(["if True:", *run], start - 1, levels + _LEVELS)
            assert isinstance(holder, ast.If)
            blocks[start + 1], run = holder.body, [f"{indent}pass"] + [""] * (len(run) - 1)
        shallow += run
    tree = ast.increment_lineno(ast.parse("\n".join(shallow)), offset)
    for node in list(ast.walk(tree)):
        for field in ("body", "orelse"):
            match getattr(node, field, None):
                case [ast.Pass(lineno=line)] if line in blocks:
                    setattr(node, field, blocks[line])
    return tree.body


def _restore_early_returns(body: list[ast.stmt]) -> None:
    """Where a function ends in a branch and then returns a variable, return it in each arm, and
    move the `else` out to follow the `if`. Nothing that walks the result then goes deep."""
    pending = [body]
    while pending:
        match block := pending.pop():
            case [*_, ast.Assign([ast.Name(name)], source), ast.Return(ast.Name(result))] if (
                name == result
            ):
                block[-2:] = [ast.copy_location(ast.Return(source), block[-2])]
                pending.append(block)
            case [*_, ast.If(_, then, otherwise) as branch, ast.Return(ast.Name()) as end]:
                block[-1:], branch.orelse = [*otherwise, end], []
                then.append(end)
                pending += [then, block] if otherwise else [then]
