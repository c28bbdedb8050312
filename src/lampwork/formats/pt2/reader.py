"""Reads a `.pt2` file into a module's objects. Its pickles, such as its examples, are not read."""

from __future__ import annotations

import json

from lampwork.formats.classes import ArchiveModule
from lampwork.formats.lamp.graphs import Json, typed
from lampwork.formats.pt2.graphs import ATTRIBUTES, body_of
from lampwork.formats.pt2.interface import forward_of
from lampwork.formats.pt2.schema import chosen
from lampwork.formats.pt2.weights import Weights
from lampwork.formats.tensors import Tensors
from lampwork.formats.zips import Zip, refusing
from lampwork.runtime.weights.paging import Pages, Spill

ARCHIVE_VERSION, SCHEMA_VERSION = "0", 8
_WEIGHTS, _CONSTANTS = "data/weights", "data/constants"


def read_pt2(zip: Zip, device: str | None) -> tuple[ArchiveModule, Pages | None]:
    name = _program_name(zip)
    if f"{_WEIGHTS}/{name}.pt" in zip:
        raise zip.refusal("it is a .pt2 file from torch 2.8, with pickled weights; save it again")
    members = (
        f"models/{name}.json",
        f"{_WEIGHTS}/{name}_weights_config.json",
        f"{_CONSTANTS}/{name}_constants_config.json",
    )
    texts = zip.read_code(members)
    with refusing(zip.name), Spill(zip.size, len(zip.names())) as spill:
        program, *configs = (json.loads(texts[member]) for member in members)
        if (major := program["schema_version"]["major"]) != SCHEMA_VERSION:
            raise ValueError(f"its schema has version {major!r:.20}; {SCHEMA_VERSION} can be read")
        weights = Weights(zip, Tensors(device, spill))
        _add_weights(weights, program["graph_module"]["signature"], *configs)
        forward = forward_of(program, body_of(program["graph_module"], device))
        forward.compile()
    weights.root.__methods__["forward"] = forward
    return weights.root, spill.pages


def _program_name(zip: Zip) -> str:
    if zip.read("archive_format").strip() != b"pt2":
        raise zip.not_a_model("a package of an unknown format")
    if (version := zip.read("archive_version").strip()) != ARCHIVE_VERSION.encode():
        shown = version[:16].decode(errors="replace")
        raise zip.refusal(f"its format version is {shown}; {ARCHIVE_VERSION} can be read")
    names = [m[7:-5] for m in zip.names() if m.startswith("models/") and m.endswith(".json")]
    if not names:
        raise zip.refusal("it holds no exported program; a package from AOTInductor has none")
    if len(names) > 1 and "model" not in names:
        raise zip.refusal(f"it holds {len(names)} programs, and none of them is called `model`")
    return "model" if "model" in names else names[0]


def _add_weights(weights: Weights, signature: Json, state: Json, constants: Json) -> None:
    for kind, spec in map(chosen, signature["input_specs"]):
        if kind not in ATTRIBUTES:
            continue
        name = typed(spec[ATTRIBUTES[kind]], str)
        folder, config = (_WEIGHTS, state) if name in state["config"] else (_CONSTANTS, constants)
        lists: tuple[str, ...] = ("__parameters__",) if kind == "parameter" else ()
        if kind == "buffer":
            lists = ("__buffers__", *(() if spec["persistent"] else ["__transient_buffers__"]))
        weights.add(name, folder, config["config"][name], lists)
