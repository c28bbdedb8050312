"""Links an exported model into this process, and calls it as its header says to."""

import ctypes
import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

RAISED, NOT_COVERED, OUT_OF_MEMORY, INVALID_ARGUMENT, BUFFER_TOO_SMALL = range(1, 6)

_TYPES = {"float": np.float32, "double": np.float64, "uint16_t": np.uint16, "bool": np.bool_}
_PARAMETER = re.compile(
    r"(const )?(\w+) (?:/\*.*\*/ )?(\**)\w+(?:, (const )?int64_t \w+\[(\d+)\])?"
)


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {missing}")


def silero_archive():
    if (spec := importlib.util.find_spec("silero_vad")) is None:
        pytest.skip("silero-vad is not installed")
    return Path(spec.origin).parent / "data/silero_vad.jit"


class Failed(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


class Linked:
    def __init__(self, exported, folder, name="model"):
        self.header, self.name, self.gaps = exported.header, name, exported.gaps
        (folder / f"{name}.o").write_bytes(exported.object)
        link = ["cc", "-shared", f"{name}.o", "-o", f"{name}.so"]
        if sys.platform == "linux":  # Other systems need no library, and allow no missing symbol.
            link += ["-z", "defs", "-lm", "-lpthread"]
        subprocess.run(link, cwd=folder, check=True)
        self.library = ctypes.CDLL(str(folder / f"{name}.so"))

    def function(self, name, result=ctypes.c_int):
        function = self.library[f"{self.name}_{name}"]
        function.restype = result
        return function

    def __call__(self):
        return Instance(self)


class Instance:
    def __init__(self, linked):
        self.linked = linked
        self.handle = ctypes.c_void_p(linked.function("create", ctypes.c_void_p)())

    def __del__(self):
        self.linked.function("destroy", None)(self.handle)

    def check(self, code):
        if code:
            raise Failed(code, self.linked.function("error", ctypes.c_char_p)(self.handle).decode())

    def set_threads(self, count):
        self.check(self.linked.function("set_threads")(self.handle, ctypes.c_int64(count)))

    def __getattr__(self, method):
        return lambda *args: self.call(method, args)

    def call(self, method, args):
        """The results are views of the instance's own memory."""
        declared = re.search(
            rf"int {self.linked.name}_{method}\(\n(.*?)\);", self.linked.header, re.S
        )
        passed, outputs = [], []
        for position, line in enumerate(declared[1].split(",\n")[1:]):
            _, type, stars, _, rank = _PARAMETER.fullmatch(line.strip()).groups()
            dtype = np.dtype(_TYPES.get(type) or type.removesuffix("_t"))
            element = np.ctypeslib.as_ctypes_type(dtype)
            if position >= len(args):
                place = (ctypes.POINTER(element) if stars == "**" else element)()
                sizes = (ctypes.c_int64 * int(rank or 0))()
                passed += [ctypes.byref(place), sizes][: 2 if rank else 1]
                outputs.append((place, sizes, dtype))
            elif stars:
                array = np.asarray(args[position])
                assert array.flags.c_contiguous and (array.dtype, array.ndim) == (
                    dtype,
                    int(rank or 0),
                )
                passed += [array.ctypes.data_as(ctypes.c_void_p), array.ctypes.shape][
                    : 2 if rank else 1
                ]
            else:
                passed.append(element(args[position]))
        self.check(self.linked.function(method)(self.handle, *passed))
        results = [_result(*output) for output in outputs]
        return results[0] if len(results) == 1 else tuple(results) or None


def _result(place, sizes, dtype):
    if hasattr(place, "value"):
        return place.value
    if 0 in sizes:
        return np.empty(tuple(sizes), dtype)
    return np.ctypeslib.as_array(place, (int(np.prod(sizes)),)).reshape(tuple(sizes))
