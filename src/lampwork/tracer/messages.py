"""Tells whether some text that a program is making can go anywhere but into a message.

Messages are left out of a trace, so a tensor's printed form may serve them. Anywhere else it would
be a constant where eager code has data. A string does not say where it came from, so the source is
read: the text must be formatted straight into a message, or into a local variable that only is.
"""

from __future__ import annotations

import ast
import linecache
import logging
import pprint
import sys
import warnings
from functools import lru_cache
from itertools import islice
from types import FrameType

from lampwork.tracer.bytecode import Path, Scope
from lampwork.tracer.observer import peek
from lampwork.tracer.purity import Author, author_of

_TEXT_METHODS = ("__repr__", "__str__", "__format__", "extra_repr")
_FORMATTERS = ("str", "repr", "format", "join", "strip", "replace", "ljust", "rjust")
_FORMATTING = (
    ast.JoinedStr, ast.FormattedValue, ast.BinOp, ast.Tuple, ast.List, ast.Dict, ast.Starred,
    ast.keyword, ast.ListComp, ast.GeneratorExp,
)  # fmt: skip
_WRITERS = (print, warnings.warn, pprint.pprint)
_FILES_KEPT = 16


def is_making_a_message() -> bool:
    """Whether the text that the traced code is asking for right now only goes into a message."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _only_formats(frame):
        frame = frame.f_back
    if frame is None:
        return False
    code = frame.f_code
    parents = _parents("".join(linecache.getlines(code.co_filename, frame.f_globals)))
    line, end_line, column, end_column = next(islice(code.co_positions(), frame.f_lasti // 2, None))
    start, end = (line or 0, column or 0), (end_line or 0, end_column or 0)
    around = [node for node in parents if _spans(node, start, end)]
    return bool(around) and _Flow(parents, frame).ends_in_message(around[-1])


def _only_formats(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    is_torchs = module.startswith("torch.") or author_of(module) is Author.PLATFORM
    return is_torchs or module.startswith("lampwork.") or frame.f_code.co_name in _TEXT_METHODS


@lru_cache(_FILES_KEPT)
def _parents(source: str) -> dict[ast.AST, ast.AST]:
    """Each node comes after its parent."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return {}
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def _spans(node: ast.AST, start: tuple[int, int], end: tuple[int, int]) -> bool:
    """Python 3.11 gives the parts of an f-string the position of the whole."""
    if not isinstance(node, ast.Call | ast.JoinedStr | ast.BinOp | ast.stmt):
        return False
    node_end = node.end_lineno or 0, node.end_col_offset or 0
    return (node.lineno, node.col_offset) <= start and end <= node_end


class _Flow:
    def __init__(self, parents: dict[ast.AST, ast.AST], frame: FrameType) -> None:
        self._parents, self._frame = parents, frame
        self._followed: set[str] = set()

    def ends_in_message(self, node: ast.AST) -> bool:
        """The text is made by this node, or is among its operands."""
        match node:
            case ast.Raise():
                return True
            case ast.Call(callee) if self._writes_message(callee):
                return True
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in _FORMATTERS:
                pass
            case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name)):
                return self._only_goes_to_messages(name, node)
            case _ if not isinstance(node, _FORMATTING):
                return False
        return self._value_ends_in_message(node)

    def _value_ends_in_message(self, node: ast.AST) -> bool:
        parent = self._parents[node]
        if isinstance(parent, ast.Assert):
            return node is parent.msg
        return self.ends_in_message(parent)

    def _only_goes_to_messages(self, name: str, assignment: ast.AST) -> bool:
        if name not in self._frame.f_code.co_varnames:
            return False
        if name in self._followed:
            return True
        self._followed.add(name)
        function = assignment
        while not isinstance(function, ast.FunctionDef | ast.Module):
            function = self._parents[function]
        names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
        reads = (node for node in names if node.id == name and isinstance(node.ctx, ast.Load))
        return all(map(self._value_ends_in_message, reads))

    def _writes_message(self, callee: ast.expr) -> bool:
        if any(self._value(callee) is writer for writer in _WRITERS):
            return True
        owner = self._value(callee.value) if isinstance(callee, ast.Attribute) else None
        is_logger = issubclass(type(owner), logging.Logger | logging.LoggerAdapter)
        return is_logger or any(owner is each for each in (logging, sys.stdout, sys.stderr))

    def _value(self, node: ast.expr) -> object:
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if not isinstance(node, ast.Name):
            return None
        scope = Scope.LOCAL if node.id in self._frame.f_locals else Scope.GLOBAL
        return peek(self._frame, Path(scope, node.id, tuple(attributes)))
