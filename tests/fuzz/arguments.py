"""The arguments of a random program's calls, which can be built again and again alike."""

from dataclasses import dataclass, replace
from random import Random

import torch

SIZES = (0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 5, 6, 7, 7, 8, 8, 16, 17, 33, 65)
LARGE_SIZES = (300, 1025, 5000)  # Enough for threads, and for sums in blocks.
DTYPES = (
    *[torch.float32] * 12, torch.float64, torch.float64, torch.int64, torch.int64,
    torch.int32, torch.uint8, torch.bool, torch.float16, torch.bfloat16,
)  # fmt: skip
SHAPES = ("ab", "ab", "ab", "ab", "ba", "bc", "b", "b", "a", "bb", "abc", "cab", "a1", "c3b2", "")
LAYOUTS = (*["dense"] * 8, "transposed", "transposed", "stepped", "window", "expanded", "shifted")
SHARINGS = {
    "same": lambda x, y: (x, x),
    "alias": lambda x, y: (x, x.view(x.shape)),
    "shifted": lambda x, y: (x[1:], x[:-1]) if x.dim() else (x, y),
    "row": lambda x, y: (x, x[-1]) if x.dim() and len(x) else (x, y),
}


@dataclass(frozen=True)
class Call:
    tensors: tuple  # Each is a dtype, a shape spelt in the letters of `sizes`, and a layout.
    sizes: dict
    sharing: str
    numbers: tuple
    values: str
    seed: int

    def build(self):
        generator = torch.Generator().manual_seed(self.seed)
        x, y, z = (self._tensor(*spec, generator) for spec in self.tensors)
        return [*(SHARINGS[self.sharing](x, y) if self.sharing else (x, y)), z, *self.numbers]

    def _tensor(self, dtype, letters, layout, generator):
        shape = [self.sizes.get(letter) if letter.isalpha() else int(letter) for letter in letters]

        def filled(*sizes):
            # Quarters add and multiply exactly, so most programs have one right answer.
            whole = torch.randint(-8, 9, sizes, generator=generator)
            if not dtype.is_floating_point:
                return whole > 0 if dtype is torch.bool else whole.to(dtype)
            if self.values == "normal":
                return torch.randn(sizes, generator=generator).to(dtype)
            special = torch.nan if self.values == "nan" else 2.0
            return (whole / 4).masked_fill(whole == 8, special).to(dtype)

        match layout if shape else "dense":
            case "transposed":
                return filled(*shape[::-1]).permute(*reversed(range(len(shape))))
            case "stepped":
                return filled(*shape[:-1], 2 * shape[-1])[..., ::2]
            case "window":
                return filled(*shape[:-1], shape[-1] + 3)[..., 1:-2]
            case "expanded":
                return filled(*shape[1:]).expand(shape)
            case "shifted":
                return filled(shape[0] + 1, *shape[1:])[1:]
        return filled(*shape)


def _sizes(random: Random, tensors, choices):
    sizes = {letter: random.choice(choices) for letter in "abc"}
    if random.random() < 0.06:
        # A large square is slow to fill, and too large to be judged.
        letters = "a" if any(shape == "bb" for _, shape, _ in tensors) else "ab"
        sizes |= {random.choice(letters): random.choice(LARGE_SIZES), "c": random.randint(1, 4)}
    return sizes


def _numbers(random: Random):
    return random.randint(-2, 7), random.randint(-6, 6) / 4, random.random() < 0.5


def draw_calls(random: Random, dtypes, sizes=SIZES):
    """A first call, and later ones that differ from it in ways that guards must notice."""
    usual = random.choice(dtypes)

    def spec():
        dtype = usual if random.random() < 0.75 else random.choice(dtypes)
        return dtype, random.choice(SHAPES), random.choice(LAYOUTS)

    def sharing():
        return random.choice(list(SHARINGS)) if random.random() < 0.12 else ""

    values = random.choice([*["quarters"] * 7, "normal", "normal", "nan"])
    tensors = (spec(), spec(), spec())
    calls = [Call(tensors, _sizes(random, tensors, sizes), sharing(), _numbers(random), values, 0)]
    for seed in range(1, random.choice((2, 3, 3, 4))):
        changes = {"seed": seed}
        if random.random() < 0.6:
            changes["sizes"] = _sizes(random, tensors, sizes)
        if random.random() < 0.6:
            changes["numbers"] = _numbers(random)
        if random.random() < 0.15:
            changes["tensors"] = tuple((*one[:2], random.choice(LAYOUTS)) for one in tensors)
        if random.random() < 0.3:
            changes["sharing"] = sharing()
        calls.append(replace(calls[-1], **changes))
    return calls
