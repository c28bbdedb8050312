"""An archive's classes and functions. Each file is parsed, never run, when first needed."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from lampwork.errors import CompileError, Source
from lampwork.formats import classes
from lampwork.formats.classes import ArchiveClass, ArchiveModule
from lampwork.formats.torchscript import restated
from lampwork.formats.torchscript.annotations import needs_conversion
from lampwork.formats.torchscript.container import NEWEST_VERSION
from lampwork.formats.torchscript.dialect import (
    Archive,
    Definitions,
    lower_definition,
    lower_entry,
)
from lampwork.formats.torchscript.syntax import KEYWORD_SUFFIX, parse
from lampwork.frontend.lowering.builder import Builder
from lampwork.frontend.lowering.compiler import Text
from lampwork.frontend.lowering.function import Default, Function
from lampwork.frontend.lowering.result_types import annotated_type
from lampwork.frontend.lowering.statements import finish
from lampwork.frontend.lowering.syntax import parameters_of, signature_of
from lampwork.ir.graph import Graph, Value
from lampwork.ir.types import Type

_NAME_LISTS = ("__parameters__", "__buffers__", "__forward_pre_hooks__", "__forward_hooks__")


class Code(Definitions):
    def __init__(
        self, name: str, version: int, texts: Mapping[str, str], is_trusted: bool = False
    ) -> None:
        """`texts` are by the qualified names of their modules, and `name` is the archive's."""
        self.version, self.is_trusted = version, is_trusted
        self.constants, self.adopted = (), {}
        self._name, self._texts = name, texts
        self._parsed: dict[str, tuple[dict[str, ast.stmt], Text | None]] = {}
        self._found: dict[str, type | Function] = {}
        self._annotations: dict[Function, list[ast.expr | None]] = {}

    def adopt_weights(self, root: ArchiveModule) -> ArchiveModule:
        """`torch.jit.freeze` leaves one module, with its weights among the constants. As its
        attributes they are its own, to be packed or given a lower precision."""
        if not any(isinstance(value, ArchiveModule) for value in vars(root).values()):
            weights = (n for n, x in enumerate(self.constants) if getattr(x, "ndim", 0) > 1)
            self.adopted = {(type(root), n): f"CONSTANTS_c{n}" for n in weights}
            vars(root).update({name: self.constants[n] for (_, n), name in self.adopted.items()})
        return root

    def find_class(self, name: str) -> type:
        if not isinstance(found := self.find(name), type):
            raise CompileError(f"cannot load {self._name}: it does not define the class {name}")
        return found

    def find(self, name: str) -> type | Function | None:
        module, _, short = name.rpartition(".")
        if module in restated.MODULES and self is not library():
            return library().find(name)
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

    def functions(self) -> Iterator[Function]:
        """All that it defines, methods included."""
        for module in self._texts.keys() - restated.MODULES.keys():
            for name in self._parse(module)[0]:
                found = self.find(f"{module}.{name}")
                if isinstance(found, Function):
                    yield found
                yield from getattr(found, "__methods__", {}).values()

    def exchanges_objects(self, function: Function) -> bool:
        """Whether it takes or gives instances of its own classes, other than named tuples."""
        nodes = (
            node for syntax in self._annotations[function] if syntax for node in ast.walk(syntax)
        )
        named = (self.named_class(node) for node in nodes if isinstance(node, ast.Attribute))
        return any(cls and not issubclass(cls, tuple) for cls in named)

    def _parse(self, module: str) -> tuple[dict[str, ast.stmt], Text | None]:
        if module not in self._parsed:
            source = self._texts[module].replace("\r", " ")
            file = f"{self._name}/code/{module.replace('.', '/')}.py"
            try:
                body = parse(source)
            except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
                where = Source(file, getattr(error, "lineno", None) or 1)
                raise CompileError(f"the archive's code cannot be parsed: {error}", where) from None
            named = {n.name: n for n in body if isinstance(n, ast.FunctionDef | ast.ClassDef)}
            text = None if module in restated.MODULES else Text(file, source.split("\n"))
            self._parsed[module] = dict(named), text
        return self._parsed[module]

    def _function(
        self, definition: ast.FunctionDef, text: Text | None, cls: type[ArchiveClass] | None
    ) -> Function:
        def build(graph: Graph) -> None:
            lower_definition(Archive(self).compiler(graph, text), definition, cls)

        def build_entry(graph: Graph) -> None:
            lower_entry(Archive(self).compiler(graph, text), definition, body)

        def default(syntax: ast.expr, builder: Builder, _: Sequence[Value]) -> Value:
            compiler = Archive(self).compiler(graph := Graph(definition.name), text)
            finish(compiler, [ast.copy_location(ast.Return(syntax), syntax)])
            return builder.inline(graph)

        signature = signature_of(definition, lambda syntax: Default(partial(default, syntax)))
        body: Function = Function(definition.name, signature, build)
        annotations = [parameter.annotation for parameter in parameters_of(definition)]
        self._annotations[body] = [*annotations[bool(cls) :], definition.returns]
        if any(map(needs_conversion, annotations[bool(cls) :])):
            body.entry = Function(definition.name, signature, build_entry)
        return body

    def _class(self, module: str, definition: ast.ClassDef, text: Text | None) -> type:
        types: dict[str, Type] = {}
        constants: dict[str, object] = {}
        lists: dict[str, tuple[str, ...]] = {}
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


@cache
def library() -> Code:
    """The functions and classes of `restated`, which every archive shares."""
    return Code(restated.MODULE, NEWEST_VERSION, restated.MODULES, is_trusted=True)


def _literal(syntax: ast.expr) -> Any:
    """A class's constants are for readers only: its code has them written in."""
    try:
        return ast.literal_eval(syntax)
    except (ValueError, TypeError):
        return None
