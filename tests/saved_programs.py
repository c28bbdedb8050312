"""Programs that between them use all that a file can hold."""

import enum
import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

OFFSETS = [torch.tensor(0.5), 2]


class Mode(enum.Enum):
    SOFT = "soft"
    HARD = "hard"

    def factor(self):
        return 2 if self is Mode.HARD else 1


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 3


class Pair(NamedTuple):
    values: torch.Tensor
    count: int = 1

    @property
    def total(self):
        return self.values.sum() * self.count


@dataclass
class Settings:
    scale: float
    seen: list = field(default_factory=list)

    @classmethod
    def usual(cls):
        return cls(1.5)

    @staticmethod
    def halve(x):
        return x / 2


class Vector:
    def __init__(self, x):
        self.x = x

    def __add__(self, other):
        return Vector(self.x + other.x)

    def __len__(self):
        return 0


class TooLong(ValueError):
    pass


def make_function(shift):
    def function(x, mode: Mode = Mode.SOFT, /, *rest, power=2, **named):
        def scaled(y, by=power + 1):
            return y * by + shift

        if x.shape[0] > 5:
            raise TooLong(f"{x.shape[0]} rows")
        pair, settings = Pair(scaled(x), Level.HIGH + len(rest)), Settings.usual()
        settings.seen.append(named.get("note", "none").upper())
        vector = Vector(x) + Vector(settings.halve(x))
        y = torch.cat([x, vector.x]).view(*[2, -1]) * settings.scale + OFFSETS[0] * OFFSETS[1]
        label = "{0:>5}|{n}".format(mode.value, n=Mode.HARD.factor())  # noqa: UP032
        facts = label, settings.seen, bool(vector), mode is Mode.HARD, power in {2, 4}
        return y[..., 1:].max(1).values, pair.total, x.to(torch.float64), repr(facts)

    return function


class Base(nn.Module):
    GAIN = 3

    def forward(self, x):
        return x * self.GAIN


class Block(Base):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.activation = nn.Linear(3, 3), activation

    @property
    def width(self):
        return self.linear.weight.t().size(0)

    def forward(self, x):
        return self.activation(super().forward(self.linear(x))) / self.width


def shift_input(module, args):
    return args[0] + 1


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        leaky = functools.partial(functional.leaky_relu, negative_slope=0.3)
        self.blocks = nn.ModuleList(map(Block, [torch.tanh, functional.gelu, leaky, nn.ReLU()]))
        self.blocks[1].linear.weight = self.blocks[0].linear.weight
        self.blocks[2].register_forward_pre_hook(shift_input)
        self.blocks[3].register_forward_hook(lambda module, args, output: output * module.GAIN)
        self.heads = nn.ModuleDict(
            {"a": nn.Sequential(nn.BatchNorm1d(3, eps=1.0), nn.Linear(3, 2))}
        )
        self.extras = nn.ParameterList([torch.ones(3), torch.zeros(3)])
        self.register_buffer("memory", torch.zeros(2, 3))
        self.register_buffer("last_row", self.memory[1], persistent=False)
        self.register_buffer("wide", torch.ones(1, dtype=torch.bfloat16).expand(3))
        self.settings, self.mode, self.calls, self.debug = Settings(0.5), Mode.HARD, 0, False

    def forward(self, x, head: str = "a", *, gain: float = 1.0):
        self.calls += 1
        for block in self.blocks:
            x = block(x)
        if self.debug:
            x = torch.from_numpy(x.numpy())
        if self.extras and hasattr(self, "reset") and isinstance(self.blocks[0], Base):
            x = x + self.extras[0] + self.wide
        self.last_row += x.detach().mean(0)
        scale = self.settings.scale * self.mode.factor() * gain
        return self.heads[head](x + self.memory[1]) * scale

    @torch.jit.export
    def reset(self):
        self.memory.zero_()
        return Pair(self.memory + 1, self.calls)


def network():
    torch.manual_seed(0)
    return Network().eval()
