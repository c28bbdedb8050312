"""Compiles one expression into a loop over arrays, with nothing but the scalar emitter."""

import ctypes
from unittest import mock

import numpy as np

from lampwork.codegen.builder import I64, PTR, VOID, Function, Module, vector
from lampwork.codegen.scalar import emit_operation, memory_type, register_type
from lampwork.codegen.target import host_target, named_target
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Var, post_order
from lampwork.runtime.native import jit

RUNNABLE = {"host": host_target()}
if host_target().is_x86:
    RUNNABLE["x86-64"] = named_target("x86-64")
if host_target().vector_bytes == 64:
    RUNNABLE["x86-64-v3"] = named_target("x86-64-v3")


def loop_text(x, variables, target, lanes):
    module = Module()
    function = Function(module, "run", VOID, [I64, *[PTR] * (1 + len(variables))], exported=True)
    count, output, *inputs = function.parameters
    with function.loop(0, count, lanes) as index:
        values = {}
        for variable, pointer in zip(variables, inputs, strict=True):
            stored, held = memory_type(variable.dtype), register_type(variable.dtype)
            value = function.load(vector(stored, lanes), function.offset(pointer, index, stored))
            values[variable] = function.convert("trunc", value, vector(held, lanes))
        for node in post_order([x]):
            if node not in values:
                value = emit_operation(function, target, node, [values[arg] for arg in node.args])
                values[node] = function.splat(value, lanes)
        stored = memory_type(x.dtype)
        value = function.convert("zext", values[x], vector(stored, lanes))
        function.store(value, function.offset(output, index, stored))
    function.leave()
    module.add(function)
    return module.text()


def compile_loop(x, variables, target, lanes):
    with mock.patch.object(jit, "host_target", lambda: target):
        code = jit.load_code(loop_text(x, variables, target, lanes))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (1 + len(variables)))

    def run(*arrays):
        count = len(arrays[0])
        padded = [
            np.concatenate([array, np.zeros(-count % lanes, array.dtype)]) for array in arrays
        ]
        output = np.empty(len(padded[0]), np.int64 if x.dtype is DType.INDEX else x.dtype.numpy)
        signature(code.address("run"))(count, *(a.ctypes.data for a in (output, *padded)))
        return output[:count]

    return run


def evaluate(build, *arrays, target, lanes=8):
    variables = [Var("x", DType.from_numpy(array.dtype)) for array in arrays]
    return compile_loop(build(*variables), variables, target, lanes)(*arrays)
