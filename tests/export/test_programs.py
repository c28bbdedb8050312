"""Whole C, C++ and Fortran programs, built as a user builds them."""

import platform
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from exported_models import needs, silero_archive
from torch import nn

import lampwork as lw
from lampwork.codegen.target import named_target
from lampwork.export import AnyNumber, AnyTensor, DType, Signature, Symbol, export_object

EXAMPLES = Path(__file__).parents[2] / "examples"
# Valgrind knows no AVX-512.
BASELINE = "x86-64" if platform.machine() == "x86_64" else "aarch64"
VALGRIND = [
    "valgrind",
    "-q",
    "--error-exitcode=9",
    "--leak-check=full",
    "--errors-for-leak-kinds=all",
]


def output_of(command, folder, given=b""):
    done = subprocess.run(command, cwd=folder, input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def build(example, folder, *settings):
    shutil.copytree(EXAMPLES / example, folder, dirs_exist_ok=True)
    output_of(["make", "--always-make", f"PYTHON={sys.executable}", *settings], folder)


@pytest.mark.slow
@needs("make", "cc")
@pytest.mark.parametrize("checked", [False, pytest.param(True, marks=needs("valgrind"))])
def test_silero_from_c(tmp_path, checked):
    model = torch.jit.load(str(silero_archive()))
    build("c", tmp_path, f"TARGET={BASELINE if checked else 'native'}")
    time = np.arange(512 * 12) / 16000
    voice = sum(np.sin(2 * np.pi * 140 * k * time * (1 + time)) / k for k in range(1, 9))
    samples = (voice * 8000).astype(np.int16)
    lines = output_of([*VALGRIND * checked, "./detect_speech"], tmp_path, samples.tobytes())
    chunks = torch.from_numpy(samples / np.float32(32768)).view(-1, 1, 512)
    expected = [model(chunk, 16000).item() for chunk in chunks]
    np.testing.assert_allclose(np.loadtxt(lines.splitlines())[:, 1], expected, atol=1e-5)


@pytest.mark.slow
@needs("cmake", "c++")
def test_silero_from_cpp(tmp_path):
    settings = [f"-DMODEL={silero_archive()}", f"-DPython_EXECUTABLE={sys.executable}"]
    output_of(["cmake", "-S", EXAMPLES / "cpp", "-B", ".", *settings], tmp_path)
    output_of(["cmake", "--build", "."], tmp_path)
    report = dict(
        line.split(": ") for line in output_of(["./latency", "20"], tmp_path).splitlines()
    )
    time = np.arange(512 * 20) / 16000
    voice = sum(np.sin(2 * np.pi * 140 * k * time * (1 + time)) / (4 * k) for k in range(1, 5))
    model = torch.jit.load(str(silero_archive()))
    expected = [model(x, 16000).item() for x in torch.from_numpy(voice).float().view(-1, 1, 512)]
    assert float(report["mean probability of speech"]) == pytest.approx(np.mean(expected), abs=1e-5)
    assert {"median", "99.9th percentile"} <= report.keys()


@needs("make", "gfortran")
def test_a_network_from_fortran(tmp_path):
    build("fortran", tmp_path)
    network = runpy.run_path(tmp_path / "export_network.py")["network"]()
    expected = network(torch.arange(1, 21).double().view(5, 4) / 10).detach()
    got = np.loadtxt(output_of(["./columns"], tmp_path).splitlines())
    np.testing.assert_allclose(got, expected, atol=1e-11)


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.past, self.last = nn.Linear(3, 40), torch.zeros(0, 40), torch.zeros(3)

    def forward(self, x, limit: float):
        self.past = torch.cat([self.past, self.layer(x + self.last).tanh()[None]])
        self.last = x
        if x[0] > limit:
            raise ValueError(f"above {limit}")
        return self.past.t()


TWO_MODELS = r"""
#include <stdio.h>
#include "first.h"
#include "second.h"

int main(void) {
    first_instance *first = first_create();
    second_instance *second = second_create();
    const float *past, *y;
    int64_t sizes[2];
    for (int step = 0; step < 500; step++) {
        float x[3] = {(float)(step % 7), 1, 2};
        int code = first_forward(first, x, (int64_t[]){3}, 5.5, &past, sizes);
        if (code != (step % 7 == 6 ? LAMPWORK_RAISED : LAMPWORK_OK)) return 1;
    }
    if (second_forward(second, past, sizes, &y, sizes)) return 2;
    for (int64_t i = 0; i < sizes[0] * sizes[1]; i++) printf("%.9g\n", y[i]);
    first_destroy(first);
    second_destroy(second);
}
"""
CROSS = "aarch64-linux-gnu-gcc"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "compiler", "launcher"),
    [
        pytest.param(BASELINE, "cc", VALGRIND, marks=needs("cc", "valgrind")),
        pytest.param("aarch64", CROSS, ["qemu-aarch64"], marks=needs(CROSS, "qemu-aarch64")),
    ],
)
def test_two_models_in_one_program(tmp_path, target, compiler, launcher):
    torch.manual_seed(0)
    first, second = History(), nn.Sequential(nn.Linear(500, 5), nn.Softmax(1))
    for name, module, args in (
        ("first", first, [torch.ones(3), AnyNumber(float)]),
        ("second", second, [AnyTensor(DType.FLOAT32, (Symbol("n"), 500))]),
    ):
        signatures = [Signature("forward", args)]
        exported = export_object(lw.script(module), signatures, name, named_target(target))
        (tmp_path / f"{name}.o").write_bytes(exported.object)
        (tmp_path / f"{name}.h").write_text(exported.header)
    (tmp_path / "main.c").write_text(TWO_MODELS)
    # Without the compiler's own runtime library, to show that the objects do not need it.
    options = ["-static"] if compiler == CROSS else ["-nodefaultlibs", "-lc"]
    output_of([compiler, "main.c", "first.o", "second.o", "-lm", "-lpthread", *options], tmp_path)
    got = np.loadtxt(output_of([*launcher, "./a.out"], tmp_path).splitlines())
    pasts = [first(torch.tensor([step % 7, 1.0, 2.0]), 99.0) for step in range(500)]
    np.testing.assert_allclose(got, second(pasts[-1]).detach().flatten(), atol=1e-5)


CREATE = r"""
#include <stdio.h>
#include "model.h"

int main(void) {
    puts(model_create() ? "created" : model_error(NULL));
}
"""


@pytest.mark.slow
@needs("cc", "qemu-x86_64")
@pytest.mark.skipif(BASELINE != "x86-64", reason="the compiler is not for x86")
@pytest.mark.parametrize(
    ("target", "fit", "unfit"),
    [
        ("x86-64", ["qemu64"], []),
        ("x86-64-v3", ["Haswell"], ["qemu64", "Nehalem", "IvyBridge", "Haswell,-xsave"]),
        ("x86-64-v4", [], ["qemu64", "Haswell"]),
    ],
)
def test_a_lesser_processor_gets_no_instance(tmp_path, target, fit, unfit):
    signatures = [Signature("forward", [torch.ones(3), 1.0])]
    exported = export_object(lw.script(History()), signatures, "model", named_target(target))
    (tmp_path / "model.o").write_bytes(exported.object)
    (tmp_path / "model.h").write_text(exported.header)
    (tmp_path / "main.c").write_text(CREATE)
    output_of(["cc", "main.c", "model.o", "-lm", "-lpthread"], tmp_path)
    refusal = f"this processor cannot run code that was exported for {target}\n"
    for cpu in fit + unfit:
        said = output_of(["qemu-x86_64", "-cpu", cpu, "./a.out"], tmp_path)
        assert said == ("created\n" if cpu in fit else refusal)
