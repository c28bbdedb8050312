"""Each precision on processors that lack this one's instructions, or have others.

QEMU refuses an instruction that the processor it is asked for does not have.
"""

import subprocess
import warnings
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exported_models import needs
from torch import nn
from torch.ao import quantization

import lampwork as lw
from lampwork.codegen.target import host_target, named_target
from lampwork.export import export_object

X = torch.linspace(-2, 30, 3 * 8 * 8).sin().view(1, 3, 8, 8)
MAIN = r"""
#include <stdio.h>
#include "model.h"

int main(void) {
    static const float x[] = {NUMBERS};
    const float *y;
    int64_t sizes[4] = {1, 3, 8, 8};
    if (model_forward(model_create(), x, sizes, &y, sizes)) return 1;
    for (int i = 0; i < sizes[0] * sizes[1]; i++) printf("%g\n", y[i]);
}
""".replace("NUMBERS", ", ".join(map(str, X.flatten().tolist())))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = nn.Conv2d(3, 32, 3, padding=1), nn.Linear(32, 16)

    def forward(self, x):
        x = self.linear(self.convolution(x).relu().flatten(2).mT)
        return F.scaled_dot_product_attention(x, x, x)[0]


def statically_quantized():
    layers = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, groups=16), nn.Flatten(), nn.Linear(576, 8)
    model = quantization.QuantWrapper(nn.Sequential(*layers)).eval()
    model.qconfig = quantization.get_default_qconfig()
    with warnings.catch_warnings(action="ignore"):
        quantization.prepare(model, inplace=True)(X)
        return lw.freeze(quantization.convert(model))


MODELS = {
    "bfloat16": lambda: lw.freeze(Mixed(), "bfloat16"),
    "int8": lambda: lw.freeze(Mixed(), "int8"),
    "calibrated int8": lambda: lw.freeze(Mixed(), "int8", [X]),
    "int4": lambda: lw.freeze(Mixed(), "int4"),
    "quantized": statically_quantized,
}


@cache
def frozen(name):
    torch.manual_seed(0)
    return MODELS[name]()


def on_x86(name, target, cpu):
    is_x86 = pytest.mark.skipif(not host_target().is_x86, reason="it needs a linker for x86")
    marks = [is_x86, pytest.mark.linux, needs("cc", "qemu-x86_64")]
    return pytest.param(name, target, "cc", ["qemu-x86_64", "-cpu", cpu], marks=marks)


def on_arm(name, target, cpu):
    tools = "aarch64-linux-gnu-gcc", "qemu-aarch64"
    return pytest.param(name, target, tools[0], [tools[1], "-cpu", cpu], marks=needs(*tools))


def here(name, target):
    is_able = named_target(target).features <= host_target().features
    able = pytest.mark.skipif(not is_able, reason="QEMU lacks it, and so does this processor")
    return pytest.param(name, target, "cc", [], marks=[able, pytest.mark.linux, needs("cc")])


@pytest.mark.parametrize(
    ("name", "target", "compiler", "emulator"),
    [
        on_x86("int4", "x86-64", "qemu64"),
        on_x86("bfloat16", "x86-64-v3", "Haswell"),
        on_x86("quantized", "x86-64-v3", "Haswell"),
        here("int8", "x86-64-v3+vnni"),
        here("calibrated int8", "x86-64-v4"),
        on_arm("int8", "aarch64", "cortex-a53"),
        on_arm("calibrated int8", "aarch64+dotprod+bf16", "max"),
        on_arm("int4", "aarch64+dotprod+bf16", "max"),
    ],
)
@pytest.mark.slow
def test_it_gives_this_processors_answer(name, target, compiler, emulator, tmp_path):
    exported = export_object(frozen(name), "forward(float32[1,3,8,8])", target=named_target(target))
    for file, content in (("model.o", exported.object), ("model.h", exported.header.encode())):
        (tmp_path / file).write_bytes(content)
    (tmp_path / "main.c").write_text(MAIN, encoding="utf-8")
    build = [compiler, "main.c", "model.o", "-lm", "-lpthread", "-static"]
    subprocess.run(build, cwd=tmp_path, check=True)
    said = subprocess.check_output([*emulator, tmp_path / "a.out"], text=True)
    np.testing.assert_allclose(np.loadtxt(said.splitlines()), frozen(name)(X).flatten(), atol=2e-3)
