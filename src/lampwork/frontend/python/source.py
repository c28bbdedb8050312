"""Finds a Python function's syntax tree and its variables, and keeps one `Function` for each."""

from __future__ import annotations

import ast
import copy
import inspect
import linecache
import site
import sys
import sysconfig
import warnings
from collections.abc import Sequence
from enum import Enum, auto
from functools import cache, lru_cache, partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from lampwork.errors import CompileError, Source
from lampwork.frontend.constants import is_closure, is_definition, is_immutable
from lampwork.frontend.lowering.builder import Builder
from lampwork.frontend.lowering.compiler import Text
from lampwork.frontend.lowering.function import Default, Function
from lampwork.frontend.lowering.syntax import Definition
from lampwork.hosts.torch.constants import constant_form
from lampwork.hosts.torch.internals import TENSOR_PROGRAMS
from lampwork.ir.graph import Graph, Value
from lampwork.system.weak_cache import WeakCache

_PRELUDES = tuple(
    f"lampwork.frontend.python.prelude{topic}"
    for topic in (
        "",
        "_attention",
        "_autocast",
        "_control",
        "_distributions",
        "_masked",
        "_modules",
    )
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Origin(Enum):
    """Code is compiled alike wherever it is from, unless it is the runtime's."""

    USER = auto()
    LIBRARY = auto()  # Installed, or with a version. Its classes' other methods stay Python's.
    RUNTIME = auto()  # Always called, and never compiled.


def origin_of(module: str | None) -> Origin:
    module = module or ""
    package = module.partition(".")[0]
    if package == "torch":
        compiled = module.startswith(TENSOR_PROGRAMS) and module != "torch.nn.modules.module"
        return Origin.LIBRARY if compiled else Origin.RUNTIME
    if module in _PRELUDES:
        return Origin.LIBRARY
    top = sys.modules.get(package)
    file = getattr(top, "__file__", None) or _STANDARD_LIBRARY
    is_standard = package in sys.stdlib_module_names and file.startswith(_STANDARD_LIBRARY)
    if is_standard or package in ("numpy", "lampwork"):
        return Origin.RUNTIME
    has_version = hasattr(top, "__path__") and hasattr(top, "__version__")
    return Origin.LIBRARY if has_version or _is_installed(package, file) else Origin.USER


@cache
def _is_installed(package: str, file: str) -> bool:
    """Whether an installer has left a record of this file, in whichever folder it put it."""
    if file.startswith((*site.getsitepackages(), site.getusersitepackages())):
        return True  # A system's own packages may have no records.
    path = Path(file)
    folder = (
        path.parents[1] if path.stem == "__init__" and path.parent.name == package else path.parent
    )
    line = f"\n{path.relative_to(folder).as_posix()},"
    records = (record.read_text("utf-8", "replace") for record in folder.glob("*.dist-info/RECORD"))
    return any(line in f"\n{record}" for record in records)


def is_torchs(function: FunctionType) -> bool:
    """Whether it is torch's own code, or a restatement of that."""
    return home_of(function).startswith(("torch.", "lampwork."))


def home_of(function: FunctionType) -> str:
    """The module that holds its code, whatever `functools.wraps` has said."""
    return str(function.__globals__.get("__name__", ""))


class Globals:
    """A module's variables as attributes, so that reading one is an ordinary guarded read."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.__dict__ = variables

    def __repr__(self) -> str:
        return f"<globals of {self.__dict__.get('__name__')}>"


_globals: WeakValueDictionary[int, Globals] = WeakValueDictionary()


def globals_of(variables: dict[str, object]) -> Globals:
    """One for each module, so that what several functions assume of it is tested once."""
    return _globals.setdefault(id(variables), Globals(variables))


def fixed_or_read(builder: Builder, value: object) -> Value:
    """A constant if nothing can change `value`, and otherwise a read of it at each call."""
    if is_immutable(value) or is_definition(value):
        return builder.constant(constant_form(value))
    return builder.get_attribute(builder.constant(SimpleNamespace(value=value)), "value")


def with_defaults(signature: inspect.Signature) -> inspect.Signature:
    """The signature with each default value as a `Default`."""

    def emit(value: object, builder: Builder, _: Sequence[Value]) -> Value:
        return fixed_or_read(builder, value)

    parameters = [
        p if p.default is p.empty else p.replace(default=Default(partial(emit, p.default)))
        for p in signature.parameters.values()
    ]
    return signature.replace(parameters=parameters)


def new_function(function: FunctionType, is_entry: bool = False) -> Function:
    from lampwork.frontend.python.dialect import compile_function

    inner, grad_mode = _without_grad_decorator(function)
    # A twin does not keep alive the key that the result is cached under, nor has it a decorator's
    # idea of its signature.
    parts = inner.__code__, inner.__globals__, inner.__name__, inner.__defaults__, inner.__closure__
    twin = FunctionType(*parts)
    twin.__kwdefaults__ = inner.__kwdefaults__
    signature = with_defaults(inspect.signature(twin))
    inner = inner if is_torchs(inner) else twin

    def build(graph: Graph) -> None:
        definition, text = _parse(inner)
        located = None if home_of(inner) in _PRELUDES else text
        compile_function(graph, inner, result, definition, located, grad_mode, is_entry)

    result = Function(inner.__name__, signature, build)
    result.origin = function.__code__
    return result


_functions: WeakKeyDictionary[FunctionType, Function] = WeakKeyDictionary()
_closures: WeakCache[Function] = WeakCache()


def function_of(function: FunctionType) -> Function:
    """Reloading a module in a notebook puts new code in its old functions."""
    if is_closure(function) and not is_torchs(function):
        return _closures.get((ref(function), function.__code__), partial(new_function, function))
    compiled = _functions.get(function)
    if compiled is None or compiled.origin is not function.__code__:
        compiled = _functions[function] = new_function(function)
    return compiled


def function_origin(function: FunctionType) -> Origin:
    if function.__code__.co_name == "decorate_autocast":  # It is only a `with` round a call.
        return Origin.LIBRARY
    return origin_of(home_of(_without_grad_decorator(function)[0]))


def _without_grad_decorator(function: FunctionType) -> tuple[FunctionType, bool | None]:
    """What `@torch.no_grad()` or `@torch.enable_grad()` was put on, and the mode that it sets."""
    if function.__code__.co_name == "decorate_context":
        cells = inspect.getclosurevars(function).nonlocals
        manager = type(getattr(cells.get("ctx_factory"), "__self__", None)).__name__
        if manager in ("no_grad", "enable_grad") and isinstance(cells.get("func"), FunctionType):
            return cells["func"], manager == "enable_grad"
    return function, None


def _parse(function: FunctionType) -> tuple[Definition, Text]:
    code = function.__code__
    # `inspect.findsource` may search all loaded modules, which takes 20 ms with torch's.
    linecache.checkcache(code.co_filename)
    lines, first = linecache.getlines(code.co_filename, function.__globals__), code.co_firstlineno
    try:
        if first > len(lines):
            raise OSError
        _refuse_if_edited(function, lines)
        if code.co_name == "<lambda>":
            return _find_lambda(code, lines), Text(code.co_filename, lines)
        lines = inspect.getblock(lines[first - 1 :])
        # Indented code is put in a block, since removing its indentation would move its columns.
        indented = lines[0][0].isspace()
        lines = ["if True:\n"] * indented + lines
        (definition,) = ast.parse("".join(lines)).body
    except (OSError, SyntaxError, ValueError):
        raise CompileError(
            f"the source of `{code.co_name}` cannot be read",
            Source(code.co_filename, code.co_firstlineno),
            "Define it in a file, or mark it with @torch.jit.ignore.",
        ) from None
    definition = definition.body[0] if isinstance(definition, ast.If) else definition
    text = Text(code.co_filename, lines, first - 1 - indented)
    if not isinstance(definition, ast.FunctionDef):
        where = Source(code.co_filename, first, code.co_name, lines[indented].rstrip())
        raise CompileError("only a plain `def` can be compiled", where)
    return definition, text


def _refuse_if_edited(function: FunctionType, lines: Sequence[str]) -> None:
    """The file must still say what Python runs. An import hook may rightly make them differ."""
    code, names = function.__code__, function.__globals__
    is_plain = type(names.get("__loader__")) is SourceFileLoader
    is_at_home = is_plain and names.get("__file__") == code.co_filename
    if is_at_home and not is_torchs(function) and code not in _code_objects("".join(lines)):
        raise CompileError(
            f"the file that defines `{code.co_name}` has changed since it was imported",
            Source(code.co_filename, code.co_firstlineno),
            "Reload the module, or start Python again.",
        )


@lru_cache(64)
def _code_objects(source: str) -> list[CodeType]:
    with warnings.catch_warnings(action="ignore"):  # Importing it has given them already.
        found = [compile(source, "<source>", "exec", dont_inherit=True)]
    for code in found:
        found += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return found


def _find_lambda(code: CodeType, lines: Sequence[str]) -> ast.Lambda:
    """The innermost lambda on the code's first line whose body covers all its instructions."""
    spans = [
        ((line or 0, column or 0), (end_line or 0, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column
    ]

    def covered(node: ast.Lambda) -> tuple[int, int]:
        body = node.body
        start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return sum(start <= first and last <= end for first, last in spans), node.col_offset

    found = (node for node in _lambdas("".join(lines)) if node.lineno == code.co_firstlineno)
    return copy.deepcopy(max(found, key=covered))  # Lowering rewrites it.


@lru_cache(16)
def _lambdas(source: str) -> list[ast.Lambda]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Lambda)]
