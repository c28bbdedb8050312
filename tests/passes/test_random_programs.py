"""No pass changes what a random program with views, mutation and control flow does."""

import random
import runpy

import pytest
import torch
from graph_checks import assert_same_behaviour, interpreted

import lampwork as lw

EXPRESSIONS = """
{a} + {b}; {a} * {b}; {a} - {b}; {a} * 2; {a} + 1; {a} * 1; {a} + 0; {a} - 0; {a} / 1; {a} * 0.5
{a}.relu(); {a}.sin(); -(-{a}); {a}.clone(); {a}.detach(); {a}.contiguous(); {a}.t(); {a}[{k}]
{a}[:2]; {a}.view({a}.shape); {a}.reshape(3, 3); {a}.expand(3, 3); {a}.view(-1); {a}.float()
{a}.type_as({b}); {a}.to(torch.int64); {a}.sum(0); torch.mm({a}, {b}) + {c}; {a} // {b}
torch.cat([{a}, {b}]).tanh()[:3]; torch.cat([{a}, {b}], 0) * 2; torch.ones(3, 3); {a}[n]
torch.rand(3, 3); items[{k}]; items[-1]; ({a}, {b})[1]; {a} if flag else {b}; {a} + len(items)
{a} * {b}.size(0); torch.stack(items).sum(0); doubled({a}); bumped({a}); {a} > 0
F.relu({a}); F.relu({a}, inplace=True); F.relu({a}, flag); {a}.sum() * 1; {a} * (6 // n)
"""
STATEMENTS = """
{a}.add_(1); {a}.mul_({b}); {a}.add_({b}.clone()); {a}.zero_(); {a}.fill_(2); {a}.relu_()
{a}.mul_(0.5); {a}[{k}] = 3; {a}[0].neg_(); {a} += 2; items.append({a}); items[0] = {a}
items = [{a}, {b}]; same = same + ({a} is {b}); {a}, {b} = {b}, {a}; {a}.copy_({b} * 2)
items.insert({k}, {a}); {a}.unsqueeze_(0)
"""
PRELUDE = """import torch
import torch.nn.functional as F

def doubled(x):
    return x * 2

def bumped(x):
    return x.add_(1)

def program(x, y, n: int, flag: bool):
    same = 0
    a = x * 2
    b = y + 1
    c = torch.ones(3, 3)
    items = [x + 3]
"""
NAMES = "aaabbbccxy"


def choices(table):
    return [entry for line in table.strip().splitlines() for entry in line.split("; ")]


def write_block(rng, indent, recent):
    lines = []
    for _ in range(rng.randint(2, 7) if len(indent) == 4 else rng.randint(1, 3)):
        fields = {"k": rng.randint(0, 1), **{name: rng.choice(NAMES) for name in "abc"}}
        roll = rng.random()
        if roll < 0.15 and len(indent) < 12:
            header = rng.choice(
                ["if flag:", "if n > 1:", "for _ in range(n):", "for _ in range(2):"]
            )
            lines += [indent + header, *write_block(rng, indent + "    ", recent)]
            if header.startswith("if") and rng.random() < 0.5:
                lines += [indent + "else:", *write_block(rng, indent + "    ", recent)]
        elif roll < 0.45:
            lines.append(indent + rng.choice(choices(STATEMENTS)).format(**fields))
        else:
            repeats = recent and rng.random() < 0.25
            recent.append(rng.choice(recent if repeats else choices(EXPRESSIONS)).format(**fields))
            lines.append(f"{indent}{rng.choice('abc')} = {recent[-1]}")
    return lines


def write_program(rng):
    results = ["a", "b", "c", "items", "a + 1", "b * c", "c.sum()", "torch.cat(items)"]
    returned = ", ".join(["same", *rng.sample(results, rng.randint(1, 3))])
    return PRELUDE + "\n".join([*write_block(rng, "    ", []), f"    return {returned}\n"])


def argument_maker(rng):
    dtypes = rng.choices([torch.float32, torch.float64, torch.int64], [6, 1, 2], k=2)
    relation = rng.choice(["apart", "apart", "transposed", "same", "row"])

    def make(n, flag):
        values = torch.tensor([[1.5, -0.0, 3], [-2, 0, 4], [2, -1, 5]])
        x, y = values.to(dtypes[0], copy=True), (values.flip(0) + 2).to(dtypes[1])
        return [x, {"apart": y, "transposed": y.t(), "same": x, "row": x[1]}[relation], n, flag]

    return make


def load_program(seed, folder):
    rng = random.Random(seed)
    path = folder / f"program_{seed}.py"
    path.write_text(write_program(rng))
    return rng, runpy.run_path(str(path))["program"], argument_maker(rng)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100))
def test_no_pass_changes_a_result(seed, tmp_path):
    rng, program, make = load_program(seed, tmp_path)
    graph = lw.script(program).graph
    if seed % 4:
        lw.passes.annotate_input_shapes(graph, make(0, False))
    if seed % 4 == 1:
        lw.passes.make_shapes_symbolic(graph, [3])
    names = list(lw.passes.PASSES)
    for name in [*rng.sample(names, len(names)), *rng.sample(names, 4)]:
        before = str(graph)
        changed = lw.run_pass(name, graph)
        assert changed == (str(graph) != before), name
        for scalars in [(0, False), (2, True), (1, False)] if changed else []:
            print(f"{name} on\n{before}")
            assert_same_behaviour(program, interpreted(graph), lambda s=scalars: make(*s))
    assert str(lw.parse_ir(str(graph))) == str(graph)
