"""Writes emulator.o and emulator.h: a small network that takes any number of columns."""

from pathlib import Path

import torch
from torch import nn

import lampwork as lw
from lampwork.export import AnyTensor, DType, Signature, Symbol, export_object


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2)).double().eval()


if __name__ == "__main__":
    columns = AnyTensor(DType.FLOAT64, (Symbol("columns"), 4))
    exported = export_object(lw.script(network()), [Signature("forward", [columns])], "emulator")
    Path("emulator.o").write_bytes(exported.object)
    Path("emulator.h").write_text(exported.header)
