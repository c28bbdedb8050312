"""A function's stack frame is bounded, and touches each of its pages in turn."""

import re

import pytest
import torch

import lampwork as lw
from lampwork.codegen.builder import I64, PTR, VOID, Module
from lampwork.codegen.target import named_target
from lampwork.ir.loops.program import MOST_KERNEL_ROW_BYTES
from lampwork.runtime.native.jit import assembly


def frames(compiled, x):
    """Roughly the bytes that each function keeps on the stack, the entry point's last."""
    functions = lw.explain(compiled, x).llvm.split("\ndefine ")
    sizes = (re.findall(r"= alloca (?:\[(\d+) x i8\])?", text) for text in functions)
    return [sum(int(size or 8) for size in own) for own in sizes]


def mixture(x):
    parts = [(x * k).exp() for k in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6)]
    return sum(p / p.sum(-1, keepdim=True) for p in parts)


@pytest.mark.slow
def test_cached_rows_of_any_length_fit():
    torch.manual_seed(0)
    compiled = lw.script(mixture)
    for length in (8000, 100, 2730, 2731):
        x = torch.randn(5, length)
        torch.testing.assert_close(compiled(x), mixture(x))
        assert MOST_KERNEL_ROW_BYTES // 2 < max(frames(compiled, x)) < MOST_KERNEL_ROW_BYTES + 4096


@pytest.mark.slow
def test_the_entry_point_does_not_grow_with_the_program():
    def frame(steps):
        def chain(x):
            for _ in range(steps):
                x = (x.cumsum(1) / 1000).flip(0)
            return x

        compiled = lw.trace(chain, (torch.ones(300, 400),))
        for x in (torch.ones(300, 400), torch.ones(310, 420)):
            torch.testing.assert_close(compiled(x), chain(x))
        return frames(compiled, x)[-1]

    assert frame(24) <= frame(12) + 8


@pytest.mark.parametrize(
    ("cpu", "probe"), [("x86-64", r"subq\s+\$4096, %rsp"), ("aarch64", r"str\s+xzr, \[sp\]")]
)
def test_a_large_frame_is_probed(cpu, probe):
    module = Module()
    with module.define("large", VOID, exported=True) as f:
        f.call("use", VOID, f.stack(40_000))
        f.leave()
    assert re.search(probe, assembly(module.text(), named_target(cpu)))


def test_a_large_frame_is_made_before_any_register_is_live():
    module = Module()
    with module.define("large", VOID, PTR, exported=True) as f:
        with f.when(f.compare("slt", size := f.load(I64, f.parameters[0]), 2)):
            f.leave()
        f.call("use", VOID, f.stack(40_000), size)
        f.leave()
    text = assembly(module.text(), named_target("x86-64"))
    assert text.index("$4096, %rsp") < text.index("(%rdi)")
