"""Random modules whose state is changed from outside between calls.

A script, a trace and the backend see every change. A frozen module has a copy of the instance, and
a file has a copy of everything, so those see only what is done through their own handle.
"""

import re
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

import torch
from compiled_calls import define
from conformance.gradients import gradients_of, parameters_of
from conformance.verdicts import Refused, Verdict, agreed, noting_fallbacks, summary
from conformance.ways import WAYS, Follows
from fuzz.state_features import FEATURES, PRELUDE, Reach


class Change(NamedTuple):
    text: str  # A statement about the module `m`.
    reach: Reach
    is_by_handle: bool  # Whether `m` is the compiled module, or else the original.


@dataclass(frozen=True)
class Program:
    features: tuple[str, ...]
    reads: tuple[str, ...]  # The lines of `forward`.
    early: tuple[Change, ...]  # Made before compiling.
    steps: tuple[Change | int, ...]  # A number is a call on that many rows.

    def source(self):
        def part(name, depth):
            texts = (getattr(FEATURES[feature], name) for feature in self.features)
            return ["    " * depth + line for text in texts for line in text.splitlines()]

        return [
            *PRELUDE.splitlines(), *part("in_globals", 0),
            "class Base(nn.Module):", "    pass", *part("in_base", 1),
            "class Model(Base):", *part("in_class", 1),
            "    def __init__(self):", "        super().__init__()", *part("in_init", 2),
            "    def forward(self, x):", *(f"        {line}" for line in self.reads),
            "        return x * 1",
            "f = lambda: Model()",
        ]  # fmt: skip

    def instantiate(self):
        """It has classes and globals of its own."""
        torch.manual_seed(0)
        module = define(self.source())().eval()
        for change in self.early:
            _make(change, module, module)
        return module

    def __repr__(self):
        def line(step):
            if isinstance(step, int):
                return f"# call on {step} rows"
            return step.text + "  # by the handle" * step.is_by_handle

        own = self.source()[len(PRELUDE.splitlines()) : -1]
        early = (change.text for change in self.early)
        return "\n".join([*own, *early, "# compile", *map(line, self.steps)])


def write_program(random: Random) -> Program:
    def number():
        return random.choice([-1.5, -0.5, 0.25, 0.5, 0.75, 1.25, 2.0, 3.0])

    fillings = {
        "f": number,
        "i": lambda: random.randint(0, 3),
        "b": lambda: random.random() < 0.5,
        "v": lambda: f"torch.tensor({[number() for _ in range(3)]})",
    }

    def change():
        reach, template = random.choice(FEATURES[random.choice(features)].changes)
        text = re.sub(r"<(\w)>", lambda field: str(fillings[field[1]]()), template)
        # The compiled module has a `__dict__` of its own.
        has_handle = reach is not Reach.SHARED and "vars(m)" not in text
        return Change(text, reach, has_handle and random.random() < 0.5)

    features = tuple(random.sample(list(FEATURES), random.randint(1, 3)))
    reads = [random.choice(FEATURES[name].reads) for name in (*features, random.choice(features))]
    random.shuffle(reads)
    steps: list[Change | int] = [2]
    for _ in range(random.randint(3, 6)):
        steps += [change() for _ in range(random.randint(1, 2))]
        steps += [random.choice((2, 2, 2, 4))] * random.randint(1, 2)
    early = tuple(change() for _ in range(random.randint(0, 2)))
    return Program(features, tuple(reads), early, tuple(steps))


def smaller(program):
    for part in ("steps", "early", "reads"):
        items = getattr(program, part)
        for n in reversed(range(len(items))):
            yield replace(program, **{part: items[:n] + items[n + 1 :]})


@torch.no_grad()
def _make(change, module, original):
    torch.manual_seed(1)
    names = type(original).__init__.__globals__
    names["m"] = module
    try:
        exec(change.text, names)
    finally:
        del names["m"]


def _most_reach(way):
    """What may be changed through the compiled module."""
    if way.follows is not Follows.NOTHING:
        return Reach.STRUCTURE
    return Reach.CONTENTS if way.keeps_error_types else Reach.VALUE  # TorchScript hands out copies.


def _call(runner, rows, way, is_backward, number):
    torch.manual_seed(number)
    x = torch.randn(rows, 3, requires_grad=is_backward)
    try:
        result = runner.call(x)
        sources = [x, *parameters_of(runner, way)] if is_backward else []
        gradients = zip(gradients_of(result, sources), sources, strict=True)
        return result, [torch.zeros_like(y) if g is None else g for g, y in gradients]
    except Exception as error:
        return error


def judge(program, way=WAYS["script"], is_backward=False) -> Verdict:
    made = []

    def make():
        made.append(program.instantiate())
        return made[-1]

    with torch.set_grad_enabled(is_backward), noting_fallbacks() as fallbacks:
        ours, new_reference = way.prepare(make, lambda: ((torch.ones(2, 3),), {}))
        original, reference = made[0], new_reference()
        twin = made[-1] if reference.state in made else program.instantiate()
        for number, step in enumerate(program.steps):
            if isinstance(step, int):
                want, got = (
                    _call(one, step, way, is_backward, number) for one in (reference, ours)
                )
                if isinstance(got, Exception) or isinstance(want, Exception):
                    way.check_errors(got, want)
                    continue
                torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)
            elif not step.is_by_handle:
                _make(step, original, original)
                is_shared = way.follows is Follows.GLOBALS and step.reach is Reach.SHARED
                if way.follows is Follows.ALL or is_shared:
                    _make(step, twin, twin)
            elif ours.state is not None and step.reach <= _most_reach(way):
                try:
                    _make(step, reference.state, twin)
                except Exception:
                    if reference.state is twin:
                        raise
                    continue  # TorchScript does not take it, or has left that part out.
                try:
                    _make(step, ours.state, original)
                except AttributeError as error:
                    if reference.state is twin:
                        raise
                    # TorchScript lets one assign an attribute that the archive does not have.
                    raise Refused(summary(error)) from None
    return agreed(fallbacks)
