"""Single operations on awkward tensors, judged by the specialiser's types and errors alone.

No code is generated, so this reaches a rare layout or a rare mix of faults far sooner than whole
programs do.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from random import Random

import torch
from compiled_calls import define
from conformance.verdicts import Kind, Verdict
from fuzz import vocabulary
from fuzz.arguments import DTYPES, draw_calls
from fuzz.programs import EXPRESSIONS, GLOBALS, Writer
from fuzz.reference import Bounded, Rounding, Unjudged

import lampwork as lw
from lampwork.errors import NotNative
from lampwork.hosts.torch.values import to_torch
from lampwork.ir.expr import as_expr
from lampwork.ir.fragment import Fragment
from lampwork.ir.hints import is_guardable
from lampwork.ops.symbolic.layout import typical
from lampwork.passes.specialising import specialise
from lampwork.runtime.guards.queries import Inputs
from lampwork.runtime.guards.symbols import History

OPERATIONS_A_SEED = 100
SIZES = (0, 1, 1, 1, 2, 2, 3, 3, 3, 4)
RESHAPINGS = vocabulary.templates("{x}.unsqueeze({d}); {x}.transpose({d}, {e}); {x}[..., :1]")
READS, WRITES = (
    list(dict.fromkeys(t for group in groups for t in group if not re.search(r"{[cl]}|bump", t)))
    for groups in (EXPRESSIONS, [vocabulary.UPDATES])
)
TEMPLATES = [*READS, *WRITES]
VARIABLE = re.compile(r"\b(?:[xyznf]|v\d+)\b")


class EverythingVaries(History):
    def varies(self, key, value):
        return True


@dataclass(frozen=True)
class Operation:
    text: str
    args: list
    is_symbolic: bool

    def __repr__(self):
        return f"{self.text}, {'symbolic' * self.is_symbolic} on {[*map(_layout, self.args)]}"


def _layout(x):
    return (x.dtype, [*x.shape], x.stride(), x.storage_offset()) if torch.is_tensor(x) else x


@torch.no_grad()
def write_program(random: Random):
    """Earlier results are the arguments, so they have odd strides and share memory."""
    call = draw_calls(random, DTYPES)[0]
    sizes = {letter: random.choice(SIZES) for letter in call.sizes}
    writer = Writer(random, replace(call, sizes=sizes), False, DTYPES)
    for number in range(4):
        writer.values[f"v{100 + number}"] = _shuffled(random, writer.values["xyzx"[number]].dtype)
    for _ in range(8):
        group = random.choice((vocabulary.VIEWS, RESHAPINGS, random.choice(EXPRESSIONS)))
        writer.bind(writer.attempt(group, accept=lambda x: x.dim() < 5))
    return [_operation(random, writer) for _ in range(OPERATIONS_A_SEED)]


def _shuffled(random, dtype):
    rank = random.randint(1, 4)
    whole = torch.ones([random.choice((1, 3, 3, 2)) for _ in range(rank)], dtype=dtype)
    return whole.permute(random.sample(range(rank), rank))


def _operation(random, writer):
    """Some work on the result of another, whose strides are then ours and not eager's."""
    x = random.choice(writer.named(torch.Tensor))
    first = random.random() < 0.15 and writer.attempt(READS, x=x)
    writer.values["t"] = first[1] if first else None
    template = random.choices(TEMPLATES, [len(template) for template in TEMPLATES])[0]
    text = writer.fill(template, "t" if first else x)
    del writer.values["t"]
    text = f"{text}; return {'t' if first else x}" if template in WRITES else f"return {text}"
    text = f"t = {first[0]}; {text}" if first else text
    names = list(dict.fromkeys(VARIABLE.findall(text)))
    text = VARIABLE.sub(lambda match: f"a{names.index(match[0])}", text)
    args = [writer.values[name] for name in names]
    if args and torch.is_tensor(args[0]) and random.random() < 0.3:  # The dims may not suit it.
        args[0] = writer.values[random.choice(writer.named(torch.Tensor))]
    return Operation(text, args, random.random() < 0.5)


@lru_cache(1 << 14)
def _functions(text, count):
    function = define([f"def f({', '.join(f'a{n}' for n in range(count))}):", f"    {text}"])
    function.__globals__.update(GLOBALS)
    return function, Fragment.of(lw.script(function).graph)


def _described(dtype, shape, strides):
    steps = [step for size, step in zip(shape, strides, strict=True) if size > 1]
    return dtype, list(shape), steps if 0 not in shape else None


def _possible(operation, fragment):
    """What the compiled code might do. A result of sizes that data decide is None."""
    inputs = Inputs(
        EverythingVaries() if operation.is_symbolic else History(), None, operation.args
    )
    for outcome in specialise(fragment, inputs.start(operation.args), inputs, False).outcomes:
        if outcome.failure:
            yield outcome.failure.error
            continue
        (x,) = outcome.value
        if all(is_guardable(as_expr(n)) for n in (*x.shape, *x.strides)):
            yield _described(to_torch(x.dtype), *([*map(typical, s)] for s in (x.shape, x.strides)))
        else:
            yield None


def _difference(operation):
    function, fragment = _functions(operation.text, len(operation.args))
    try:
        possible = list(_possible(operation, fragment))
    except NotNative:
        return ""
    try:
        with Bounded():
            result = function(*operation.args)
        want = _described(result.dtype, result.shape, result.stride())
    except Unjudged:
        return ""
    except Exception as error:
        want = type(error)
    if want in possible or None in possible:
        return ""
    try:
        with suppress(Exception), Rounding():
            function(*operation.args)
    except Unjudged:
        return ""
    return f"{operation}: {possible}, but eager has {want}"


@torch.no_grad()
def judge(operations, way=None, is_backward=False) -> Verdict:
    """Nothing is run, so it is the same for every way in."""
    found = "\n".join(filter(None, map(_difference, operations)))
    return Verdict(Kind.WRONG if found else Kind.NATIVE, found)
