"""Runs the cases in `files/*.loops`, each file through the pass that it is named after.

A case starts at `# CASE: what it shows`. It has `# CHECK` lines or says `# UNCHANGED`, and may name
its processor by `# CPU:`. It is interpreted before and after the pass, and then lowered the rest
of the way and run as native code. All three must agree.
"""

import re
from pathlib import Path

import numpy as np
import pytest
from loops.interpreter import Interpreter, storage_type

from lampwork.codegen.entry_point import generate
from lampwork.codegen.target import host_target, named_target
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Var
from lampwork.ir.expr.buffers import Buffer, Origin
from lampwork.ir.loops.parser import parse_program
from lampwork.ir.loops.printer import print_program
from lampwork.ir.loops.program import buffers_read, buffers_written, constants_read, walk
from lampwork.loops.pipeline import run_passes
from lampwork.runtime.native.binding import Host, ScalarParameter, TensorParameter, bind
from lampwork.runtime.native.jit import load_code
from lampwork.testing import FileCheck

FILES = sorted((Path(__file__).parent / "files").glob("*.loops"))
DOCUMENT = (Path(__file__).parents[2] / "docs" / "loop-ir.md").read_text()
USUAL_CPU = "x86-64-v3"


@pytest.fixture
def vector_width():
    """Each case names its own processor."""


def cases():
    for file in FILES:
        for part in file.read_text().split("# CASE: ")[1:]:
            title, text = part.split("\n", 1)
            yield pytest.param(file.stem, text, id=f"{file.stem}: {title}")


def started(program):
    """An interpreter with each variable's hint, and in each input numbers that its name decides."""
    inputs = [x for x in program.parameters if isinstance(x, Buffer)]
    numbers = [*program.parameters, *(n for x in inputs for n in (*x.shape, *x.strides))]
    interpreter = Interpreter({x: x.hint for x in numbers if isinstance(x, Var)}, {})
    read = [b for s in walk([*program.preparation, *program.body]) for b in buffers_read(s)]
    prepared = {b for kernel in program.preparation for b in buffers_written(kernel)}
    for buffer in (
        *inputs,
        *(b for b in read if b.origin is Origin.CONSTANT and b not in prepared),
    ):
        random = np.random.default_rng(list(buffer.name.encode()))
        values = random.integers(0, 4, interpreter.scalar(buffer.size))
        if buffer.dtype.is_floating:  # Quarters, whose sums and products are exact.
            values = (random.integers(-4, 5, len(values)) / 4).astype(np.float32)
        if buffer.dtype is DType.BFLOAT16:
            values = values.view(np.uint32) >> 16
        interpreter.memory[buffer] = values.astype(storage_type(buffer.dtype))
    for a, b in program.overlapping:
        interpreter.memory[b] = interpreter.memory[a]
    return interpreter, [interpreter.memory[x] for x in inputs]


def interpreted(program):
    """The exit's code and results, and then the arguments as they are left."""
    interpreter, inputs = started(program)
    return [*interpreter.run(program), *inputs]


def run_natively(program):
    prepared, _ = started(program)
    prepared.run(program)
    interpreter, inputs = started(program)
    parameters, args = [], []
    for x in program.parameters:
        if isinstance(x, Var):
            parameters.append(ScalarParameter(x.dtype))
            args.append(x.hint)
        else:
            parameters.append(TensorParameter(Host.NUMPY, x.dtype, len(x.shape), True))
            flat = interpreter.memory[x].view(x.dtype.numpy)
            args.append(interpreter.view(flat, x.shape, x.strides))
    constants = [prepared.memory[x] for x in constants_read(program)]
    generated = generate(program, host_target())
    code = load_code(generated.text, quick=True)
    call = bind(code, parameters, constants, generated.result_words, False, Host.NUMPY)
    return [*call(*args), *inputs]


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert not np.isnan(b).any()
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("name", "text"), list(cases()))
def test_case(name, text):
    cpu = re.search(r"# CPU: (\S+)", text)
    passes = named_target(cpu[1] if cpu else USUAL_CPU).loop_passes
    position = [each.name for each in passes].index(name)
    program = parse_program(text)
    before, expected = print_program(program), interpreted(program)
    run_passes(program, [passes[position]], checks=True)
    after = print_program(program)
    assert (after == before) == ("# UNCHANGED" in text), after
    if after != before:
        FileCheck().run(text, after)
    # From here on it is the text that is tested, so nothing may be missing from it.
    program = parse_program(after)
    assert print_program(program) == after
    assert_same(interpreted(program), expected)
    run_passes(program, passes[position + 1 :], checks=True)
    assert_same(run_natively(program), expected)


def test_every_pass_has_a_file_and_a_row_in_the_docs():
    names = [each.name for each in host_target().loop_passes]
    assert sorted(names) == [file.stem for file in FILES]
    table = DOCUMENT.partition("\n## The passes")[2].partition("\n#")[0]
    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == names
    for file in FILES:
        assert "# UNCHANGED" in file.read_text() or "# CHECK-NOT" in file.read_text()


def test_the_documented_example_is_what_the_passes_give():
    written, *stages = re.findall(r"```text\n(program\n.*?)```", DOCUMENT, re.DOTALL)
    program, texts = parse_program(written), []
    for each in named_target(USUAL_CPU).loop_passes:
        run_passes(program, [each])
        texts.append(print_program(program))
    assert stages and all(stage in texts for stage in stages)
