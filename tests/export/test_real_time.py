"""After its first call, an exported function asks nothing of the system, and keeps to its stack."""

import ctypes
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from exported_models import BUFFER_TOO_SMALL, OUT_OF_MEMORY, Linked, needs, silero_archive
from torch import nn

import lampwork as lw
from lampwork.export import AnyTensor, DType, Signature, Symbol, export_object

pytestmark = needs("cc")

# Whatever else the object needs of the C library is counted.
PURE = {"memcpy", "memmove", "memset", "snprintf", "log1p", "sin", "cos", "sincos", "sqrt"}


def forward(*sizes, more=()):
    return Signature("forward", [AnyTensor(DType.FLOAT32, sizes), *more])


def measure(model, signature, step, folder):
    """The requests of the first step and of the others, the stack used, and the stack stated."""
    if sys.platform != "linux":
        pytest.skip("system calls are forbidden by Linux's seccomp")
    exported = export_object(model, [signature])
    (folder / "model.o").write_bytes(exported.object)
    (folder / "model.h").write_text(exported.header)
    needed = subprocess.check_output(["nm", "-uj", "model.o"], cwd=folder, text=True).split()
    counted = [name for name in needed if name not in PURE and name[0] != "_"]
    assert {"malloc", "free", "pthread_mutex_lock"} <= {*counted}
    wrappers = "".join(f"COUNTED({name})\n" for name in counted)
    (folder / "step.c").write_text(f"{wrappers}int step(model_instance *m, int n) {{ {step} }}")
    harness = Path(__file__).with_name("real_time.c")
    options = ["-I.", "-lm", "-lpthread", *(f"-Wl,--wrap={name}" for name in counted)]
    subprocess.run(["cc", harness, "model.o", *options], cwd=folder, check=True)
    stated = int(re.search(r"model_STACK_BYTES (\d+)", exported.header)[1])
    return *struct.unpack("3l", subprocess.check_output(["./a.out"], cwd=folder)), stated


class Moody(nn.Module):
    """The first call takes the cheapest path, and later ones draw, sort, select and raise."""

    def __init__(self):
        super().__init__()
        self.last = None

    def forward(self, x):
        if x[0] > 0.45:
            raise ValueError(f"{float(x[0])} is too loud")
        y = x[:4] * 2
        if x[0] > 0:
            wide = (x[:, None] * torch.randn(16)).cumsum(0).flatten()
            y = wide[wide > x[1]].sort().values
        before = x if self.last is None else self.last
        self.last = x
        return y, before


@pytest.mark.slow
@pytest.mark.parametrize("length", [5000, Symbol("n")], ids=["fixed", "open"])
def test_branches_state_and_sizes_that_depend_on_data(tmp_path, length):
    step = """
        if (!n) noise[0] = -1;
        int code = model_forward(m, noise + n, (int64_t[]){5000}, NULL, NULL, NULL, NULL);
        return code != (noise[n] > 0.45 ? LAMPWORK_RAISED : LAMPWORK_OK);
    """
    first, later, used, stated = measure(lw.script(Moody()), forward(length), step, tmp_path)
    assert first > 0 and later == 0 and used <= stated


def test_silero(tmp_path):
    step = """
        float speech;
        int64_t sizes[] = {1, 512};
        return model_forward_into(m, noise + n, sizes, 16000, &speech, 1, NULL) || !(speech > 0);
    """
    model = lw.load(silero_archive())
    _, later, used, stated = measure(model, forward(1, 512, more=[16000]), step, tmp_path)
    assert later == 0 and used <= stated < used + (32 << 10)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.past = torch.zeros(0)

    def forward(self, x):
        self.past = torch.cat([self.past, x])
        return self.past.sum(), self.past[-3:]


def test_growing_state_needs_a_reserve(tmp_path):
    model, reserve = lw.script(Growing()), "if (!n && model_reserve(m, 4 << 20)) return 1;"
    step = "return model_forward(m, noise, (int64_t[]){1000}, NULL, NULL, NULL);"
    _, later, _, _ = measure(model, forward(1000), reserve + step, tmp_path)
    assert later == 0
    with pytest.raises(subprocess.CalledProcessError, match="SIGSYS"):
        measure(model, forward(1000), step, tmp_path)


def test_buffers_are_filled_or_else_sized(tmp_path):
    linked = Linked(export_object(lw.script(Growing()), [forward(3)]), tmp_path)
    instance, x = linked(), np.array([1, 2, 4], np.float32)
    total, sizes, pointer = ctypes.c_float(), (ctypes.c_int64 * 1)(), ctypes.c_void_p(x.ctypes.data)

    def call(buffer, capacity):
        outputs = ctypes.byref(total), buffer, ctypes.c_int64(capacity), sizes
        return linked.function("forward_into")(instance.handle, pointer, x.ctypes.shape, *outputs)

    assert (call(pointer, 2), sizes[0], total.value) == (BUFFER_TOO_SMALL, 3, 0)
    assert (call(None, 0), total.value) == (0, 7)
    last = np.zeros(4, np.float32)
    assert call(ctypes.c_void_p(last.ctypes.data), 4) == 0 and last.tolist() == [1, 2, 4, 0]
    assert linked.function("reserve")(instance.handle, ctypes.c_int64(1 << 62)) == OUT_OF_MEMORY
    assert (call(pointer, 3), total.value, x.tolist()) == (0, 21, [1, 2, 4])


def test_blocks_of_many_sizes_do_not_overlap(tmp_path):
    def shuffle(x):
        kept = [x[:1] * 1 for _ in range(16)]
        for i in range(x.size(0)):
            kept[int(x[i] * 16)] = x[: int(x[i - 1] ** 3 * x.size(0)) + 1] + i
        return torch.cat(kept)

    instance = Linked(export_object(lw.script(shuffle), [forward(3000)]), tmp_path)()
    for seed in range(3):
        x = torch.rand(3000, generator=torch.Generator().manual_seed(seed)).mul(64).floor() / 64
        assert np.array_equal(instance.forward(x), shuffle(x))
