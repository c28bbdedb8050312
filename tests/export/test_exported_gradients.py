import torch
from exported_models import Linked, needs
from torch import nn

import lampwork as lw
from lampwork.export import AnyTensor, DType, Signature, Symbol, export_object

pytestmark = needs("cc")


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(3, 8), nn.SiLU(), nn.Linear(8, 1))

    def forward(self, positions):
        positions.requires_grad_()
        return -torch.autograd.grad(self.energy(positions).sum(), positions)[0]


def test_forces_are_exported(tmp_path):
    model = Forces().eval()
    signature = Signature("forward", (AnyTensor(DType.FLOAT32, (Symbol("n"), 3)),), {})
    instance = Linked(export_object(lw.script(model), [signature]), tmp_path)()
    for count in (1, 5, 40):
        positions = torch.randn(count, 3)
        forces = torch.from_numpy(instance.forward(positions).copy())
        torch.testing.assert_close(forces, model(positions))
