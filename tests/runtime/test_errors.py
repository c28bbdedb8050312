"""An error has eager's type, says what went wrong, and shows the user's line."""

import subprocess
import sys

import pytest
import torch
from compiled_calls import agree

import lampwork as lw


def mismatched(x: torch.Tensor, n: int):
    return x + x[:n]


def mismatched_by_data(x: torch.Tensor, n: int):
    return x + x[x < n]


def out_of_range(x: torch.Tensor, n: int):
    return x[n + 2]


def out_of_range_by_data(x: torch.Tensor, n: int):
    return x[x * n]


def tensor_by_zero(x: torch.Tensor, n: int):
    return x // (x - n)


def int_by_zero(x: torch.Tensor, n: int):
    return x * (6 // (n - 3))


CASES = [
    (mismatched, RuntimeError, "[5] and [3]", "return x + x[:n]"),
    (mismatched_by_data, RuntimeError, "[5] and [3]", "return x + x[x < n]"),
    (out_of_range, IndexError, "index 5", "return x[n + 2]"),
    (out_of_range_by_data, IndexError, "out of range", "return x[x * n]"),
    (tensor_by_zero, RuntimeError, "zero", "return x // (x - n)"),
    (int_by_zero, ZeroDivisionError, "zero", "return x * (6 // (n - 3))"),
]


@pytest.mark.parametrize(("function", "error", "cause", "line"), CASES)
def test_errors_at_run_time(function, error, cause, line):
    x = torch.arange(5)
    compiled = agree(function, [x, 3], [x, 1], [x[1:], -9], [x, 3])
    for args in ((x, 3), (x.numpy(), 3)):
        with pytest.raises(error) as caught:
            compiled(*args)
        text = str(caught.value)
        assert cause in text and line in text
        assert f"{__file__}:{function.__code__.co_firstlineno + 1}" in text


def special(x: torch.Tensor, n: int):
    return torch.special.airy_ai(x)


WITHOUT_TORCH = """
import sys

class NoTorch:
    def find_spec(self, name, path, target=None):
        if name == "torch":
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, NoTorch())
import numpy as np
import lampwork as lw

for path in sys.argv[1:]:
    try:
        lw.load(path)(np.arange(5), 3)
    except Exception as error:
        print(type(error).__name__, error)
    print("=====")
"""


def test_errors_without_torch(tmp_path):
    cases = [*CASES, (special, lw.CompileError, "airy_ai", "airy_ai(x)")]
    paths = [tmp_path / f"{function.__name__}.pt" for function, *_ in cases]
    for path, (function, *_) in zip(paths, cases, strict=True):
        torch.jit.script(function).save(str(path))
    command = [sys.executable, "-c", WITHOUT_TORCH, *paths]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for text, (function, error, cause, _) in zip(output.split("=====\n")[:-1], cases, strict=True):
        assert text.startswith(error.__name__) and cause in text
        assert f"{function.__name__}.pt" in text and ", in forward" in text


def test_an_unknown_operator():
    def f(x):
        return x.frobnicate()

    with pytest.raises((lw.CompileError, AttributeError), match="frobnicate") as caught:
        lw.script(f)(torch.ones(2))
    assert "return x.frobnicate()" in str(caught.value)


def test_unsupported_syntax():
    def f(x):
        yield x

    with pytest.raises(lw.CompileError, match="yield x"):
        lw.script(f)


def test_what_came_before_an_error_has_happened():
    class Counting(torch.nn.Module):
        calls = 0

        def forward(self, x, places):
            for place in places:
                self.calls += 1
                x[place] += 1
            return x

    module, x = Counting(), torch.zeros(3)
    with pytest.raises(IndexError):
        lw.script(module)(x, torch.tensor([0, 2, 0, 1, 2, 0, 7, 1]))
    assert (module.calls, x.tolist()) == (7, [3, 1, 2])
    assert x._version > 0


def test_an_inference_tensor_is_written_only_in_inference_mode():
    def f(x, writes):
        if writes:
            x.add_(1)

    compiled, yes = lw.script(f), torch.tensor(True)
    compiled(torch.ones(3), yes)
    with torch.inference_mode():
        x = torch.ones(3)
        compiled(x, yes)
    compiled(x, ~yes)
    assert x.tolist() == [2] * 3
    with pytest.raises(RuntimeError, match="inference tensor"):
        compiled(x, yes)


def test_a_broadcast_whose_count_would_overflow():
    def f(x, n: int):
        return (x.expand(n, 1) + x.expand(1, n)).numel()

    compiled = agree(f, [torch.ones(1), 2], [torch.ones(1), 3])
    with pytest.raises(RuntimeError, match="too large"):
        compiled(torch.ones(1), 1 << 32)


def fibonacci(n: int):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@pytest.mark.slow
def test_recursion_that_branches_is_soon_left_to_the_interpreter():
    agree(fibonacci, [8])
    agree(fibonacci, [13], native=False)
