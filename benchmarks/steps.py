"""Whole training steps: a forward, a loss, a backward and the optimiser's update.

Each engine compiles the model with its loss. All share torch's fused optimiser, its fastest.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from training import ATOMS, Potential, atoms
from workload import Inputs, Workload

WORDS, LENGTH = 1000, 64


class LanguageModel(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, width), nn.Embedding(LENGTH, width)
        options = {"dropout": 0.1, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, WORDS)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, text: Tensor) -> Tensor:
        h = self.words(text[:, :-1]) + self.places.weight
        for layer in self.layers:
            h = layer(h, self.mask, is_causal=True)
        return F.cross_entropy(self.head(self.norm(h)).flatten(0, 1), text[:, 1:].flatten())


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    plain = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(plain, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3)
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class ResNet8(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        blocks = Residual(16, 16), Residual(16, 32), Residual(32, 64)
        self.body = nn.Sequential(convolution(3, 16, 3), nn.ReLU(), *blocks)
        self.head = nn.Linear(64, 10)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.body(images).mean((2, 3))), labels)


class ForceMatching(nn.Module):
    """Its loss holds a gradient, so the backward is a second derivative."""

    def __init__(self) -> None:
        super().__init__()
        self.potential = Potential()

    def forward(
        self, positions: Tensor, species: Tensor, pairs: Tensor, energy: Tensor, forces: Tensor
    ) -> Tensor:
        positions = positions.detach().requires_grad_()
        predicted = self.potential(positions, species, pairs)
        slope = torch.autograd.grad([predicted], [positions], create_graph=True)[0]
        assert slope is not None
        return F.mse_loss(predicted, energy) / len(species) + F.mse_loss(-slope, forces)


def text() -> Inputs:
    return (torch.randint(WORDS, (16, LENGTH + 1)),)


def pictures() -> Inputs:
    return torch.randn(32, 3, 32, 32), torch.randint(10, (32,))


def labelled_atoms() -> Inputs:
    return *atoms(), torch.randn(()), torch.randn(ATOMS, 3)


ADAMW = partial(torch.optim.AdamW, lr=1e-4, fused=True)
SGD = partial(torch.optim.SGD, lr=1e-3, momentum=0.9, weight_decay=5e-4, fused=True)

WORKLOADS = [
    Workload("step_transformer", "training", LanguageModel, text, optimiser=ADAMW, draws=True),
    Workload("step_resnet", "training", ResNet8, pictures, optimiser=SGD),
    Workload("step_forces", "training", ForceMatching, labelled_atoms, optimiser=ADAMW),
]
