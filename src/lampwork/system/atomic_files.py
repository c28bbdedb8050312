"""Replaces files whole, so that a failure or a reader never meets half of one."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Each file is replaced in one step, and none is until all have been written."""
    with ExitStack() as stack:
        drafts = {}
        try:
            for file, content in contents.items():
                real = Path(os.path.realpath(file))
                if real.exists() and not real.is_file():
                    raise OSError(errno.EINVAL, "Not an ordinary file")
                draft = real.with_name(f".lampwork-{secrets.token_hex(8)}")
                with draft.open("xb") as stream:
                    stack.callback(draft.unlink, missing_ok=True)
                    if real.exists():
                        shutil.copymode(real, draft)
                    stream.write(content)
                    stream.flush()
                    os.fsync(stream.fileno())
                drafts[file] = draft, real
            for file in drafts:
                os.replace(*drafts[file])
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), os.fspath(file)) from None
