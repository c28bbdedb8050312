"""Complex tensors cross the C interface as pairs of floats, however they lie inside the model."""

import ctypes

import pytest
import torch
from exported_models import Linked, needs
from torch import nn

import lampwork as lw
from lampwork.export import export_object

pytestmark = needs("cc")


def spectrum(x):
    return torch.fft.fft(x, dim=0) * (x * 1j)


def turned(x):
    return (x * (1 + 2j)).t()


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(4, dtype=torch.complex128)

    def forward(self, z):
        self.total = self.total * 1j + z.sum(0)
        return z[:, ::2] + self.total[1:3]


@pytest.mark.parametrize(
    ("make", "dtype"),
    [(lambda: spectrum, "complex64"), (lambda: turned, "float64"), (Accumulator, "complex128")],
)
def test_as_arguments_results_and_state(make, dtype, tmp_path):
    eager, exported = make(), export_object(lw.script(make()), [f"{dtype}[3,4]"])
    instance = (linked := Linked(exported, tmp_path))()
    for _ in range(3):
        x = torch.randn(3, 4, dtype=getattr(torch, dtype))
        wanted = eager(x)
        y, sizes = torch.zeros(wanted.shape, dtype=wanted.dtype), (ctypes.c_int64 * 2)(3, 4)
        given, result = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, y))
        operands = given, sizes, result, ctypes.c_int64(y.numel()), None
        instance.check(linked.function("forward_into")(instance.handle, *operands))
        torch.testing.assert_close(y, wanted)
