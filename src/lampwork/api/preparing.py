"""`prepare`: compiles declared calls into a folder, in a process of its own for each processor.

That process is what the server will be: it has no torch, and has read the model from its file.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lampwork.api.loading import load, load_in_place
from lampwork.api.saving import save
from lampwork.codegen.target import host_target, named_target
from lampwork.errors import CompileError
from lampwork.prepared import storage
from lampwork.prepared.folder import MODEL, Build, listed_files, write_manifest
from lampwork.signatures.declared import Signature
from lampwork.signatures.notation import read_calls
from lampwork.system.progress import bar, progress

NATIVE = "native"


@dataclass(frozen=True)
class Summary:
    variants: int  # For each processor.
    targets: list[str]
    gaps: dict[str, str]  # Calls that were declared but are not covered, and why.


def prepare(
    model: object,
    calls: str | Sequence[str | Signature],
    folder: str | os.PathLike[str],
    target: str = NATIVE,
) -> Summary:
    """Compile all that `calls` can need, and write it with the model to a folder for
    `load_prepared`.

    `model` is a model's file, or anything that `save` takes. A call is text such as
    `forward(float32[batch=1..32,512])`. `target` names processors, as `x86-64-v3,x86-64-v4` does,
    and this machine must be able to run each. The result has the number of `variants`, and any
    `gaps`: the declared calls that could not be covered, with the reasons.
    """
    names, place = _target_names(target), Path(os.path.realpath(folder))
    _check_replaceable(place)
    with (
        progress("Reading the model") as report,
        tempfile.TemporaryDirectory(prefix=".lampwork-", dir=place.parent) as scratch,
    ):
        (draft := Path(scratch, "new")).mkdir()
        save(load(model) if isinstance(model, str | os.PathLike) else model, draft / MODEL)
        if not (signatures := read_calls(load(draft / MODEL), calls)):
            raise CompileError("name a call to prepare, such as 'float32[batch=1..32,512]'")
        builds, variants, gaps = [], 0, dict[str, str]()
        for number, name in enumerate(names):
            for message in _in_own_process(draft, signatures, name):
                match message:
                    case str(text), float(part):
                        report(f"{bar((number + part) / len(names))} {name}, {text}")
                    case Build() as build, int(count), dict(missed):
                        builds.append(build)
                        variants, gaps = max(variants, count), gaps | missed
        write_manifest(draft, [*map(str, signatures)], builds)
        # It is for other users to read, whatever the mask is. Its parents still decide who can.
        for path in (*draft.iterdir(), draft):
            path.chmod(0o755 if path.is_dir() else 0o644)
        _check_replaceable(place)
        if place.exists():
            place.rename(Path(scratch, "old"))
        draft.rename(place)
    return Summary(variants, names, gaps)


def _target_names(target: str) -> list[str]:
    if target == NATIVE:
        return [NATIVE]
    chosen, host = named_target(target), host_target()
    for level in chosen.levels or [chosen]:
        is_like = (level.is_x86, level.system_name) == (host.is_x86, host.system_name)
        if not (is_like and level.features <= host.features):
            raise ValueError(f"this machine cannot run code for {level}, and so cannot prepare it")
    return [*map(str, chosen.levels or [chosen])]


def _check_replaceable(place: Path) -> None:
    if not place.parent.is_dir():
        raise FileNotFoundError(f"cannot write {place}: there is no folder {place.parent}")
    if place.exists() and not (place.is_dir() and {*os.listdir(place)} <= listed_files(place)):
        raise FileExistsError(f"{place} holds what `prepare` did not write, and that would be lost")


def _in_own_process(folder: Path, calls: list[Signature], target: str) -> Iterator[object]:
    """The messages that `_build` sends."""
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "LAMPWORK_PROGRESS": "0"}
    settings |= {} if target == NATIVE else {"LAMPWORK_CPU": target}
    command = [sys.executable, "-P", "-c", f"from {__name__} import _build; _build()"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | settings) as child:
        assert child.stdin and child.stdout
        try:
            pickle.dump((folder, calls, target), child.stdin)
            child.stdin.close()
            while child.stdout.peek(1):  # type: ignore[attr-defined]
                if isinstance(message := pickle.load(child.stdout), CompileError):
                    raise message
                yield message
        except BaseException:
            child.kill()
            raise
    if child.returncode:
        raise RuntimeError(f"the process that compiles for {target} failed ({child.returncode})")


def _build() -> None:
    from lampwork.prepared.coverage import Coverage

    folder, calls, target = pickle.load(sys.stdin.buffer)
    pipe, sys.stdout = sys.stdout.buffer, sys.stderr

    def send(*message: object) -> None:
        pickle.dump(message, pipe)
        pipe.flush()

    model, file = load_in_place(folder / MODEL)
    try:
        coverage = Coverage(model, file.values, calls, send)
    except CompileError as error:
        pickle.dump(error, pipe)
        return
    build = Build.here(target)
    storage.write(coverage.prepared, file, build.code(folder), build.weights(folder))
    send(build, coverage.count, coverage.gaps.reasons)
