"""Lets native code draw from torch's generators, and checks that it would draw what torch does."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable
from functools import cache

import torch

from lampwork.codegen.abi import TWISTER_WORDS, Generator
from lampwork.codegen.support.interface import Import, Library
from lampwork.codegen.target import host_target
from lampwork.hosts.torch.binding.fast import ordinary_modes

# What `get_state` gives: the seed, the words left, that it is seeded, the next word's position, the
# words, and the spare normal sample with whether there is one.
_STATE = struct.Struct(f"=QiiQ{TWISTER_WORDS}Q8xd8xi12x")
_CPU_DEVICE = b"\x00\xff"  # A c10::Device, which follows the mutex.
_MUTEX_START = 16  # In torch's object.


def address_of_generator(generator: torch.Generator) -> int:
    """As a `Generator` record, whose first bytes are unused. Zero if it is not the CPU's kind."""
    if generator.device.type != "cpu":
        return 0
    return int(generator._cdata) + _MUTEX_START + host_target().mutex_bytes - Generator.MUTEX_END


def _fields(address: int) -> tuple[float, ...]:
    def read(form: str, field: Generator) -> tuple[float, ...]:
        return struct.unpack(f"={form}", ctypes.string_at(address + field, struct.calcsize(form)))

    has_spare = read("?", Generator.HAS_SPARE)
    spare = read("d", Generator.SPARE) if any(has_spare) else (0.0,)
    position = *read("i", Generator.LEFT), 1, *read("I", Generator.NEXT)
    words = read(f"{TWISTER_WORDS}I", Generator.STATE)
    return *read("Q", Generator.SEED), *position, *words, *spare, *has_spare


def take_over(address: int) -> None:
    """Have torch's default generator go on from where lampwork's own has got to."""
    state = torch.frombuffer(bytearray(_STATE.pack(*_fields(address))), dtype=torch.uint8)
    torch.default_generator.set_state(state)


@cache
def is_laid_out_as_expected() -> bool:
    generator = torch.Generator().manual_seed(0x1234_5678_9ABC)
    address = address_of_generator(generator)
    if ctypes.string_at(address + Generator.MUTEX_END, 2) != _CPU_DEVICE:
        return False
    with ordinary_modes():
        for _ in range(2):  # With a spare sample, and then without.
            _blank(1).normal_(generator=generator)
            state = generator.get_state().numpy().tobytes()
            if len(state) != _STATE.size or _STATE.unpack(state) != _fields(address):
                return False
    return True


def _blank(count: int = 20, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(count, dtype=dtype, device="cpu")


def _steps(scale: float = 1.0) -> torch.Tensor:
    return torch.arange(1, 21, dtype=torch.float32, device="cpu") * scale


Probe = Callable[[torch.Generator], list[torch.Tensor]]
_FULL, _HALVES = (torch.float32, torch.float64), (torch.float16, torch.bfloat16)
_RANGES = (1000, (1 << 28) - 1, 1 << 28, 1 << 40)

# For each formula, a few draws. Their fingerprint is that of what the operators' definitions give.
PROBES: dict[str, tuple[Probe, float]] = {
    "rand": (lambda g: [_blank(9, t).uniform_(generator=g) for t in _FULL], 1.676420),
    "uniform": (
        lambda g: [
            *(_blank(9, t).uniform_(-1, 2, generator=g) for t in (*_FULL, *_HALVES)),
            _blank().uniform_(2**24, 2**24 + 2, generator=g) - 2**24,
        ],
        0.053352,
    ),
    "normal": (
        lambda g: [_blank(n, t).normal_(generator=g) for n in (15, 16, 21) for t in _FULL],
        -7.164581,
    ),
    "half normal": (
        lambda g: [_blank(n, t).normal_(generator=g) for n in (15, 16, 21) for t in _HALVES],
        -1.207601,
    ),
    "bernoulli": (
        lambda g: [_blank(n).bernoulli_(0.4, generator=g) for n in (20, 1000)],
        -17.318922,
    ),
    "bernoulli tensor": (
        lambda g: [_steps(0.05).to(t).bernoulli(generator=g) for t in (*_FULL, *_HALVES)],
        -1.875301,
    ),
    "randint": (
        lambda g: [_blank(5, torch.int64).random_(n, generator=g) % 7 for n in _RANGES],
        12.004018,
    ),
    "random": (
        lambda g: [
            _blank(5, t).random_(generator=g) % 7 for t in (*_FULL, torch.int32, torch.int64)
        ],
        9.605128,
    ),
    "exponential": (lambda g: [_blank(9, t).exponential_(generator=g) for t in _FULL], 0.579558),
    "cauchy": (lambda g: [_blank().cauchy_(generator=g)], -1.258821),
    "geometric": (lambda g: [_blank().geometric_(0.3, generator=g)], 2.837867),
    "log normal": (lambda g: [_blank().log_normal_(0, 1, generator=g)], 1.462400),
    "randperm": (lambda g: [torch.randperm(20, generator=g, device="cpu")], 21.861114),
    "multinomial": (
        lambda g: [
            _steps().multinomial(n, again, generator=g) for n in (1, 5) for again in (False, True)
        ],
        6.763391,
    ),
    "rrelu": (lambda g: [torch.rrelu(_steps() - 12, training=True, generator=g)], 5.436619),
    "gamma": (lambda g: [torch._standard_gamma(_steps(0.2), g)], 3.858041),
    "poisson": (lambda g: [torch.poisson(_steps(1.5), g)], 24.465800),
}


def fingerprint(probe: Probe) -> float:
    """A weighted sum of what is drawn, and of a number that shows where the generator is left."""
    generator = torch.Generator().manual_seed(1)
    with ordinary_modes():
        drawn = [*probe(generator), _blank(1).uniform_(generator=generator)]
        numbers = [number for tensor in drawn for number in tensor.tolist()]
    return math.fsum(math.cos(position) * number for position, number in enumerate(numbers))


@cache
def connect_generator(library: Library, formula: str) -> bool:
    """Whether this torch draws by the formula as the definitions do."""
    probe, expected = PROBES[formula]
    if not is_laid_out_as_expected() or not abs(fingerprint(probe) - expected) < 1e-4:
        return False
    library.provide({Import.TORCH_GENERATOR: address_of_generator(torch.default_generator)})
    return True
