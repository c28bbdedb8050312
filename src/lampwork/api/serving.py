"""`load_prepared`: a model with the code that `prepare` made for it."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

from lampwork.api.loading import load_in_place
from lampwork.prepared import storage
from lampwork.prepared.folder import MODEL, open_folder
from lampwork.prepared.methods import PreparedMethod
from lampwork.signatures.methods import find_method
from lampwork.system.gc_tuning import rare_collections
from lampwork.system.log import LOGGER


@rare_collections()
def load_prepared(folder: str | os.PathLike[str]) -> Any:
    """The model in a folder that `prepare` wrote, ready for the calls that were declared.

    The folder holds code, which this runs. So unlike a model's file, it must be one that you trust.
    Its files are mapped, and must not be written while the model is in use.
    """
    start, place = time.perf_counter(), Path(folder)
    calls, build, code = open_folder(place)
    runners: list[PreparedMethod] = []

    def forget() -> None:
        for runner in runners:
            runner.forget()

    model, file = load_in_place(place / MODEL, on_edit=forget)
    prepared = storage.read(code, file, build.weights(place))
    if weights := model._lampwork_weights:
        for owner, name in prepared.assigned:
            weights.note_write(owner, name)
        weights.hand_out_only(prepared.shared)
        weights.watchers[forget] = None
    for name in dict.fromkeys(name for name, _, _ in prepared.groups):
        method = find_method(model, name)
        runners.append(runner := PreparedMethod(method, name, prepared.groups, ", ".join(calls)))
        is_forward_too = name == "forward" and prepared.only_calls_forward
        for caller in [method, model.forward] if is_forward_too else [method]:
            object.__setattr__(caller, "__call__", runner.call)
    count = sum(len(group.variants) for group in prepared.groups.values())
    seconds = time.perf_counter() - start
    LOGGER.info("loaded %s in %.3f s: %d variants for %s", place, seconds, count, build.name)
    return model
