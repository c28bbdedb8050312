"""A potential in DeePMD's manner, whose sizes are decided by the cell and the positions."""

import pytest
import torch
from operator_cases import without_torch
from torch import nn

import lampwork as lw


def ghosts(positions, kinds, cell, cutoff: float):
    """The atoms with their periodic images, nearest cells first, and the atom that each copies."""
    frames, atoms = kinds.shape
    inverse, _ = torch.linalg.inv_ex(cell)
    positions = torch.remainder(positions @ inverse, 1.0) @ cell
    heights = 1 / torch.linalg.norm(inverse, dim=1)
    reach = torch.floor(cutoff / heights).to(torch.long) + 1
    reach = torch.max(reach, dim=0)[0]
    xs = torch.arange(-reach[0], reach[0] + 1, 1)
    ys = torch.arange(-reach[1], reach[1] + 1, 1)
    zs = torch.arange(-reach[2], reach[2] + 1, 1)
    steps = xs.view(-1, 1, 1, 1) * torch.tensor([1, 0, 0], dtype=cell.dtype)
    steps = steps + ys.view(1, -1, 1, 1) * torch.tensor([0, 1, 0], dtype=cell.dtype)
    steps = steps + zs.view(1, 1, -1, 1) * torch.tensor([0, 0, 1], dtype=cell.dtype)
    steps = steps.view(-1, 3)
    steps = steps[torch.argsort(torch.linalg.norm(steps, dim=1), stable=True)]
    cells = steps.size(0)
    shifts = torch.einsum("sd,fdk->fsk", steps, cell)
    extended = positions[:, None, :, :] + shifts[:, :, None, :]
    owners = torch.tile(torch.arange(atoms).view(1, 1, atoms), [frames, cells, 1])
    all_kinds = torch.tile(kinds.unsqueeze(-2), [1, cells, 1])
    count = cells * atoms
    return (
        extended.reshape([frames, count * 3]),
        all_kinds.view([frames, count]),
        owners.view([frames, count]),
    )


def neighbours(flat, atoms: int, cutoff: float, most: int):
    """Each atom's nearest, in order, padded with -1."""
    frames = flat.size(0)
    positions = flat.view(frames, -1, 3)
    count = positions.size(1)
    distances = torch.linalg.norm(positions.unsqueeze(1) - positions[:, :atoms, None], dim=-1)
    distances[:, :, :atoms] -= torch.eye(atoms, dtype=flat.dtype).unsqueeze(0)
    distances, nearest = torch.sort(distances, dim=-1)
    distances, nearest = distances[:, :, 1:], nearest[:, :, 1:]
    if most <= count - 1:
        distances, nearest = distances[:, :, :most], nearest[:, :, :most]
    else:
        padding = torch.ones([frames, atoms, most - (count - 1)], dtype=flat.dtype)
        distances = torch.cat([distances, padding + cutoff], dim=-1)
        nearest = torch.cat([nearest, padding.long()], dim=-1)
    return nearest.masked_fill(distances > cutoff, -1)


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.cutoff, self.most = 3.0, 30
        self.embed = nn.Sequential(nn.Linear(2, 6), nn.Tanh())
        self.fit = nn.Sequential(nn.Linear(12, 5), nn.Tanh(), nn.Linear(5, 1))

    def energy(self, positions, kinds, nearest):
        frames, atoms, most = nearest.shape
        is_real = nearest >= 0
        index = (nearest * is_real).view(frames, -1)
        others = torch.gather(positions, 1, index.unsqueeze(-1).expand(-1, -1, 3))
        vectors = others.view(frames, atoms, most, 3) - positions[:, :atoms].unsqueeze(2)
        lengths = torch.linalg.norm(vectors, dim=-1, keepdim=True) + ~is_real.unsqueeze(-1)
        switch = (1 - (lengths / self.cutoff).clamp(max=1.0) ** 2) ** 2 * is_real.unsqueeze(-1)
        environment = torch.cat([1 / lengths, vectors / lengths**2], dim=-1) * switch
        species = kinds.gather(1, index).view(frames, atoms, most, 1).to(positions.dtype)
        features = self.embed(torch.cat([environment[..., :1], species], dim=-1))
        moments = environment.transpose(2, 3) @ features / most
        return self.fit((moments.transpose(2, 3) @ moments[..., :2]).flatten(2)).sum([1, 2])

    def forward(self, positions, kinds, cell):
        flat, all_kinds, owners = ghosts(positions, kinds, cell, self.cutoff)
        nearest = neighbours(flat, kinds.size(1), self.cutoff, self.most)
        extended = flat.view(flat.size(0), -1, 3).detach().requires_grad_(True)
        energy = self.energy(extended, all_kinds, nearest)
        slopes = torch.autograd.grad([energy.sum()], [extended])[0]
        assert slopes is not None
        virial = (-slopes.unsqueeze(-1) @ extended.unsqueeze(-2)).sum(1)
        index = owners.unsqueeze(-1).expand(-1, -1, 3)
        forces = torch.zeros_like(positions).scatter_reduce(1, index, -slopes, reduce="sum")
        return energy.detach(), forces, virial.detach()


def system(atoms, side):
    generator = torch.Generator().manual_seed(atoms)
    cell = side * torch.eye(3) + torch.rand(1, 3, 3, generator=generator) * 0.4
    positions = torch.randn(1, atoms, 3, generator=generator) * side
    return positions.double(), torch.arange(atoms)[None] % 2, cell.double()


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Potential().double().requires_grad_(False)


@pytest.mark.slow
def test_cells_that_need_more_or_fewer_ghosts(model):
    compiled = lw.script(model)
    for arguments in (system(5, 4.0), system(5, 2.4), system(5, 6.0)):
        torch.testing.assert_close(compiled(*arguments), model(*arguments), rtol=1e-9, atol=1e-12)


@pytest.mark.slow
def test_without_torch(model, tmp_path):
    actual = without_torch(model, system(5, 2.4), tmp_path)
    torch.testing.assert_close(actual, model(*system(5, 2.4)), rtol=1e-9, atol=1e-12)
