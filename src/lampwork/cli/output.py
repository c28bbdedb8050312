"""What surrounds a long command: a check of its output's path, its warnings and its errors."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import typer

from lampwork.cli.common import UsageError

_GAPS_SHOWN = 5


def check_writable(file: Path, suffixes: tuple[str, ...]) -> None:
    """Refuse now what would otherwise fail once all the work is done."""
    if file.suffix.lower() not in suffixes:
        raise UsageError(f"the output's name must end in {' or '.join(suffixes)}, unlike {file}")
    real = Path(os.path.realpath(file))
    if not real.parent.is_dir():
        raise UsageError(f"cannot write {file}: there is no folder {real.parent}")
    if real.exists() and not real.is_file():
        raise UsageError(f"cannot write {file}: it is not an ordinary file")
    if not all(os.access(path, os.W_OK) for path in (real.parent, real) if path.exists()):
        raise UsageError(f"cannot write {file}: permission denied")


def warn_of_gaps(gaps: Mapping[str, str], consequence: str) -> None:
    for gap, reason in list(gaps.items())[:_GAPS_SHOWN]:
        typer.echo(f"warning: {gap} {consequence}: {reason}", err=True)
    if len(gaps) > _GAPS_SHOWN:
        typer.echo("warning: the same holds for other calls like these", err=True)


@contextmanager
def model_errors() -> Iterator[None]:
    """A model may raise anything, and its text already has the model's own line."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        notes = getattr(error, "__notes__", ())
        raise UsageError("\n".join([f"{type(error).__name__}: {error}", *notes])) from None
