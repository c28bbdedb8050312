"""The files of a prepared model, and the manifest that says where they can be used."""

from __future__ import annotations

import hashlib
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lampwork.codegen.target import host_target
from lampwork.errors import MALFORMED, CompileError
from lampwork.system import source_stamp

MANIFEST, MODEL = "prepared.json", "model.lamp"
_AGAIN = "Prepare it again with the software that will serve it."


class Build(NamedTuple):
    """The code for one processor."""

    name: str
    system: str
    features: list[str]

    def code(self, folder: Path) -> Path:
        return folder / f"{self.name}.code"

    def weights(self, folder: Path) -> Path:
        return folder / f"{self.name}.weights"

    @staticmethod
    def here(name: str) -> Build:
        """For the processor that this process compiles for."""
        target = host_target()
        system = f"{'x86-64' if target.is_x86 else 'aarch64'} {target.system_name}"
        return Build(name, system, sorted(target.features))


def _software() -> dict[str, str]:
    """What stored code depends on, beside the processor."""
    return {
        "lampwork": source_stamp.content_digest(),
        "Python": "{}.{}".format(*sys.version_info) + getattr(sys, "abiflags", ""),
        "NumPy": np.__version__.partition(".")[0],
    }


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_manifest(folder: Path, calls: list[str], builds: list[Build]) -> None:
    manifest = {
        "calls": calls,
        "software": _software(),
        "sizes": {file.name: file.stat().st_size for file in sorted(folder.iterdir())},
        "checksums": {build.name: _checksum(build.code(folder).read_bytes()) for build in builds},
        "builds": [build._asdict() for build in builds],
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def listed_files(folder: Path) -> set[str]:
    """Those that preparing wrote there, if it did."""
    try:
        return {MANIFEST, *json.loads((folder / MANIFEST).read_bytes())["sizes"]}
    except (OSError, *MALFORMED):
        return set()


class Opened(NamedTuple):
    calls: list[str]
    build: Build  # The best that this processor can run.
    code: bytes


def open_folder(folder: Path) -> Opened:
    if not (folder / MANIFEST).is_file():
        folder.stat()
        raise CompileError(f"{folder} is not a folder that `lampwork prepare` wrote")
    try:
        return _open(folder, json.loads((folder / MANIFEST).read_bytes()))
    except CompileError:
        raise
    except MALFORMED as error:
        raise CompileError(f"{folder / MANIFEST} is damaged ({error})", remedy=_AGAIN) from None


def _open(folder: Path, manifest: Any) -> Opened:
    for name, version in _software().items():
        if (theirs := manifest["software"][name]) != version:
            other = "another release of lampwork" if name == "lampwork" else f"{name} {theirs}"
            raise CompileError(f"{folder} was prepared with {other}", remedy=_AGAIN)
    build = _best(folder, [Build(**entry) for entry in manifest["builds"]])
    for file in (folder / MODEL, build.code(folder), build.weights(folder)):
        if not file.exists() or file.stat().st_size != manifest["sizes"][file.name]:
            raise CompileError(f"{file} is missing, or is not the one that was prepared")
    if _checksum(code := build.code(folder).read_bytes()) != manifest["checksums"][build.name]:
        raise CompileError(f"{build.code(folder)} is damaged", remedy=_AGAIN)
    return Opened(manifest["calls"], build, code)


def _best(folder: Path, builds: list[Build]) -> Build:
    here = Build.here("")
    if not (builds_here := [build for build in builds if build.system == here.system]):
        raise CompileError(f"{folder} was prepared for {builds[0].system}, not for {here.system}")
    if fitting := [build for build in builds_here if {*build.features} <= {*here.features}]:
        return max(fitting, key=lambda build: len(build.features))
    least = min(builds_here, key=lambda build: len(build.features))
    lacking = ", ".join(sorted({*least.features} - {*here.features}))
    raise CompileError(
        f"{folder} was prepared for {least.name}, and this processor lacks {lacking}",
        remedy="Prepare it for a target that all your processors have.",
    )
