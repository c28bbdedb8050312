"""The Python dialect: names, attributes and calls as CPython would resolve them."""

from __future__ import annotations

import ast
import builtins
import inspect
import re
import typing
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType

import torch

from lampwork.frontend.constants import is_definition, is_identified
from lampwork.frontend.lowering import scopes
from lampwork.frontend.lowering.builder import UNKNOWN, Keywords
from lampwork.frontend.lowering.expressions import Text
from lampwork.frontend.lowering.function import Function
from lampwork.frontend.lowering.result_types import annotated_type, name_of, without_none
from lampwork.frontend.python import members, prelude, prelude_attention
from lampwork.frontend.python.calls import call_known, call_python, compiled_form
from lampwork.frontend.python.laziness import settle_laziness
from lampwork.frontend.python.lists import ListIdioms
from lampwork.frontend.python.names import Scope
from lampwork.frontend.python.source import Globals, home_of
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, BOOL, FLOAT, STR, TENSOR
from lampwork.ops.builtins.objects import SPELLED_AS_ATTRIBUTE, Bound

# These refuse to run when scripted, for reasons that are TorchScript's alone.
_EAGER_ONLY = (torch.nn.functional.triplet_margin_with_distance_loss,)
_TYPE_COMMENT = re.compile(r"#\s*type:\s*(\(.*\))\s*->")


def compile_function(
    graph: Graph,
    python: FunctionType,
    compiled: Function,
    definition: scopes.Definition,
    text: Text | None,
    grad_mode: bool | None,
) -> None:
    compiler = PythonCompiler(graph, text, Scope(python, compiled, Globals(python.__globals__)))
    is_torchs = home_of(python).startswith(("torch.", "lampwork."))
    settle_laziness(definition, partial(_free_value, python, _bound_names(definition)), is_torchs)
    body = scopes.body_of(definition)
    if grad_mode is not None:
        manager = ast.Constant(torch.enable_grad if grad_mode else torch.no_grad)
        wrapped = ast.With([ast.withitem(ast.Call(manager, [], []))], body)
        body = [ast.fix_missing_locations(ast.copy_location(wrapped, definition))]
    # These change the meaning of the whole function, wherever they stand.
    if any(
        isinstance(node, ast.Yield | ast.YieldFrom | ast.Global) for node in scopes.own_nodes(body)
    ):
        compiler.defers_refusals = False
    compiler.lower_definition(definition, body)
    if is_torchs and "handle_torch_function" in python.__code__.co_names:
        graph.overridable = python


def _bound_names(definition: scopes.Definition) -> set[str]:
    inner = (node for node in ast.walk(definition) if isinstance(node, scopes.Definition))
    return {name for node in inner for name in scopes.local_names(node)}


def _free_value(python: FunctionType, bound: set[str], node: ast.expr) -> object:
    """What a name from outside the function stands for, or an attribute of a Python module."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name) if name not in (*bound, *python.__code__.co_freevars):
            return python.__globals__.get(name, getattr(builtins, name, None))
        case ast.Attribute(owner, name):
            module = _free_value(python, bound, owner)
            return getattr(module, name, None) if inspect.ismodule(module) else None
    return None


class PythonCompiler(ListIdioms):
    def nested_compiler(self, graph: Graph) -> PythonCompiler:
        return PythonCompiler(graph, self.text, self.scope)

    def add_parameters(self, definition: scopes.Definition) -> None:
        parameters = scopes.parameters_of(definition)
        comments = self._type_comment(definition)[::-1]
        declared = dict(zip(parameters[::-1], comments, strict=False))
        is_method = self._class_name() and definition.args.args[:1] and not self.is_nested
        for position, parameter in enumerate(parameters):
            annotation = parameter.annotation or declared.get(parameter)
            is_variadic = parameter in (definition.args.vararg, definition.args.kwarg)
            is_receiver = position == 0 and (parameter.arg in ("self", "cls") or is_method)
            type = annotated_type(annotation) if annotation or is_receiver else TENSOR
            value = self.graph.add_input(ANY if is_variadic else type, parameter.arg)
            # A flag is often given an int or None, and a float a tensor.
            self.write(
                parameter.arg,
                value if annotation and type not in (BOOL, FLOAT) else self.guess(value),
            )

    def _type_comment(self, definition: scopes.Definition) -> Sequence[ast.expr]:
        if self.text is None or isinstance(definition, ast.Lambda):
            return []
        header = "".join(self.text.lines[definition.lineno - 1 : definition.body[0].lineno - 1])
        found = _TYPE_COMMENT.search(header)
        try:
            parsed = ast.parse(f"{found[1]} -> None", mode="func_type") if found else None
        except SyntaxError:
            return []
        return parsed.argtypes if parsed else []

    def _class_name(self) -> str:
        owner = [*self.scope.python.__code__.co_qualname.split(".")[-2:-1], ""][0]
        return "" if owner == "<locals>" else owner

    def _mangled(self, name: str) -> str:
        is_private = name.startswith("__") and not name.endswith("__") and self._class_name()
        return f"_{self._class_name().lstrip('_')}{name}" if is_private else name

    def tensor_operator(self, kind: str, args: Sequence[Value], named: Keywords) -> Value:
        type = members.operator_type(self, kind, args, named)
        return self.emit(kind, *args, named=named, type=type)

    # Attributes

    def attribute(self, node: ast.Attribute) -> Value:
        return self.member(*self._owner_and_name(node))

    def member(self, owner: Value, name: str) -> Value:
        name = self._mangled(name)
        known = self.known(owner)
        if is_identified(known):
            return self.static_member(known, name)
        if name in members.TENSOR_ATTRIBUTES:
            is_recoverable = name in SPELLED_AS_ATTRIBUTE.values() and _seems_tensor(owner)
            if is_recoverable or self.is_sure(owner, TENSOR):
                result = members.tensor_attribute(self, owner, name)
                return self.guess(result) if name == "data" and owner in self.guesses else result
        return self.get_attribute(owner, name)

    def set_member(self, owner: Value, name: str, value: Value) -> None:
        self.node(Kind.SET_ATTR, owner, value, name=self._mangled(name))

    def _may_be_tensor(self, value: Value) -> bool:
        if value.type != ANY:
            return _seems_tensor(value)
        node = value.node
        is_call = node.kind == Kind.CALL_METHOD and not node.attributes["name"].startswith("__g")
        return is_call or (node.kind.startswith("aten::") and node.kind != "aten::__getitem__")

    def subscript(self, container: Value, syntax: ast.expr) -> Value:
        generic = self.known(container)
        if not is_definition(generic):
            return super().subscript(container, syntax)
        index = self.expression(syntax)
        key = [self.known(item) for item in self.known_items(index) or [index]]
        if UNKNOWN in key:
            return call_python(self, generic.__class__.__getitem__, [container, index])
        return self.constant(generic[tuple(key) if len(key) > 1 else key[0]])

    # Calls

    def call(self, node: ast.Call) -> Value:
        if not isinstance(node.func, ast.Attribute):
            return self._call_value(self.expression(node.func), node)
        if node.func.attr == "wait" and self.callee_of(node.func.value) is torch.jit.fork:
            return self.expression(node.func.value)
        receiver, name = self._owner_and_name(node.func)
        if is_identified(self.known(receiver)):
            with self.at(node.func):
                callee = self.member(receiver, name)
            return self._call_value(callee, node)
        args, named = self._arguments(node)
        if isinstance(args, Value) or isinstance(named, Value):
            return self._apply(self.bound_method(receiver, name), args, named)
        return self._call_method(receiver, name, args, named)

    def method_call(self, receiver: Value, name: str) -> Value:
        if is_identified(self.known(receiver)):
            return self.call_method(self.member(receiver, name), "__call__")
        return self._call_method(receiver, name, [], {})

    def _call_method(
        self, receiver: Value, name: str, args: Sequence[Value], named: Keywords
    ) -> Value:
        if name in members.CONTAINER_METHODS.get(name_of(receiver.type), ()) and "key" not in named:
            return members.container_method(self, receiver, name, args, named)
        if name == "modules" and home_of(self.scope.python) == "torch.nn.modules.transformer":
            return call_known(self, prelude_attention.descendants, [receiver])
        if name == "wait" and not args and not named:
            return call_known(self, prelude.waited, [receiver, self.constant("wait")])
        if self.is_sure(receiver, TENSOR) and name.isidentifier():
            if not hasattr(torch.Tensor, name):
                self.refuse(f"unknown operator: a tensor has no method `{name}`", "Check its name.")
            if not members.is_operator_method(name):
                method = getattr(torch.Tensor, name)
                if isinstance(method, FunctionType) or name == "new_tensor":
                    return call_known(self, method, [receiver, *args], named)
        elif name in ("split", "values", "sort", "count") and not _is_count(args, named):
            return self.call_method(receiver, name, *args, named=named)
        # A graph does not tell `.size()` from `.shape`, which matters for what is no tensor.
        may_be = _seems_tensor if f"aten::{name}" in SPELLED_AS_ATTRIBUTE else self._may_be_tensor
        if may_be(receiver) and members.is_operator_method(name):
            return members.tensor_method(self, receiver, name, args, named)
        return self.call_method(receiver, name, *args, named=named)

    def _call_value(self, callee: Value, node: ast.Call) -> Value:
        known = self.known(callee)
        if special := self._special_form(known, node):
            return special
        args, named = self._arguments(node)
        if isinstance(args, Value) or isinstance(named, Value):
            if isinstance(known, FunctionType) and not home_of(known).startswith("torch"):
                compiled_form(known)
            return self._apply(callee, args, named)
        if known is not UNKNOWN:
            return call_known(self, known, args, named)
        if callee.node.kind == Kind.NAMED_TUPLE:
            cls, *captured = callee.node.inputs
            if issubclass(self.known(cls), Bound) and self.known(cls).how == "closure":
                closure: Function = self.known(cls).detail
                return closure.call(self, args, named, captured)
        return self.call_method(callee, "__call__", *args, named=named)

    def _special_form(self, callee: object, node: ast.Call) -> Value | None:
        """Calls that depend on how their arguments are written."""
        match node.args:
            case [annotation, value] if callee is torch.jit.annotate or callee is typing.cast:
                return self.annotate(self.expression(value), annotated_type(annotation))
            case [ast.GeneratorExp(generators=[_]) as items] if callee is any or callee is all:
                return self.search(items, stop_at=callee is any)
            case [ast.GeneratorExp() | ast.ListComp() as items] if callee is list:
                return self.expression(items)
            case [ast.GeneratorExp() as items, *rest] if callee is next and len(rest) < 2:
                return self.first_of(items, *rest)
            case [ast.GeneratorExp() as items, *rest] if callee is sum and len(rest) < 2:
                return None if node.keywords else self.total(items, *rest)
            case [] if callee is torch.jit.is_scripting and self._is_eager_only():
                return self.false
            case _ if callee is super:
                self.refuse("`super()` must be followed by the name of a member")
            case _ if any(callee is reflective for reflective in (locals, globals, eval, exec)):
                self.refuse("compiled code has no variables that Python could look at")
        return None

    def _is_eager_only(self) -> bool:
        python = self.scope.python
        return home_of(python) == "torch.nn.utils.parametrize" or python in _EAGER_ONLY

    def _owner_and_name(self, node: ast.Attribute) -> tuple[Value, str]:
        """`super().name` is a member of `self`, whose name says where in its bases to look."""
        name = self._mangled(node.attr)
        if not isinstance(node.value, ast.Call) or self.callee_of(node.value) is not super:
            return self.expression(node.value), name
        if len(node.value.args) == 2:
            cls, receiver = map(self.expression, node.value.args)
        else:
            cls, receiver = self.outer_name("__class__"), self.name(self.graph.inputs[0].name)
        if not isinstance(self.known(cls), type):
            self.refuse("the first argument of `super` must name a class")
        return receiver, members.super_prefix(self.known(cls)) + name

    def _arguments(self, node: ast.Call) -> tuple[Sequence[Value] | Value, Keywords | Value]:
        """Each of the two is one value where `*` or `**` leaves its length open."""
        args = self.spread(node.args)
        pairs = [(keyword.arg, self.expression(keyword.value)) for keyword in node.keywords]
        if all(name for name, _ in pairs):
            return args, {name: value for name, value in pairs if name}
        merged = self.dict([], [])
        for name, value in pairs:
            more = self.keyword_dict({name: value}) if name else value
            merged = self.emit(Kind.MERGE_KEYWORDS, merged, more)
        return args, merged

    def _apply(
        self, callee: Value, args: Sequence[Value] | Value, named: Keywords | Value
    ) -> Value:
        args = args if isinstance(args, Value) else self.tuple(args)
        named = named if isinstance(named, Value) else self.keyword_dict(named)
        return self.call_method(self.emit(Kind.APPLY, callee, args, named), "__call__")

    # Statements

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Raise(ast.expr() as error):
                self._raise(error)
            case ast.Assert(test, message):
                fail = partial(self._raise_class, AssertionError, [message] if message else [])
                self.branch(self.condition(test), lambda: None, fail)
            case ast.Delete(targets):
                for target in targets:
                    self._delete(target)
            case ast.Import(aliases):
                for alias in aliases:
                    name = alias.name if alias.asname else alias.name.partition(".")[0]
                    self.imported(alias.name)
                    self.write(alias.asname or name, self.constant(self.imported(name)))
            case ast.ImportFrom(module, aliases, level):
                found = self.imported("." * level + (module or ""))
                for alias in aliases:
                    self.write(alias.asname or alias.name, self.static_member(found, alias.name))
            case _:
                super().statement(node)

    def _delete(self, target: ast.expr) -> None:
        match target:
            case ast.Name(name):
                self.name(name)
                if name in self.cells:
                    self.operator("aten::Delete", self.cells[name], self.constant(0))
                self.forget(name)
            case ast.Subscript(container, index):
                self.operator("aten::Delete", self.expression(container), self.expression(index))
            case _:
                self.unsupported(target)

    def _raise(self, error: ast.expr) -> None:
        call = error if isinstance(error, ast.Call) else ast.Call(error, [], [])
        cls = self.known(self.expression(call.func))
        takes_message = isinstance(cls, type) and not inspect.isfunction(
            inspect.getattr_static(cls, "__init__")
        )
        if takes_message and issubclass(cls, BaseException) and len(call.args) <= 1:
            self._raise_class(cls, call.args)
        else:
            call_python(self, _raise, [self.expression(error)])
            self.leave_by_error()

    def _raise_class(self, cls: type, args: Sequence[ast.expr]) -> None:
        message = self.expression(args[0]) if args else self.constant("")
        if not self.is_sure(message, STR):
            message = self.operator("aten::str", message)
        name = f"builtins.{cls.__name__}" if cls.__module__ == "builtins" else cls
        self.node(Kind.RAISE, message, self.constant(name))
        self.leave_by_error()

    def enter(self, manager: ast.expr) -> tuple[Value, Callable[[], object]]:
        mode = None
        match manager, self.callee_of(manager):
            case ast.Call(args=[]), torch.no_grad | torch.enable_grad as callee:
                mode = self.constant(callee is torch.enable_grad)
            case ast.Call(args=[flag]), torch.set_grad_enabled:
                mode = self.condition(flag)
        if mode is None:
            return self.enter_object(self.expression(manager))
        previous = self.operator("aten::is_grad_enabled")
        self.operator("aten::set_grad_enabled", mode)
        return self.constant(None), partial(self.operator, "aten::set_grad_enabled", previous)


def _seems_tensor(value: Value) -> bool:
    return without_none(value.type) == TENSOR


def _is_count(args: Sequence[Value], named: Keywords) -> bool:
    """Whether the arguments are a tensor method's, where a str, list or dict has one so named."""
    return "dim" in named or (bool(args) and name_of(args[0].type) in ("int", "List"))


def _raise(error: BaseException) -> None:
    raise error
