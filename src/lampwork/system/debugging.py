"""The environment variables that show or check a program between passes."""

from __future__ import annotations

import os


def dumped_passes() -> list[str]:
    """The words of LAMPWORK_DUMP."""
    return os.environ.get("LAMPWORK_DUMP", "").replace(",", " ").split()


def is_verifying() -> bool:
    return os.environ.get("LAMPWORK_VERIFY", "0") not in ("", "0")
