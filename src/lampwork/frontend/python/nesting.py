"""Python's inner scopes: comprehensions, lambdas and nested functions."""

from __future__ import annotations

import ast
from abc import abstractmethod
from functools import partial
from inspect import Signature

from lampwork.frontend.lowering import scopes
from lampwork.frontend.lowering.builder import UNKNOWN
from lampwork.frontend.lowering.expressions import Text
from lampwork.frontend.lowering.function import Default, Function, captured_at
from lampwork.frontend.lowering.statements import Statements
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY
from lampwork.ops.builtins.objects import new_bound_class

Comprehension = ast.ListComp | ast.GeneratorExp | ast.DictComp


class Nesting(Statements):
    def __init__(self, graph: Graph, text: Text | None) -> None:
        super().__init__(graph, text)
        self.is_nested = False
        self._locals: set[str] = set()
        self._as_loops: dict[ast.AST, ast.stmt] = {}

    @abstractmethod
    def outer_name(self, name: str) -> Value:
        """A name that no function being compiled binds."""

    @abstractmethod
    def add_parameters(self, definition: scopes.Definition) -> None: ...

    @abstractmethod
    def nested_compiler(self, graph: Graph) -> Nesting: ...

    def lower_definition(self, definition: scopes.Definition, body: list[ast.stmt]) -> None:
        self._locals = scopes.local_names(definition)
        if recursive := scopes.recursive_closure(definition):
            with self.at(recursive):
                self.refuse("a nested function cannot be recursive", "Define it outside.")
        with self.at(definition):
            for name in sorted(scopes.shared_names(definition)):
                self.cells[name] = self.list([])
            self.add_parameters(definition)
            self.finish(body)

    def _is_local(self, name: str) -> bool:
        return name in self.variables or name in self.cells or name in self._locals

    def name(self, name: str) -> Value:
        if name in self._locals and name not in self.variables and name not in self.cells:
            return self.raise_unbound(name)
        return self.read(name) if self._is_local(name) else self.outer_name(name)

    def raise_unbound(self, name: str) -> Value:
        if name in self._locals:
            return super().raise_unbound(name)
        return self.raise_error(
            f"cannot access free variable '{name}', which has no value", NameError
        )

    def lower_expression(self, node: ast.expr) -> Value:
        match node:
            case ast.NamedExpr(target, value):
                self.assign(target, result := self.expression(value))
                return result
            case ast.Lambda():
                return self._closure(node)
            case ast.ListComp(item) | ast.GeneratorExp(item):
                append = ast.Call(ast.Attribute(_result_of(node), "append"), [item], [])
                return self._comprehension(node, self.list([]), ast.Expr(append))
            case ast.DictComp(key, item):
                entry = ast.Dict([key], [item])  # An assignment would evaluate the key last.
                update = ast.Call(ast.Attribute(_result_of(node), "update"), [entry], [])
                return self._comprehension(node, self.dict([], []), ast.Expr(update))
        return super().lower_expression(node)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.FunctionDef(name, decorator_list=decorators):
                value = self._closure(node)
                for decorator in reversed(decorators):
                    value = self.call_method(self.expression(decorator), "__call__", value)
                self.write(name, value)
            case ast.Nonlocal(names):
                if not all(name in self.cells for name in names):
                    self.refuse("`nonlocal` cannot reach outside the compiled function")
            case _:
                super().statement(node)

    def search(self, node: ast.GeneratorExp, stop_at: bool) -> Value:
        """`any` or `all` of a generator, which stops at the first item that settles it."""
        settle = ast.Assign([_result_of(node, ast.Store())], ast.Constant(stop_at))
        test = node.elt if stop_at else ast.UnaryOp(ast.Not(), node.elt)
        step = ast.If(test, [settle, ast.Break()], [])
        return self._comprehension(node, self.constant(not stop_at), step)

    def total(self, node: ast.GeneratorExp, start: ast.expr | None = None) -> Value:
        running = ast.BinOp(_result_of(node), ast.Add(), node.elt)
        step = ast.Assign([_result_of(node, ast.Store())], running)
        return self._comprehension(
            node, self.expression(start) if start else self.constant(0), step
        )

    def first_of(self, node: ast.GeneratorExp, default: ast.expr | None = None) -> Value:
        """`next` of a generator expression."""
        settle = ast.Assign([_result_of(node, ast.Store())], node.elt)
        step = ast.If(ast.Constant(True), [settle, ast.Break()], [])
        if default:
            return self._comprehension(node, self.expression(default), step)
        exhausted = ast.Raise(ast.Constant(StopIteration))  # type: ignore[arg-type]
        return self._comprehension(node, self.uninitialized(), step, exhausted)

    def _comprehension(
        self, node: Comprehension, initial: Value, step: ast.stmt, *otherwise: ast.stmt
    ) -> Value:
        if node not in self._as_loops:
            for clause in reversed(node.generators):
                for test in reversed(clause.ifs):
                    step = ast.If(test, [step], [])
                step = ast.For(clause.target, clause.iter, [step], list(otherwise))
            self._as_loops[node] = ast.fix_missing_locations(ast.copy_location(step, node))
        targets = {name for name, _ in scopes.bindings(c.target for c in node.generators)}
        closures = [inner for inner in ast.walk(node) if isinstance(inner, ast.Lambda)]
        captured = {name for closure in closures for name in scopes.free_names(closure)}
        outer_variables, outer_cells = dict(self.variables), dict(self.cells)
        for name in sorted(targets & (captured | outer_cells.keys())):
            visible = name in self.variables or name in self.cells
            cell = self.cell_of(name) if visible else self.list([])
            self.cells[name] = (
                self.operator("aten::list", cell) if cell else self.list([self.read(name)])
            )
        result = _result_of(node).id
        self.variables[result] = initial
        self.statement(self._as_loops[node])
        for name in targets:
            self.forget(name)
            self.restore(name, outer_variables)
        self.cells = outer_cells
        return self.variables.pop(result)

    def _closure(self, definition: scopes.Definition) -> Value:
        """Captured variables become leading inputs. Default values are carried after them."""
        if hasattr(definition, "is_generators") and any(
            scopes.bindings(scopes.body_of(definition))
        ):
            self.refuse("`:=` is not supported in this generator expression", "Write a loop.")
        names = [name for name in scopes.free_names(definition) if self._is_local(name)]
        shared = {name: cell for name in names if (cell := self.cell_of(name))}
        values = {name: shared.get(name) or self.name(name) for name in names}
        fixed = {n: self.known(v) for n, v in values.items() if self.known(v) is not UNKNOWN}
        passed = {name: value for name, value in values.items() if name not in fixed}
        captured = list(passed.values())
        signature = self._signature(definition, captured)

        def build(graph: Graph) -> None:
            inner = self.nested_compiler(graph)
            inner.is_nested = True
            for name, value in passed.items():
                parameter = inner.guess(
                    graph.add_input(ANY if name in shared else value.type, name)
                )
                (inner.cells if name in shared else inner.variables)[name] = parameter
            inner.variables |= {name: inner.constant(value) for name, value in fixed.items()}
            inner.lower_definition(definition, scopes.body_of(definition))

        function = Function(getattr(definition, "name", "<lambda>"), signature, build)
        function.captured = len(passed)
        function.compile()
        cls = self.constant(new_bound_class("closure", function))
        return self.emit(Kind.NAMED_TUPLE, cls, *captured, fresh=True)

    def _signature(self, definition: scopes.Definition, captured: list[Value]) -> Signature:
        def default(expression: ast.expr) -> Default:
            captured.append(self.expression(expression))
            return Default(partial(captured_at, len(captured) - 1))

        return scopes.signature_of(definition, default)


def _result_of(node: ast.expr, context: ast.expr_context | None = None) -> ast.Name:
    """A variable that no program can name, for what a comprehension is building."""
    return ast.Name(f"items.{node.lineno}.{node.col_offset}", context or ast.Load())
