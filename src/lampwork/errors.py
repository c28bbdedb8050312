"""Source locations, and the errors that point at them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Source:
    """A span of one line of the user's code. `caller` is the call that it was inlined into."""

    file: str
    line: int
    function: str = ""
    text: str = ""
    column: int = 0
    end_column: int = 0
    caller: Source | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def called_from(self, caller: Source | None) -> Source:
        """This location as reached through one more call, outside those it already has."""
        if caller is None:
            return self
        outer = self.caller.called_from(caller) if self.caller else caller
        return Source(
            self.file, self.line, self.function, self.text, self.column, self.end_column, outer
        )

    def render(self) -> str:
        """The line with its span underlined, followed by each of its callers."""
        lines = [f"  {self}" + (f", in {self.function}" if self.function else "")]
        if code := self.text.strip():
            lines.append(f"      {code}")
            indent = len(self.text) - len(self.text.lstrip())
            if self.end_column > self.column >= indent:
                width = min(self.end_column, len(self.text.rstrip())) - self.column
                lines.append(" " * (6 + self.column - indent) + "^" * width)
        if self.caller:
            lines.append(self.caller.render())
        return "\n".join(lines)


def located(message: str, source: Source | None, remedy: str = "") -> str:
    """The text of an error: its cause, the user's line, and what to do about it."""
    return "\n".join(part for part in (message, source and source.render(), remedy) if part)


class CompileError(RuntimeError):
    """A program or a file that lampwork refuses."""

    __module__ = "lampwork"

    def __init__(self, message: str, source: Source | None = None, remedy: str = "") -> None:
        super().__init__(located(message, source, remedy))
        self.source = source


class LateCompileError(CompileError):
    """Of a branch that might never have been taken, and so is refused only when it is."""


class GuardFailed(RuntimeError):
    """A call is not one of those that a trace holds for. Nothing has been changed by it."""

    __module__ = "lampwork"


class NotCompiled(RuntimeError):
    """A call would have to be compiled, and `forbid_compiling` has forbidden that."""

    __module__ = "lampwork"


class NotNative(Exception):
    """Native code cannot give eager's answer here, so the interpreter takes over.

    It never reaches the user as an exception; `explain` shows its text as the reason.
    """

    culprit: Any = None  # The innermost node that is to blame, and where it was reached from.
    source: Source | None = None
    node: Any = None  # The outermost node that holds it.
    is_in_branch = False  # The culprit is in a branch that a call may not take.

    def blame(self, culprit: object, source: Source | None) -> None:
        if self.culprit is None:
            self.culprit, self.source = culprit, source


# What malformed data raises where a file's values are put to use.
MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    MemoryError,
)


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, ValueError) else f"it is malformed ({error!r:.200})"
