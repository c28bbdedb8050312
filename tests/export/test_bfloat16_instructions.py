"""Exported bfloat16 products use the instructions that their target has."""

import subprocess

import numpy as np
import pytest
import torch
from exported_models import needs
from torch import nn

import lampwork as lw
from lampwork.codegen.target import named_target
from lampwork.export import AnyTensor, DType, Signature, Symbol, export_object

ROWS, DEPTH = 23, 37
CROSS = "aarch64-linux-gnu-gcc"
MAIN = rf"""
#include <stdio.h>
#include "model.h"

int main(void) {{
    static float x[{ROWS * DEPTH}];
    for (int i = 0; i < {ROWS * DEPTH}; i++) x[i] = i % 5 - 2;
    const float *y;
    int64_t sizes[2] = {{{ROWS}, {DEPTH}}};
    if (model_forward(model_create(), x, sizes, &y, sizes)) return 1;
    for (int i = 0; i < sizes[0] * sizes[1]; i++) printf("%g\n", y[i]);
}}
"""


class Halved(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(DEPTH, 43, bias=False, dtype=torch.bfloat16).requires_grad_(False)
        self.layer.weight.copy_(torch.randint(-2, 3, self.layer.weight.shape))

    def forward(self, x):
        return self.layer(x.bfloat16()).float()


def export(module, target, folder):
    signature = Signature("forward", [AnyTensor(DType.FLOAT32, (Symbol("n"), DEPTH))])
    exported = export_object(lw.freeze(module), [signature], "model", named_target(target))
    (folder / "model.o").write_bytes(exported.object)
    (folder / "model.h").write_text(exported.header)


@needs("objdump")
@pytest.mark.parametrize("target", ["x86-64-v4", "x86-64-v4+bf16"])
def test_x86(target, tmp_path):
    export(Halved(), target, tmp_path)
    code = subprocess.check_output(["objdump", "-d", tmp_path / "model.o"], text=True)
    assert ("vdpbf16ps" in code) == target.endswith("bf16")


@needs(CROSS, "qemu-aarch64")
def test_aarch64_gives_eagers_answer(tmp_path):
    export(module := Halved(), "aarch64+bf16", tmp_path)
    (tmp_path / "main.c").write_text(MAIN)
    build = [CROSS, "main.c", "model.o", "-lm", "-lpthread", "-static"]
    subprocess.run(build, cwd=tmp_path, check=True)
    listing = ["aarch64-linux-gnu-objdump", "-d", tmp_path / "model.o"]
    assert "bfdot" in subprocess.check_output(listing, text=True)
    said = subprocess.check_output(["qemu-aarch64", "-cpu", "max", tmp_path / "a.out"], text=True)
    x = (torch.arange(ROWS * DEPTH) % 5 - 2.0).view(ROWS, DEPTH)
    np.testing.assert_array_equal(np.loadtxt(said.splitlines()), module(x).flatten())
