"""`FileCheck`: asserts that a graph's text has certain pieces, in a certain order."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import groupby
from typing import NoReturn, Self

_DIRECTIVE = re.compile(
    r"#[ \t]*CHECK(?P<suffix>[-\w]*):[ \t]*(?P<text>.*?)[ \t\r]*$", re.MULTILINE
)
_COUNT = re.compile(r"-COUNT(-EXACTLY)?-([0-9]+)")
_MODES = {"": "", "-NOT": "not", "-NEXT": "next", "-SAME": "same", "-DAG": "dag", "-REGEX": "regex"}


class CheckFailed(AssertionError, RuntimeError):
    """It is a RuntimeError too, as the failure of `torch.testing.FileCheck` is."""


@dataclass(frozen=True, slots=True)
class _Check:
    mode: str
    text: str
    count: int = 1


class FileCheck:
    """Checks are plain substrings. Each is looked for after the end of the previous match."""

    def __init__(self) -> None:
        self._checks: list[_Check] = []

    def _add(self, mode: str, text: str, count: int = 1) -> Self:
        if not text:
            raise ValueError("a check needs some text to look for")
        self._checks.append(_Check(mode, text, count))
        return self

    def check(self, text: str) -> Self:
        """Anywhere after the previous match."""
        return self._add("", text)

    def check_not(self, text: str) -> Self:
        """`text` does not appear between the previous match and the next."""
        return self._add("not", text)

    def check_next(self, text: str) -> Self:
        """`text` appears on the line after the previous match."""
        return self._add("next", text)

    def check_same(self, text: str) -> Self:
        """`text` appears in the rest of the previous match's line."""
        return self._add("same", text)

    def check_dag(self, text: str) -> Self:
        """`text` appears, in any order with the `check_dag`s beside it."""
        return self._add("dag", text)

    def check_regex(self, pattern: str) -> Self:
        """Like `check`, for a regular expression."""
        return self._add("regex", pattern)

    def check_count(self, text: str, count: int, exactly: bool = False) -> Self:
        """`text` appears `count` times; if `exactly`, no more before the next match."""
        if count < 0 or (count == 0 and not exactly):
            raise ValueError(f"a count of {count} checks nothing; for none, pass exactly=True")
        if count:
            self._add("", text, count)
        return self.check_not(text) if exactly else self

    def run(self, subject: object, output: object = None) -> None:
        """`run(graph)` applies the checks added so far to a graph or a string.

        `run(text, graph)` then applies the `# CHECK:` lines in `text` as well. With no checks
        added, `run(text)` applies the `# CHECK:` lines of `text` to the rest of it.
        """
        script, text = str(subject), str(subject if output is None else output)
        combined = FileCheck()
        combined._checks = list(self._checks)
        if output is not None or not self._checks:
            combined._read(script)
            text = _DIRECTIVE.sub("", text)
        if not combined._checks:
            raise CheckFailed("there are no checks to run")
        _Matcher(text).apply(combined._checks)

    def _read(self, script: str) -> None:
        for directive in _DIRECTIVE.finditer(script):
            suffix, text = directive["suffix"], directive["text"]
            if counted := _COUNT.fullmatch(suffix):
                self.check_count(text, int(counted[2]), exactly=bool(counted[1]))
            elif suffix in _MODES:
                self._add(_MODES[suffix], text)
            else:
                raise ValueError(f"CHECK{suffix} is not a directive")


class _Matcher:
    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self.forbidden: list[str] = []

    def apply(self, checks: list[_Check]) -> None:
        for mode, group in groupby(checks, lambda check: check.mode):
            if mode == "not":
                self.forbidden += (check.text for check in group)
            elif mode == "dag":
                spans = [self.find(check) for check in group]
                self.advance(min(start for start, _ in spans), max(end for _, end in spans))
            else:
                for check in group:
                    for _ in range(check.count):
                        self.advance(*self.find(check))
        self.advance(len(self.text), len(self.text))

    def line_end(self, position: int) -> int:
        end = self.text.find("\n", position)
        return len(self.text) if end < 0 else end

    def find(self, check: _Check) -> tuple[int, int]:
        start, end, where = self.position, len(self.text), "after"
        if check.mode == "same":
            end, where = self.line_end(start), "in the rest of"
        elif check.mode == "next":
            start = self.line_end(start) + 1
            end, where = self.line_end(start), "on the line after"
        pattern = re.compile(check.text if check.mode == "regex" else re.escape(check.text))
        if found := pattern.search(self.text, start, end):
            return found.span()
        times = f" {check.count} times" if check.count > 1 else ""
        self.fail(f'expected to find "{check.text}"{times} {where}', self.position)

    def advance(self, start: int, end: int) -> None:
        for text in self.forbidden:
            if (found := self.text.find(text, self.position, start)) >= 0:
                self.fail(f'expected not to find "{text}", but it is on', found)
        self.forbidden, self.position = [], end

    def fail(self, message: str, position: int) -> NoReturn:
        marked = self.text.count("\n", 0, position)
        lines = enumerate(self.text.split("\n"))
        listing = "\n".join(f"{'>' if n == marked else ' '} {line}" for n, line in lines)
        raise CheckFailed(f"{message} line {marked + 1}:\n{listing}")
