"""Random programs about lists, dicts, tuples and objects: who sees a change, and when."""

import copy
import re
from dataclasses import dataclass
from random import Random

import torch
from compiled_calls import define
from conformance.verdicts import Kind, Verdict, agreed, noting_fallbacks, stop_if_refusal
from conformance.ways import WAYS
from fuzz.vocabulary import templates

HEADER = "def f(x, n, given, table, box):"
# In a template, `{i}` is an int, `{l}` a list of ints, `{d}` a dict of them and `{t}` a tuple.
# A capital is a variable of that kind, `{c}` a condition, `{k}` a key and `{s}` an iterable.
PIECES = {
    "i": templates("""
        {I}; {I}; {I}; n; 2; len({l}); len({d}); {l}[0]; {l}[-1]; {l}[n % 2]; int(x[n]); {t}[0]
        ({i} + {i}) % 7; sum({s}); {d}.get({k}, 1); max({s}); box.count; {L}.pop(); next(iter({s}))
        sum(e * {I} for e in {s} if e % 2); ({i} if {c} else {i})
    """),
    "l": templates("""
        {L}; {L}; {L}; {L}; {L}; [{i}, {i}]; [{i}]; {l}[1:]; list({s}); ({l} + [{i}]); box.items
        [e + 1 for e in {s}]; sorted({s}); ({l} if {c} else {l}); [*{s}, 1]; given; ({l} * 2)
    """),
    "d": templates("{D}; {D}; {D}; dict(a={i}, b={i}); dict({d}); table; ({d} if {c} else {d})"),
    "t": templates("{T}; {T}; ({i}, {i}); tuple({s}); {t}[::-1]"),
    "s": templates("""
        {l}; {l}; {l}; {t}; {d}.values(); reversed({l}); range({i} % 4); map(abs, {s})
        (e + {I} for e in {s}); filter(None, {s}); (a - b for a, b in zip({s}, {s}))
        (a * b for a, b in enumerate({s}))
    """),
    "c": templates("""
        x[0] > 0; x[1] > 0; x.sum() > {i}; n > 1; {i} > 2; len({l}) > 2; {L} is {L}; {k} in {d}
        {l}; {i} in {l}; {l} == {l}; any(e > 2 for e in {s})
    """),
    "k": templates("'a'; 'b'; 'c'"),
    "I": ["i", "j"],
    "L": ["p", "q"],
    "D": ["d", "g"],
    "T": ["t"],
}
STATEMENTS = templates("""
    {I} = {i}; {I} += {i}; {L} = {l}; {L} = {l}; {D} = {d}; {T} = {t}; {L}.append({i})
    {l}.append({i}); {L} += [{i}]; {L}[0] = {i}; {L}[-1] += {i}; {L}.insert({i}, {i}); {L}.reverse()
    {L}.extend({t}); del {L}[0]; {d}[{k}] = {i}; {D}.pop({k}, 0); p, q = q, p; box.count += {i}
    box.items = {l}; box.items += {t}; {I}, *{L} = {s}; {D}.update({d}); x[n] += {i}
    (lambda a: a.append({i}))({l}); {D}.setdefault({k}, {i}); {L}.clear()
""")
BLOCKS = templates("""
    if {c}:; if {c}:; for {I} in {s}:; for {I} in {s}:; for _, {I} in {d}.items():; while {c}:
""")
OPENING = (
    "i, j, p, q, t, fuel = 1, n, [1, 2], [n, 3, 0], (n, 1), 0",
    "d, g = dict(a=1), dict(b=n)",
)
MOST_STEPS = 8


@dataclass
class Box:
    count: int
    items: list


@dataclass(frozen=True)
class Program:
    lines: tuple[str, ...]
    calls: list
    kind = "function"

    def source(self):
        yield HEADER
        for line in (*OPENING, *self.lines):
            yield f"    {line}"
            if header := re.match(r"( *)(for|while) ", line):
                yield f"        {header[1]}if (fuel := fuel + 1) > {MOST_STEPS}: break"

    def __repr__(self):
        return "\n".join([*self.source(), *map(repr, self.calls)])


def write_program(random: Random) -> Program:
    def fill(template, depth=0):
        def field(match):
            options = PIECES[match[1]]
            return fill(random.choice(options[:2] if depth > 1 else options), depth + 1)

        return re.sub(r"\{(\w)\}", field, template)

    def block(depth):
        for _ in range(random.randint(1, 3) + 2 * (not depth)):
            if depth > 1 or random.random() < 0.7:
                yield fill(random.choice(STATEMENTS))
                continue
            yield fill(random.choice(BLOCKS))
            yield from (f"    {line}" for line in block(depth + 1))

    def call():
        given = [random.randint(0, 4) for _ in range(random.choice((2, 2, 3, 6)))]
        x = torch.tensor([random.randint(-2, 3) for _ in range(3)])
        box = Box(random.randint(0, 1), given if random.random() < 0.2 else [3, 1])
        return x, random.randint(0, 2), given, {"a": 2, "b": random.randint(0, 1)}, box

    results = ", ".join(random.sample(["i", "j", "p", "q", "d", "g", "t", "len(p)", "q[-1]"], 4))
    return Program((*block(0), f"return {results},"), [call() for _ in range(4)])


def _described(value, seen):
    """With each list and dict numbered, so that it shows which are one object."""
    if isinstance(value, Box):
        value = vars(value)
    if not isinstance(value, (list, tuple, dict)):
        return repr(value)
    number = isinstance(value, tuple) or seen.setdefault(id(value), len(seen))
    items = list(value.items()) if isinstance(value, dict) else value
    return type(value).__name__, number, [_described(item, seen) for item in items]


def _behaviour(function, call):
    args = copy.deepcopy(call)
    try:
        result = function(*args)
    except Exception as error:
        stop_if_refusal(error)
        result = type(error)
    return _described((args, result), {})


def judge(program, way=WAYS["script"], is_backward=False) -> Verdict:
    function = define(program.source())
    ours, _ = way.prepare(lambda: function, lambda: (copy.deepcopy(program.calls[0]), {}))
    with noting_fallbacks() as fallbacks:
        for number, call in enumerate(program.calls):
            if (got := _behaviour(ours.call, call)) != (want := _behaviour(function, call)):
                return Verdict(Kind.WRONG, f"call {number}: {got}, but Python has {want}")
    return agreed(fallbacks)
