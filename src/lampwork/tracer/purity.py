"""Whose code a trace watches, and which of the rest it may call.

Python code of the program and of its libraries is watched as it runs. Code written in C cannot be,
and that of Python, NumPy and torch themselves is not. Such code must be known to compute from its
arguments alone. Anything else may read the clock, a file or a seed, and so cannot be traced.
"""

from __future__ import annotations

import re
from enum import Enum, auto
from functools import cache
from types import FunctionType, ModuleType

from lampwork.frontend.python.source import Origin, home_of, origin_of

_PURE_MODULES = frozenset(
    {
        "abc", "annotationlib", "argparse", "array", "ast", "base64", "bisect", "builtins", "cmath",
        "collections", "contextlib", "contextvars", "copy", "copyreg", "dataclasses", "decimal",
        "enum", "fractions", "frozen_importlib", "functools", "future__", "gc", "hashlib", "heapq",
        "importlib", "inspect", "itertools", "json", "keyword", "logging", "math", "numbers",
        "operator", "pprint", "re", "reprlib", "sre", "statistics", "string", "struct", "sys",
        "textwrap", "thread", "traceback", "types", "typing", "unicodedata", "warnings", "weakref",
        "weakrefset", "lampwork", "numpy", "ml_dtypes", "torch",
    }
)  # fmt: skip
# The exceptions, by package and name.
_PURE_NAMES = frozenset({"os.getenv", "os._Environ", "threading.Lock", "threading.RLock"})
_IMPURE_NAMES = frozenset(
    {
        "builtins.__import__", "builtins.breakpoint",
        "builtins.globals", "builtins.input", "thread.get_ident",
        "thread.start_new_thread", "numpy.fromfile", "numpy.memmap", "numpy.datetime64",
        "torch.Generator", "torch.from_file", "torch.load", "torch.save",
    }
)  # fmt: skip
_IMPURE_PARTS = ("numpy.random", "numpy.lib._npyio", "numpy.lib.npyio", "torch.random")
_TORCH_SETTER = re.compile(r"_?(set_(?!grad_enabled|printoptions)|use_|manual_seed|seed$)")
_TORCH_GETTER = re.compile(r"_?(is|get|are)_|.*_enabled$")
# These say whether a compiler is at work, which is not so in any call that a trace stands for.
_ABOUT_COMPILERS = re.compile(r".*(compiling|scripting|tracing|exporting|onnx|fx_)")

# Torch's own modes, which would see a tracer's numbers and miss its graph.
_TRANSFORMS = (
    "torch._functorch.apis", "torch._functorch.vmap", "torch._functorch.eager_transforms",
    "torch._functorch.functional_call", "torch._higher_order_ops.", "torch.nn.utils.stateless",
    "torch.autograd.forward_ad", "torch.autograd.functional",
)  # fmt: skip
_FOR_PEOPLE = ("logging", "warnings", "_py_warnings", "traceback", "linecache")
_PROFILER = "torch.autograd.profiler"


class Author(Enum):
    PROGRAM = auto()  # Its variables are part of the graph, and of a saved file.
    LIBRARY = auto()  # Its variables are assumed to stay as they are.
    PLATFORM = auto()  # It is judged by rule, and not watched.


@cache
def author_of(module: str) -> Author:
    authors = {Origin.RUNTIME: Author.PLATFORM, Origin.LIBRARY: Author.LIBRARY}
    return authors.get(origin_of(module), Author.PROGRAM)


def module_of(definition: object) -> str:
    """The name of the module that defines a function or a class, or of a module itself."""
    if isinstance(definition, ModuleType):
        return definition.__name__
    if type(definition) is FunctionType:
        return home_of(definition)
    owner = getattr(definition, "__objclass__", definition)
    return getattr(owner, "__module__", None) or type(definition).__module__


def is_written_in_python(cls: type) -> bool:
    """Whether its instances have no state but their attributes."""
    return _maker(cls) is object


def _maker(cls: type) -> type:
    """The class written in C that lays out its instances."""
    makers = (base for base in cls.__mro__ if "__new__" in vars(base))
    return next(base for base in makers if not isinstance(vars(base)["__new__"], staticmethod))


def is_pure(definition: object) -> bool:
    """Whether a trace sees all that a call of this function or class depends on and does."""
    module, name = module_of(definition), getattr(definition, "__name__", "")
    if author_of(module) is not Author.PLATFORM:
        if isinstance(definition, type):
            maker = _maker(definition)
            return author_of(module_of(maker)) is Author.PLATFORM and is_pure(maker)
        return isinstance(definition, FunctionType | ModuleType)
    package = _package(module)
    if isinstance(definition, type) and issubclass(definition, BaseException):
        return True
    if f"{package}.{name}" in _IMPURE_NAMES or module.startswith(_IMPURE_PARTS):
        return False
    if package == "torch":
        return not _TORCH_SETTER.match(name) or hasattr(definition, "__objclass__")
    return package in _PURE_MODULES or f"{package}.{name}" in _PURE_NAMES


def reads_torch_setting(function: object) -> bool:
    """Whether it is named as those are that tell of torch's settings, such as the default dtype."""
    name = getattr(function, "__name__", "")
    is_getter = _TORCH_GETTER.match(name) and not _ABOUT_COMPILERS.match(name)
    return bool(is_getter) and _package(module_of(function)) == "torch"


@cache
def is_transform(module: str) -> bool:
    return module.startswith(_TRANSFORMS)


@cache
def is_for_people(module: str) -> bool:
    """Whether all that it does is to write messages, which a trace leaves out."""
    return module.partition(".")[0] in _FOR_PEOPLE or module == _PROFILER


def _package(module: str) -> str:
    return module.partition(".")[0].lstrip("_")
