"""The inner loops of products on Arm. docs/platforms.md has what llvm-mca makes of them."""

import re

import pytest
import torch
from torch import nn

import lampwork as lw
from lampwork import export
from lampwork.codegen.target import named_target
from lampwork.runtime.native.jit import assembly

LOOP = re.compile(r"^(\.LBB\w+):.*\n((?:(?!\.LBB).*\n)*?\s+(?:b\.\w+|cbn?z\s+\w+,)\s+\1\n)", re.M)


@pytest.mark.parametrize(
    ("options", "instruction"),
    [({}, "fmla"), ({"precision": "int8", "calibration": [torch.eye(4, 128)]}, "sdot")],
)
def test_a_tile_fills_the_registers_and_repeats_no_number(options, instruction, monkeypatch):
    texts = []

    def keep_assembly(library, target):
        texts.append(assembly(library.text(), target))
        return b"", 0

    monkeypatch.setattr(export, "compile_and_measure", keep_assembly)
    model, target = lw.freeze(nn.Linear(128, 64), **options), named_target("aarch64+dotprod")
    export.export_object(model, "forward(float32[64,128])", "m", target)
    loop = max((body for _, body in LOOP.findall(texts[0])), key=lambda x: x.count(instruction))
    assert loop.count(instruction) == 24
    assert "[sp" not in loop and loop.count("dup") + loop.count("ld1r") <= 1
