"""Objects for other systems and processors than this machine's."""

import glob
import platform
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest
import torch
from exported_models import needs
from torch import nn

import lampwork as lw
from lampwork.codegen.target import named_target
from lampwork.export import export_object

MINGW, ARM_GCC = "x86_64-w64-mingw32-gcc", "aarch64-linux-gnu-gcc"
# Debian keeps each release's programs in a folder of its own.
LLD = shutil.which("ld64.lld") or max(glob.glob("/usr/lib/llvm-*/bin/ld64.lld"), default="ld64.lld")
X86_LEVELS = "x86-64,x86-64-v3,x86-64-v4+vnni"

MAIN = r"""
#include <stdio.h>
#include "model.h"

int main(void) {
    model_instance *model = model_create();
    if (!model) return puts(model_error(NULL)) < 0;
    static float x[40 * 300];
    for (int i = 0; i < 40 * 300; i++) x[i] = (i % 7 - 3) / 4.0f;
    const float *y;
    int64_t sizes[2] = {40, 300};
    if (model_set_threads(model, 2) || model_seed(model, 3)) return 1;
    if (model_forward(model, x, sizes, &y, sizes)) return 2;
    for (int i = 0; i < sizes[0] * sizes[1]; i++) printf("%.9g\n", y[i]);
    model_destroy(model);
}
"""


class Demanding(nn.Module):
    """It needs threads, the clock, entropy, libm, a large frame and the text of an error."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(300, 200).requires_grad_(False)

    def forward(self, x):
        y = self.layer(x)
        if y.isnan().any():
            raise ValueError(f"{len(x)} rows are not all numbers")
        z = y[:, :8].sin().hypot(y[:, 8:16]) + (y[:, :8].abs() + 1).lgamma()
        return z + torch.rand(8) + x[:, :8].half().float().round()


@cache
def exported(target):
    return export_object(
        lw.freeze(Demanding()), "forward(float32[40,300])", "model", named_target(target)
    )


def write_program(target, folder):
    (folder / "model.o").write_bytes(exported(target).object)
    (folder / "model.h").write_text(exported(target).header)
    (folder / "main.c").write_text(MAIN)


def assert_eagers_answer(said):
    module, x = Demanding(), (torch.arange(40 * 300) % 7 - 3).view(40, 300) / 4
    torch.manual_seed(3)
    np.testing.assert_allclose(np.loadtxt(said.splitlines()), module(x).flatten(), atol=1e-5)


@needs(MINGW)
def test_an_object_for_windows_links_with_no_further_library(tmp_path):
    write_program("x86-64-v3-windows", tmp_path)
    subprocess.run([MINGW, "main.c", "model.o", "-Wl,--fatal-warnings"], cwd=tmp_path, check=True)
    assert b"pthread" not in (tmp_path / "model.o").read_bytes()
    assert b".pdata" in (tmp_path / "model.o").read_bytes()  # The tables for walking a stack.


# All that an object may ask of macOS. Each is in its manual pages.
LIB_SYSTEM = """
    bzero calloc clock_gettime free getentropy hypotf lgammaf_r malloc memcpy memmove memset
    pthread_atfork pthread_attr_destroy pthread_attr_init pthread_attr_setstacksize
    pthread_cond_init pthread_cond_signal pthread_cond_wait pthread_create pthread_mutex_init
    pthread_mutex_lock pthread_mutex_unlock sched_yield sinf snprintf sysctlbyname
"""
STUB = f"""--- !tapi-tbd
tbd-version: 4
targets: [arm64-macos]
install-name: /usr/lib/libSystem.B.dylib
exports:
  - targets: [arm64-macos]
    symbols: [{", ".join(f"_{name}" for name in LIB_SYSTEM.split())}, dyld_stub_binder]
...
"""


@needs(LLD)
def test_an_object_for_macos_links_with_what_that_system_has(tmp_path):
    write_program("aarch64+bf16-macos", tmp_path)
    (tmp_path / "libSystem.tbd").write_text(STUB)
    system = ["-arch", "arm64", "-platform_version", "macos", "11.0", "11.0", "libSystem.tbd"]
    options = ["-dylib", "-fatal_warnings", "-exported_symbol", "_model_forward"]
    subprocess.run([LLD, *system, *options, "model.o"], cwd=tmp_path, check=True)


@pytest.mark.slow
@needs("cc", "qemu-x86_64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the compiler is not for x86")
def test_each_x86_processor_takes_its_own_level(tmp_path):
    write_program(X86_LEVELS, tmp_path)
    subprocess.run(["cc", "main.c", "model.o", "-lm", "-lpthread"], cwd=tmp_path, check=True)
    assert_eagers_answer(subprocess.check_output([tmp_path / "a.out"], text=True))
    for cpu, level in (("qemu64", 1), ("Haswell", 2)):
        traced = ["qemu-x86_64", "-cpu", cpu, "-d", "in_asm", "-D", "log", "a.out"]
        assert_eagers_answer(subprocess.check_output(traced, cwd=tmp_path, text=True))
        entered = (tmp_path / "log").read_text()
        assert [n for n in (1, 2, 3) if f"model_forward.level{n}" in entered] == [level]


@needs(ARM_GCC, "qemu-aarch64")
def test_an_arm_processor_without_an_extension_gets_no_instance(tmp_path):
    write_program(target := "aarch64+dotprod", tmp_path)
    build = [ARM_GCC, "main.c", "model.o", "-lm", "-lpthread", "-static"]
    subprocess.run(build, cwd=tmp_path, check=True)
    fit, unfit = (
        subprocess.check_output(["qemu-aarch64", "-cpu", cpu, tmp_path / "a.out"], text=True)
        for cpu in ("cortex-a76", "cortex-a72")
    )
    assert_eagers_answer(fit)
    assert unfit == f"this processor cannot run code that was exported for {target}\n"


def test_levels_share_the_data_that_they_have_in_common():
    module, call = lw.freeze(nn.Embedding(4000, 64)), "forward(int64[3])"
    one, two = (export_object(module, call, "m", named_target(x)) for x in ("x86-64", X86_LEVELS))
    assert len(one.object) < len(two.object) < 1.2 * len(one.object)
