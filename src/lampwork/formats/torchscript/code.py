"""An archive's classes and functions. Each file is parsed, never run, when first needed."""

from __future__ import annotations

import ast
import keyword
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from lampwork.errors import CompileError, Source
from lampwork.formats import classes
from lampwork.formats.torchscript import restated
from lampwork.formats.torchscript.container import Container
from lampwork.formats.torchscript.dialect import (
    KEYWORD_SUFFIX,
    Archive,
    Definitions,
    lower_definition,
)
from lampwork.frontend.lowering.builder import Builder
from lampwork.frontend.lowering.compiler import Text
from lampwork.frontend.lowering.function import Default, Function
from lampwork.frontend.lowering.result_types import annotated_type
from lampwork.frontend.lowering.statements import finish
from lampwork.frontend.lowering.syntax import signature_of
from lampwork.ir.graph import Graph, Value
from lampwork.ir.types import Type

LARGEST_CODE = 32 << 20

_STRING = r'"(?:\\.|[^"\\\n])*+"?'
_KEYWORDS = "|".join(keyword.kwlist)
_KEYWORD_AS_NAME = re.compile(rf"{_STRING}|(\.(?:{_KEYWORDS})\b|^  (?:{_KEYWORDS})(?= : ))", re.M)
_NAME_LISTS = ("__parameters__", "__buffers__", "__forward_pre_hooks__", "__forward_hooks__")


class Code(Definitions):
    def __init__(self, container: Container) -> None:
        self.version = container.version
        self.constants = ()
        self._name = container.name
        self._texts: dict[str, str] = {}
        self._parsed: dict[str, tuple[dict[str, ast.stmt], Text | None]] = {}
        self._found: dict[str, type | Function] = {}
        room = LARGEST_CODE
        for member in container.names():
            if member.startswith("code/") and member.endswith(".py"):
                data = container.read(member)
                if (room := room - len(data)) < 0:
                    raise container.refusal(f"its code is over the limit of {LARGEST_CODE} bytes")
                self._texts[member[5:-3].replace("/", ".")] = data.decode(errors="replace")
        self._texts |= restated.MODULES

    def find_class(self, name: str) -> type:
        if not isinstance(found := self.find(name), type):
            raise CompileError(f"cannot load {self._name}: it does not define the class {name}")
        return found

    def find(self, name: str) -> type | Function | None:
        module, _, short = name.rpartition(".")
        if name not in self._found and module in self._texts:
            definitions, text = self._parse(module)
            match definitions.get(short):
                case ast.FunctionDef() as definition:
                    self._found[name] = self._function(definition, text, None)
                case ast.ClassDef() as definition:
                    try:
                        self._found[name] = self._class(module, definition, text)
                    except (ValueError, TypeError) as error:
                        raise CompileError(f"cannot load {self._name}: {error}") from None
        return self._found.get(name)

    def _parse(self, module: str) -> tuple[dict[str, ast.stmt], Text | None]:
        if module not in self._parsed:
            source = self._texts[module].replace("\r", " ")
            file = f"{self._name}/code/{module.replace('.', '/')}.py"
            valid = _KEYWORD_AS_NAME.sub(lambda m: m[0] + KEYWORD_SUFFIX * bool(m[1]), source)
            try:
                body = ast.parse(valid).body
            except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
                where = Source(file, getattr(error, "lineno", None) or 1)
                raise CompileError(f"the archive's code cannot be parsed: {error}", where) from None
            named = {n.name: n for n in body if isinstance(n, ast.FunctionDef | ast.ClassDef)}
            text = None if module in restated.MODULES else Text(file, source.split("\n"))
            self._parsed[module] = dict(named), text
        return self._parsed[module]

    def _function(self, definition: ast.FunctionDef, text: Text | None, cls: Any) -> Function:
        def build(graph: Graph) -> None:
            lower_definition(Archive(self).compiler(graph, text), definition, cls)

        def default(syntax: ast.expr, builder: Builder, _: Sequence[Value]) -> Value:
            compiler = Archive(self).compiler(graph := Graph(definition.name), text)
            finish(compiler, [ast.copy_location(ast.Return(syntax), syntax)])
            return builder.inline(graph)

        signature = signature_of(definition, lambda syntax: Default(partial(default, syntax)))
        return Function(definition.name, signature, build)

    def _class(self, module: str, definition: ast.ClassDef, text: Text | None) -> Any:
        types: dict[str, Type] = {}
        constants: dict[str, Any] = {}
        lists: dict[str, Any] = {}
        for statement in definition.body:
            match statement:
                case ast.Assign([ast.Name(name)], value) if name in _NAME_LISTS:
                    lists[name] = tuple(map(str, _literal(value)))
                case ast.Assign([ast.Name(name)], value):
                    constants[name] = _literal(value)
                case ast.AnnAssign(ast.Name(name), annotation, value):
                    types[name := name.removesuffix(KEYWORD_SUFFIX)] = annotated_type(annotation)
                    if value:
                        constants[name] = _literal(value)
        match definition.bases:
            case [ast.Name("Enum")]:
                return classes.enum_class(definition.name, module, constants)
            case [ast.Name("NamedTuple")]:
                defaults = [constants[name] for name in types if name in constants]
                return classes.record_class(definition.name, module, list(types), defaults)
        is_module = [getattr(base, "id", "") for base in definition.bases] == ["Module"]
        facts = {"__types__": types, "__constants__": constants, **lists}
        cls = classes.object_class(definition.name, module, (), is_module, facts)
        methods = (node for node in definition.body if isinstance(node, ast.FunctionDef))
        cls.__methods__ = {method.name: self._function(method, text, cls) for method in methods}
        classes.check_hooks(cls)
        return cls


def _literal(syntax: ast.expr) -> Any:
    """A class's constants are for readers only: its code has them written in."""
    try:
        return ast.literal_eval(syntax)
    except (ValueError, TypeError):
        return None
