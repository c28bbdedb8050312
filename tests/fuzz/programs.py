"""Writes random programs. Each line is tried in eager as it is written, so most of them run."""

import itertools
import linecache
import math
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from random import Random

import torch
import torch.nn.functional as F
from fuzz import callees, vocabulary
from fuzz.arguments import DTYPES, SIZES, draw_calls
from fuzz.reference import Bounded, Unjudged
from vector_widths import WIDTHS

GLOBALS = {"torch": torch, "F": F, "math": math}
GLOBALS |= {name: value for name, value in vars(callees).items() if callable(value)}
PARAMETERS = ("x", "y", "z", "n", "f", "flag")
ANNOTATIONS = {"n": ": int", "f": ": float", "flag": ": bool"}
EXPRESSIONS = (
    *[vocabulary.ELEMENTWISE] * 4, *[vocabulary.VIEWS] * 3,
    *[vocabulary.REDUCTIONS] * 2, *[vocabulary.REARRANGEMENTS] * 2,
)  # fmt: skip


@dataclass(frozen=True)
class Mix:
    """What programs are drawn from. An item that is listed twice is twice as likely."""

    sizes: tuple = SIZES
    expressions: tuple = EXPRESSIONS
    conditions: tuple = tuple(vocabulary.CONDITIONS)
    resizings: tuple = tuple(vocabulary.RESIZINGS)
    resizes: float = 0.15  # How often a variable that is assigned again may change its shape.
    entangles: float = 0.4
    emphasis: dict = field(default_factory=lambda: {"repeat": 0})  # Scales a statement's weight.


USUAL = Mix()
# Sizes that only the running program knows, and that often turn out to be 0 or 1.
SHIFTING = Mix(
    sizes=(0, 1, 1, 2, 2, 2, 3, 3, 4, 5, 17),
    expressions=(*EXPRESSIONS, *[vocabulary.SIZED_BY_DATA] * 4),
    conditions=(*vocabulary.CONDITIONS, *vocabulary.DATA_CONDITIONS * 3),
    resizings=(*vocabulary.RESIZINGS, *vocabulary.SIZED_BY_DATA),
    resizes=0.6,
    entangles=0.15,
)
# Numbers, ways out, and expressions that are written again on another path or after a write.
BRANCHING = Mix(
    conditions=(*vocabulary.CONDITIONS, *vocabulary.DATA_CONDITIONS * 2),
    entangles=0.1,
    emphasis={
        "define_tensor": 0.3, "update": 0.5, "define_number": 3, "reassign_number": 3,
        "jump": 3, "branch": 1.5, "loop": 1.5,
    },
)  # fmt: skip


class Stateful(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        first, second, third = (x.clone() for x in call.build()[:3])
        self.weight = torch.nn.Parameter(second.float() / 2)
        self.register_buffer("level", first.flip(-1) if first.dim() else first)
        self.last = third
        self.calls = 0


@dataclass(frozen=True)
class Program:
    lines: tuple[str, ...]
    calls: list
    kind: str  # function, module or frozen
    uses_numpy: bool
    is_cramped: bool  # Compiled as if caches were tiny, so that small tensors are sliced too.
    vector_bytes: int
    is_recalled: bool  # Compiled twice, so that the code that is judged comes from the disk cache.
    is_annotated: bool = False  # TorchScript takes every other parameter for a tensor.

    @property
    def text(self):
        types = ANNOTATIONS if self.is_annotated else {}
        parameters = ["self"] * (self.kind != "function")
        parameters += [name + types.get(name, "") for name in PARAMETERS]
        lines = [f"def forward({', '.join(parameters)}):", *(f"    {line}" for line in self.lines)]
        return "\n".join(lines) + "\n"

    def instantiate(self):
        file, namespace = f"<program {hash(self.text) % 64}>", {**GLOBALS, "__name__": "program"}
        linecache.cache[file] = (len(self.text), None, self.text.splitlines(True), file)
        exec(compile(self.text, file, "exec"), namespace)
        if self.kind == "function":
            return namespace["forward"]
        return type("Model", (Stateful,), {"forward": namespace["forward"]})(self.calls[0])

    def __repr__(self):
        host = "NumPy" if self.uses_numpy else "torch"
        title = f"# A {self.kind}, on {host}, with {self.vector_bytes}-byte vectors"
        title += ", cramped" * self.is_cramped + ", recalled" * self.is_recalled
        return "\n".join([title, self.text, *map(repr, self.calls)])


def write_program(random: Random, mix=USUAL) -> Program:
    uses_numpy = random.random() < 0.15
    dtypes = [dtype for dtype in DTYPES if not (uses_numpy and dtype is torch.bfloat16)]
    calls = draw_calls(random, dtypes, mix.sizes)
    kind = random.choice([*["function"] * 4, "module", "frozen"])
    with torch.no_grad():
        writer = Writer(random, calls[0], kind != "function", dtypes, mix)
        if random.random() < mix.entangles:
            writer.statements(random.randint(0, 1))
            writer.entangle()
        else:
            writer.statements(random.randint(2, 8))
        writer.leave()
    conditions = random.random() < 0.15, random.choice((*WIDTHS, 32, 64)), random.random() < 0.15
    return Program(tuple(writer.lines), calls, kind, uses_numpy, *conditions)


class Writer:
    """`values` holds what each name in scope might be, had every branch been taken once."""

    def __init__(self, random, call, has_state, dtypes, mix=USUAL):
        self.random, self.dtypes, self.mix = random, dtypes, mix
        self.values = dict(zip(PARAMETERS, call.build(), strict=True))
        self.globals = {**GLOBALS, "self": Stateful(call)}
        if has_state:
            state = self.globals["self"]
            for name in ("weight", "level", "last", "calls"):
                self.values[f"self.{name}"] = getattr(state, name)
        self.lines, self.names = [], itertools.count()
        self.depth = self.loops = 0
        self.early_results = None
        self.expressions = []
        self.readings = []  # Variables that the last `return` must not leave out.

    def emit(self, line):
        self.lines.append("    " * self.depth + line)

    def named(self, kind):
        return [name for name, value in self.values.items() if _kind(value) is kind]

    def pick(self, kind):
        """A variable, more often a recent one, so that results build on each other."""
        names = self.named(kind)
        return self.random.choice(names[-3:] if self.random.random() < 0.5 else names)

    def fill(self, template, x=None):
        random, x = self.random, x or self.pick(torch.Tensor)
        rank = max(self.values[x].dim(), 1)
        kept = {"x": x, "y": self.pick(torch.Tensor), "z": self.pick(torch.Tensor)}
        kept |= {name: str(random.randrange(-rank, rank)) for name in "de"}
        if "{l}" in template:
            kept["l"] = self.pick(list)

        def filling(match):
            match name := match[1]:
                case "k":
                    return str(random.randint(1, 4))
                case "n":
                    return self.pick(int) if random.random() < 0.85 else str(random.randint(0, 3))
                case "f":
                    return self.pick(float) if random.random() < 0.7 else "0.75"
                case "s":
                    return self.fill(random.choice(("{n}", "{f}", "{k}", "0.5", "-1")))
                case "c":
                    return f"({self.condition()})"
                case "t":
                    return str(random.choice(self.dtypes))
                case "like":
                    return self.expression_like(self.values[kept["l"]][0]) or f"{kept['l']}[0]"
            return kept[name]

        return re.sub(r"\{(\w+)\}", filling, template)

    def attempt(self, templates, run=eval, accept=lambda value: True, x=None):
        """A filled template that eager takes, and its value; None if there seems to be none."""
        for _ in range(6):
            template = self.random.choice(templates)
            for _ in range(4 if "{l}" not in template or self.named(list) else 0):
                text = self.fill(template, x)
                try:
                    with Bounded():
                        value = run(text, self.globals | self.values)
                except Unjudged:
                    continue
                except Exception:
                    if run is exec and self.random.random() < 0.01:
                        return text, None
                    continue
                if accept(value):
                    return text, value
        return None

    def condition(self):
        found = self.random.random() < 0.9 and self.attempt(self.mix.conditions)
        return found[0] if found else "flag"

    def expression_like(self, old):
        def alike(new):
            return (new.dtype, new.shape) == (old.dtype, old.shape)

        peers = [name for name in self.named(torch.Tensor) if self.values[name].shape == old.shape]
        x = self.random.choice(peers) if peers else None
        found = self.attempt([*vocabulary.ELEMENTWISE, *["{x}"] * 8], accept=alike, x=x)
        return found and found[0]

    def bind(self, found):
        if found:
            name = f"v{next(self.names)}"
            self.emit(f"{name} = {found[0]}")
            self.values[name] = found[1]
            self.expressions.append(found[0])
            return name
        return None

    def statements(self, count):
        weights = {
            self.define_tensor: 9, self.update: 4, self.reassign: 1 + 5 * bool(self.depth),
            self.define_number: 1.5, self.reassign_number: 0.3 + bool(self.depth),
            self.define_list: 0.8, self.update_list: 3 * bool(self.named(list)),
            self.branch: 2 / (1 + self.depth) * (self.depth < 3),
            self.loop: 2 / (1 + 2 * self.depth) * (self.depth < 3),
            self.jump: 0.2 + 1.5 * bool(self.loops), self.entangle: 0.25 * (self.depth == 1),
            self.repeat: 5 * bool(self.expressions),
        }  # fmt: skip
        scaled = [odds * self.mix.emphasis.get(way.__name__, 1) for way, odds in weights.items()]
        for write in self.random.choices(list(weights), scaled, k=count):
            write()

    def repeat(self):
        self.bind(self.attempt(self.expressions))

    def define_tensor(self):
        templates = self.random.choice(self.mix.expressions)
        self.bind(self.attempt(templates, accept=lambda x: x.dim() < 5))

    def define_number(self):
        self.bind(self.attempt(self.random.choice((vocabulary.INTS, vocabulary.FLOATS))))

    def define_list(self):
        self.bind(self.attempt(["[{x}]", "[{x}, {x} * {x}]", "[{x} * {y}]"]))

    def update(self, templates=vocabulary.UPDATES, x=None):
        if found := self.attempt(templates, exec, x=x):
            self.emit(found[0])

    def entangle(self):
        """Give some memory several names, and then read and write it through all of them. Each
        reading is used only afterwards, so it is wrong if it has been moved across a write."""
        random, readings = self.random, []
        first = random.random() < 0.8 and self.bind(self.attempt(vocabulary.READS))
        names = [first or self.pick(torch.Tensor)]

        def name():
            return random.choice(names)

        def read():
            readings.append(self.bind(self.attempt(vocabulary.READS, x=name())))

        def write():
            self.update(x=name())

        def alias():
            names.append(self.alias(name()))

        def write_sometimes():
            with self.block(self.header_on_data()):
                self.update(x=name())

        def anything():
            self.statements(1)

        others = [read, write] * 2 + [alias, write_sometimes, anything]
        steps = [*[write] * random.randint(0, 1), alias, read, write]
        for step in random.choices(others, k=random.randint(0, 3)):
            steps.insert(random.randint(0, len(steps)), step)
        for step in steps:
            step()
        for earlier in filter(None, (*readings, name())):
            self.readings.append(self.bind(self.attempt(["{x} + 1", "{x} * 2"], x=earlier)))

    def on_data(self, templates, otherwise):
        return (self.attempt(templates) or [otherwise])[0]

    def header_on_data(self):
        if self.random.random() < 0.5:
            return f"if {self.on_data(vocabulary.DATA_CONDITIONS, 'flag')}:"
        return f"for _ in {self.on_data(vocabulary.DATA_RANGES, 'range(n)')}:"

    def alias(self, x):
        """Another way to spell what may be the memory of `x`."""
        value, name = self.values[x], f"v{next(self.names)}"
        other = self.expression_like(value) or f"{x}.clone()"
        first, second = self.random.sample([x, other], 2)
        match self.random.choice(vocabulary.ALIASINGS):
            case "choice":
                condition = self.on_data(vocabulary.DATA_CONDITIONS, "flag")
                self.emit(f"{name} = {first} if {condition} else {second}")
            case "swap":
                self.emit(f"{name}, {name}b = {first}, {second}")
                with self.block(self.header_on_data()):
                    self.emit(f"{name}, {name}b = {name}b, {name}")
            case "list":
                self.emit(f"{name} = [{first}]")
                with self.block(self.header_on_data()):
                    self.emit(f"{name}.append({second})")
                self.values[name] = [value]
                name += "[0]" if first == x else "[-1]"
            case "dict":
                self.emit(f"{name} = {{'a': {first}}}")
                with self.block(self.header_on_data()):
                    self.emit(f"{name}['a'] = {second}")
                self.values[name] = {"a": value}
                name += "['a']"
            case "attribute" if "self.last" in self.values:
                name, self.globals["self"].last = "self.last", value
                self.emit(f"{name} = {x}")
            case "python":
                self.emit(f"{name} = through_python({x})")
            case _:
                return self.bind(self.attempt(vocabulary.VIEWS, x=x)) or x
        self.values[name] = value
        return name

    def update_list(self):
        self.update(vocabulary.LIST_UPDATES)

    def reassign(self):
        name = self.random.choice([n for n in self.named(torch.Tensor) if n != "self.weight"])
        if self.random.random() < self.mix.resizes:
            found = self.attempt(self.mix.resizings, x=name)
            text = found and found[0]
        else:
            text = self.expression_like(self.values[name])
        if text:
            self.emit(f"{name} = {text}")

    def reassign_number(self):
        kind, templates = self.random.choice(((int, vocabulary.INTS), (float, vocabulary.FLOATS)))
        names = [name for name in self.named(kind) if not name.startswith("i")]
        if found := self.attempt(templates):
            self.emit(f"{self.random.choice(names)} = {found[0]}")

    @contextmanager
    def block(self, header, **variables):
        self.emit(header)
        outer, start = self.values, len(self.lines)
        self.values, self.depth = outer | variables, self.depth + 1
        yield
        if len(self.lines) == start:
            self.emit("pass")
        self.values, self.depth = outer, self.depth - 1

    def body(self):
        self.statements(self.random.randint(1, 3))
        self.random.choice((self.reassign, self.reassign, self.update))()

    def branch(self):
        with self.block(f"if {self.condition()}:"):
            self.body()
        if self.random.random() < 0.5:
            with self.block("else:"):
                self.body()

    def loop(self):
        index, chance = f"i{next(self.names)}", self.random.random()
        self.loops += 1
        if chance < 0.2:
            self.emit(f"{index} = 0")
            with self.block(f"while {index} < 5 and ({self.condition()}):", **{index: 1}):
                self.emit(f"{index} += 1")
                self.body()
        elif chance < 0.35 and (rows := self.attempt(vocabulary.ROWS, accept=len)):
            row = f"v{next(self.names)}"
            with self.block(f"for {row} in {rows[0]}:", **{row: rows[1][0]}):
                self.body()
        elif chance < 0.5 and (items := self.attempt(["{l}"])):
            row = f"v{next(self.names)}"
            with self.block(f"for {index}, {row} in enumerate({items[0]}):", **{row: items[1][0]}):
                self.emit(f"if {index} > 5: break")
                self.body()
        elif steps := self.attempt(vocabulary.RANGES):
            with self.block(f"for {index} in {steps[0]}:", **{index: 1}):
                self.body()
        self.loops -= 1

    def jump(self):
        with self.block(f"if {self.condition()}:"):
            word = self.random.choice(["return", "raise", *["break", "continue"] * 3 * self.loops])
            if word == "return":
                self.leave()
            else:
                self.emit("raise ValueError(f'n is {n}')" if word == "raise" else word)

    def leave(self):
        """Return the newest variables, or after an earlier `return`, something of its type."""
        if self.early_results is None:
            tensors = [n for n in self.values if n != "flag" and n not in self.named(dict)]
            names = tensors[-self.random.randint(1, 4) :] + self.random.sample(tensors, 2)
            if readings := [name for name in self.readings if name in self.values]:
                # What is returned is stored, and so is in less danger of being moved.
                names = readings + names[-1:] * (self.random.random() < 0.4)
            names = [name for name in names if not (self.depth and name in self.named(list))]
            self.early_results = [self.values[name] for name in names]
        else:
            names = [self.stand_in_for(value) for value in self.early_results]
        self.emit(f"return {', '.join(names)},")

    def stand_in_for(self, value):
        if _kind(value) is not torch.Tensor:
            return self.pick(_kind(value))
        return (
            self.expression_like(value) or f"torch.ones({[2] * value.dim()}, dtype={value.dtype})"
        )


def _kind(value):
    return torch.Tensor if isinstance(value, torch.Tensor) else type(value)
