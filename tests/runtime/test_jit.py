import ctypes
import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from lampwork.codegen.builder import Module, constant
from lampwork.codegen.target import host_target, named_target
from lampwork.runtime.native import jit
from lampwork.runtime.native.library import library_text


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAMPWORK_CACHE_DIR", str(tmp_path))


def applied_to(number, function="sin"):
    module = Module()
    with module.define("value", "double", exported=True) as f:
        f.leave(f.call(function, "double", f.variable(constant("double", number)).get()))
    return module.text()


def evaluate(text):
    code = jit.load_code(text)
    return ctypes.CFUNCTYPE(ctypes.c_double)(code.address("value"))()


def test_code_calls_libm_from_many_threads():
    with ThreadPoolExecutor(4) as threads:
        values = list(threads.map(evaluate, map(applied_to, range(12))))
    assert values == [math.sin(number) for number in range(12)]


@pytest.mark.linux
def test_code_is_unloaded_with_its_object():
    def is_executable(address):
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "x" in line.split()[1]]
        return any(int(start, 16) <= address < int(end, 16) for start, end in spans)

    code = jit.load_code(applied_to(1))
    address = code.address("value")
    assert is_executable(address)
    del code
    assert not is_executable(address)


def test_the_second_load_does_not_compile(monkeypatch):
    first = evaluate(applied_to(1))
    monkeypatch.delattr(jit, "object_code")
    assert evaluate(applied_to(1)) == first


@pytest.mark.parametrize(
    "text",
    [
        "define nonsense",
        "define i64 @value() {\n %a = add i64 %a, 1\n ret i64 %a\n}",
        applied_to(1, "no_such_function_anywhere"),
    ],
)
def test_bad_text_raises(text):
    with pytest.raises(RuntimeError):
        jit.load_code(text)
    assert evaluate(applied_to(0)) == 0


@pytest.mark.parametrize("name", ["x86-64-v3", "aarch64"])
def test_a_missing_instruction_raises(name):
    with pytest.raises(RuntimeError, match=r"has no llvm\.x86\.avx512"):
        jit.object_code(applied_to(1, "llvm.x86.avx512.rcp14.sd"), named_target(name))


def test_variables_become_registers():
    assert "alloca double" not in jit.optimised_ir(applied_to(1), host_target())


def test_the_support_library_compiles_for_aarch64():
    target = named_target("aarch64")
    assert "isb" in jit.assembly(library_text(target), target)


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fork_while_another_thread_compiles():
    with ThreadPoolExecutor(1) as thread:
        thread.map(evaluate, map(applied_to, range(30)))
        if (child := os.fork()) == 0:
            right = False
            try:
                signal.alarm(30)
                right = evaluate(applied_to(99)) == math.sin(99)
            finally:
                os._exit(not right)
    assert os.waitpid(child, 0)[1] == 0


def test_numpy_calls_need_no_torch_and_results_outlive_the_modules():
    script = """
import builtins, sys
import numpy as np
from native_programs import DType, Host, add_vectors
from lampwork.runtime.native.binding import TensorParameter
x = np.ones(2, np.float32)
builtins.kept = add_vectors(TensorParameter(Host.NUMPY, DType.FLOAT32, 1)).bound()(x, x)[1]
print(kept, "torch" in sys.modules)
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output == "[2. 2.] False\n"
