"""Training steps, and the forces of an interatomic potential."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from suite import NormLSTM, add_rms_norm, bias_gelu, policy_mlp
from torch import Tensor, nn
from workload import Inputs, Workload, randn

BATCH = 256
ATOMS, NEIGHBOURS = 64, 12


class Interaction(nn.Module):
    def __init__(self, width: int, bases: int) -> None:
        super().__init__()
        self.filter = nn.Sequential(nn.Linear(bases, width), nn.SiLU(), nn.Linear(width, width))
        self.send = nn.Linear(width, width, bias=False)
        self.update = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, h: Tensor, basis: Tensor, envelope: Tensor, pairs: Tensor) -> Tensor:
        messages = self.send(h)[pairs[1]] * self.filter(basis) * envelope
        return h + self.update(torch.zeros_like(h).index_add(0, pairs[0], messages))


class Potential(nn.Module):
    """A continuous-filter message-passing network, which gives the energy of some atoms."""

    def __init__(self, width: int = 32, bases: int = 16, cutoff: float = 5.0) -> None:
        super().__init__()
        self.cutoff = cutoff
        self.embedding = nn.Embedding(10, width)
        self.register_buffer("centres", torch.linspace(0, cutoff, bases))
        self.layers = nn.ModuleList([Interaction(width, bases) for _ in range(3)])
        self.hidden, self.readout = nn.Linear(width, width // 2), nn.Linear(width // 2, 1)

    def forward(self, positions: Tensor, species: Tensor, pairs: Tensor) -> Tensor:
        distance = torch.linalg.norm(positions[pairs[1]] - positions[pairs[0]], dim=1, keepdim=True)
        basis = torch.exp(-4.0 * (distance - self.centres) ** 2)
        envelope = 0.5 * (torch.cos(distance.clamp(max=self.cutoff) * (math.pi / self.cutoff)) + 1)
        h = self.embedding(species)
        for layer in self.layers:
            h = layer(h, basis, envelope, pairs)
        return self.readout(F.silu(self.hidden(h))).sum()


class WithForces(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.potential = Potential().requires_grad_(False)

    def forward(self, positions: Tensor, species: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        positions = positions.detach().requires_grad_()
        energy = self.potential(positions, species, pairs)
        slope = torch.autograd.grad([energy], [positions])[0]
        assert slope is not None
        return energy.detach(), -slope


def atoms() -> Inputs:
    positions = 8 * torch.rand(ATOMS, 3)
    nearest = torch.cdist(positions, positions).argsort(1)[:, 1 : NEIGHBOURS + 1]
    pairs = torch.stack([torch.arange(ATOMS).repeat_interleave(NEIGHBOURS), nearest.flatten()])
    return positions, torch.randint(1, 10, (ATOMS,)), pairs


def requiring_grad(*shapes: tuple[int, ...]) -> Callable[[], Inputs]:
    return lambda: tuple(x.requires_grad_() for x in randn(*shapes)())


def whole_step(run: Callable[..., Any], module: nn.Module, optimiser: Any) -> Callable[..., Any]:
    """It gives the loss, and the gradient of the first weight, which has come the furthest."""
    first = next(module.parameters())

    def step(*args: Tensor) -> tuple[Any, ...]:
        optimiser.zero_grad()
        loss = run(*args)
        loss.backward()
        optimiser.step()
        return loss, first.grad

    return step


def training_step(
    work: Workload, run: Callable[..., Any], program: Any, example: Inputs
) -> Callable[..., Any]:
    """A forward and a backward. It gives the result, and the gradient of all that requires one."""
    if work.optimiser:
        return whole_step(run, program, work.optimiser(program.parameters()))
    if isinstance(program, WithForces):
        return run
    parameters = list(program.parameters()) if isinstance(program, nn.Module) else []
    shape = program(*example).shape
    cotangent = torch.randn(shape, generator=torch.Generator().manual_seed(2))

    def step(*args: Tensor) -> tuple[Tensor, ...]:
        result = run(*args)
        sources = [*parameters, *(x for x in args if x.requires_grad)]
        return result, *torch.autograd.grad(result, sources, cotangent)

    return step


WORKLOADS = [
    Workload("train_norm_lstm", "training", NormLSTM, randn((50, BATCH, 64))),
    Workload("train_bias_gelu", "training", lambda: bias_gelu,
             requiring_grad((BATCH, 3072), (3072,))),
    Workload("train_add_rms_norm", "training", lambda: add_rms_norm,
             requiring_grad((BATCH, 768), (BATCH, 768), (768,))),
    Workload("train_policy_mlp", "training", policy_mlp, randn((BATCH, 48))),
    Workload("forces", "training", WithForces, atoms),
]  # fmt: skip
