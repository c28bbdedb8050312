"""The environment variables that show or check a program."""

from __future__ import annotations

import os
import sys


def dumped_passes() -> list[str]:
    """The words of LAMPWORK_DUMP."""
    return os.environ.get("LAMPWORK_DUMP", "").replace(",", " ").split()


def names_code_for_perf() -> bool:
    return sys.platform == "linux" and os.environ.get("LAMPWORK_PERF", "0") not in ("", "0")


def is_verifying() -> bool:
    return os.environ.get("LAMPWORK_VERIFY", "0") not in ("", "0")
