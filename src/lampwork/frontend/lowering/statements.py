"""Lowers statements, loops and whole function bodies, for both dialects."""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from lampwork.frontend.lowering import scopes
from lampwork.frontend.lowering.builder import UNKNOWN
from lampwork.frontend.lowering.expressions import BINARY, Expressions, Text
from lampwork.frontend.lowering.flow import GO_ON, RESULT, RETURNED, SKIP
from lampwork.frontend.lowering.prune import prune
from lampwork.frontend.lowering.result_types import NUMBERS, annotated_type, name_of
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, BOOL, INT, STR, TENSOR, Type

FOREVER = 2**63 - 1
# Past this depth, code after an early exit is guarded by a flag and nests no further.
_DEEPEST_NESTING = 16

_AUGMENTED = {
    "add": "add_", "sub": "sub_", "mul": "mul_", "div": "div_", "floordiv": "floor_divide_",
    "remainder": "remainder_", "pow": "pow_", "matmul": "matmul", "__and__": "__iand__",
    "__or__": "__ior__", "__xor__": "__ixor__", "__lshift__": "__ilshift__",
    "__rshift__": "__irshift__",
}  # fmt: skip

Use = Callable[[Value], None]


@dataclass(frozen=True, slots=True)
class Column:
    """One of the pairs that `py::has_item` takes, or with no origin, a fixed length."""

    items: Value
    origin: Value | None = None


@dataclass(frozen=True, slots=True)
class Iteration:
    """It lasts as long as its shortest column. `visit` emits the use of the item at a position."""

    columns: Sequence[Column]
    visit: Callable[[Value, Use], None]
    is_strict: bool = False


class Statements(Expressions):
    def __init__(self, graph: Graph, text: Text | None) -> None:
        super().__init__(graph, text)
        self._depth = 0
        self._loops = 0

    @abstractmethod
    def iteration(self, node: ast.expr) -> Iteration: ...

    @abstractmethod
    def member(self, owner: Value, name: str) -> Value: ...

    @abstractmethod
    def set_member(self, owner: Value, name: str, value: Value) -> None: ...

    @abstractmethod
    def enter(self, manager: ast.expr) -> tuple[Value, Callable[[], object]]:
        """Start a `with`: the value for its `as`, and a function that emits its end."""

    def finish(self, body: list[ast.stmt]) -> None:
        """Lower the body of a function whose parameters are bound."""
        self.statements([*body, ast.copy_location(ast.Return(None), body[-1])])
        result = None if self.has_raised else self.variables.get(RESULT)
        self.graph.set_outputs([result or self.uninitialized()])
        prune(self.graph)

    def statements(self, body: Sequence[ast.stmt]) -> None:
        may_nest = self._depth + 1 < _DEEPEST_NESTING
        body = body if may_nest else _flattened(body)
        self._depth += 1
        try:
            for position, statement in enumerate(body):
                skip = self.variables[SKIP]
                if skip is self.true:
                    break
                if skip is not self.false:
                    guarded = body[position:] if may_nest else [statement]
                    with self.at(statement):
                        self.branch(skip, self._skipped, partial(self._not_skipped, guarded))
                    if may_nest:
                        break
                elif may_nest and isinstance(statement, ast.If) and _jumps(statement.body):
                    with self.at(statement):
                        self._if(
                            statement.test,
                            statement.body,
                            [*statement.orelse, *body[position + 1 :]],
                        )
                    break
                else:
                    with self.at(statement):
                        self.statement(statement)
        finally:
            self._depth -= 1

    def _skipped(self) -> None:
        self.variables[SKIP] = self.true
        if not self._loops:
            self.variables[RETURNED] = self.true

    def _not_skipped(self, body: Sequence[ast.stmt]) -> None:
        self.variables |= {SKIP: self.false, GO_ON: self.true, RETURNED: self.false}
        self.variables.pop(RESULT, None)
        self.statements(body)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
                pass
            case ast.Expr(value):
                self.expression(value)
            case ast.Assign(targets, value):
                result = self.expression(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target, annotation, ast.expr() as value):
                self.assign(
                    target, self.annotate(self.expression(value), annotated_type(annotation))
                )
            case ast.AugAssign():
                self._augmented(node)
            case ast.Return(value):
                self.leave_function(self.expression(value) if value else self.constant(None))
            case ast.Break() | ast.Continue() if not self._loops:
                self.refuse("this statement is outside any loop")
            case ast.Break():
                self.variables |= {SKIP: self.true, GO_ON: self.false}
            case ast.Continue():
                self.variables[SKIP] = self.true
            case ast.If(test, then, otherwise):
                self._if(test, then, otherwise)
            case ast.While():
                self._while(node)
            case ast.For():
                self._for(node)
            case ast.With(items, body):
                self._with(items, body)
            case _:
                self.unsupported(node)

    def annotate(self, value: Value, type: Type) -> Value:
        """Give a declared type to a new container, or to a value of which nothing is known."""
        if value.node.kind in (Kind.LIST_CONSTRUCT, Kind.DICT_CONSTRUCT):
            if name_of(type) == name_of(value.type):
                value.type = type
        elif value.type == ANY and value.node.kind.startswith(("prim::Call", Kind.GET_ATTR)):
            self.guess(value).type = type
        return value

    def assign(self, target: ast.expr, value: Value) -> None:
        with self.at(target):
            match target:
                case ast.Name(name):
                    self.write(name, value)
                case ast.Attribute(owner, name):
                    self.set_member(self.expression(owner), name, value)
                case ast.Subscript(container, index):
                    operands = self.expression(container), self.expression(index)
                    self.operator("aten::_set_item", *operands, value)
                case ast.Tuple(targets) | ast.List(targets):
                    self._assign_each(targets, value)
                case ast.Starred(inner):
                    self.assign(inner, value)
                case _:
                    self.unsupported(target)

    def _assign_each(self, targets: Sequence[ast.expr], value: Value) -> None:
        value = self.unpackable(value)
        for position, target in enumerate(targets):
            if isinstance(target, ast.Starred):
                counts = map(self.constant, (position, len(targets) - position - 1))
                value = self.emit(Kind.UNPACK_STARRED, value, *counts)
        for target, item in zip(targets, self.unpack(value, len(targets)), strict=True):
            self.assign(target, item)

    def unpackable(self, value: Value) -> Value:
        is_call = value.node.kind.startswith("aten::") and value.node.kind != "aten::__getitem__"
        is_sequence = is_call or "fresh" in value.node.attributes or name_of(value.type) == "Tuple"
        return value if is_sequence else self.sequence(value)

    def _augmented(self, node: ast.AugAssign) -> None:
        def updated(current: Value) -> Value:
            operand = self.expression(node.value)
            if self.is_sure(current, *NUMBERS, STR):
                return self.binary(node.op, current, operand)
            return self.operator(f"aten::{_AUGMENTED[BINARY[type(node.op)]]}", current, operand)

        match node.target:
            case ast.Name(name):
                self.write(name, updated(self.name(name)))
            case ast.Attribute(value, name):
                owner = self.expression(value)
                self.set_member(owner, name, updated(self.member(owner, name)))
            case ast.Subscript(value, position):
                container, index = self.expression(value), self.expression(position)
                item = updated(self.index(container, index))
                self.operator("aten::_set_item", container, index, item)

    def _if(self, test: ast.expr, then: Sequence[ast.stmt], otherwise: Sequence[ast.stmt]) -> None:
        self.branch(self.condition(test), *self.arms(test, self.statements, then, otherwise))

    def _loop_body(self, body: Sequence[ast.stmt]) -> None:
        self._loops += 1
        try:
            self.statements(body)
        finally:
            self._loops -= 1

    def _while(self, node: ast.While) -> None:
        start = self.condition(node.test)
        completed = self.loop(
            node,
            self.constant(FOREVER),
            lambda _: self._loop_body(node.body),
            start,
            lambda _: self.condition(node.test),
        )
        endless = isinstance(node.test, ast.Constant) and start is self.true
        if endless and not any(isinstance(n, ast.Break) for n in scopes.own_nodes(node.body)):
            self.leave_function(self.variables.get(RESULT) or self.uninitialized())
        else:
            self._loop_else(completed, node.orelse)

    def _for(self, node: ast.For) -> None:
        iteration = self.iteration(node.iter)
        columns = iteration.columns

        def use(item: Value) -> None:
            self.assign(node.target, item)
            self._loop_body(node.body)

        def body(counter: Value) -> None:
            iteration.visit(counter, use)

        def has_item(position: Value) -> Value:
            operands = (x for c in columns for x in (c.items, c.origin or self.constant(None)))
            named = {"position": position, "strict": self.constant(iteration.is_strict)}
            return self.emit(Kind.HAS_ITEM, *operands, named=named, type=BOOL)

        def has_next(counter: Value) -> Value:
            return has_item(self.operator("aten::add", counter, self.constant(1)))

        if iteration.is_strict or any(column.origin for column in columns):
            start = has_item(self.constant(0))
            completed = self.loop(node, self.constant(FOREVER), body, start, has_next)
        else:
            first, *others = (column.items for column in columns)
            trips = self.emit(Kind.MIN, first, *others, type=INT) if others else first
            completed = self.loop(node, trips, body)
        self._loop_else(completed, node.orelse)

    def _loop_else(self, completed: Value, body: Sequence[ast.stmt]) -> None:
        if body:
            self.branch(completed, partial(self._not_skipped, body), lambda: None)

    def _with(self, items: Sequence[ast.withitem], body: Sequence[ast.stmt]) -> None:
        endings = []
        for item in items:
            value, end = self.enter(item.context_expr)
            endings.append(end)
            if item.optional_vars:
                self.assign(item.optional_vars, value)
        self.statements(body)
        if not self.has_raised:
            for end in reversed(endings):
                end()

    def enter_object(self, manager: Value) -> tuple[Value, Callable[[], object]]:
        nothing = [self.constant(None)] * 3
        end = partial(self.call_method, manager, "__exit__", *nothing)
        return self.call_method(manager, "__enter__"), end

    def over_sequence(self, value: Value, origin: Value | None = None) -> Iteration:
        sequence = self.sequence(value)
        column = (
            Column(sequence, origin) if origin else Column(self.operator("aten::len", sequence))
        )
        return Iteration([column], lambda counter, use: use(self.item(sequence, counter)))

    def over_slices(self, value: Value) -> Iteration:
        """Over what a call of `unbind` has just given. Without the tuple, any length will do."""
        call = value.node.inputs[0].node if "fresh" in value.node.attributes else value.node
        is_plain = call.kind == "aten::unbind" and call.keywords in ((), ("dim",))
        sure_types = [x.type for x in call.inputs if self.is_sure(x, x.type)]
        is_sure = len(sure_types) == len(call.inputs) and sure_types in ([TENSOR], [TENSOR, INT])
        if not (is_plain and is_sure):
            return self.over_sequence(value)
        zero = self.constant(0)
        tensor, dim = (*call.inputs, zero)[:2]
        for node in dict.fromkeys((value.node, call)):
            node.remove()
        count = self.emit("aten::size", tensor, dim, type=INT)
        slices = self.emit("aten::movedim", tensor, dim, zero, type=TENSOR)
        return Iteration([Column(count)], lambda counter, use: use(self.item(slices, counter)))

    def over_range(self, args: Sequence[Value]) -> Iteration:
        if not 1 <= len(args) <= 3:
            self.refuse(f"range() takes 1 to 3 arguments, not {len(args)}")
        bounds = [
            v if self.is_sure(v, INT) else self.operator("aten::IntImplicit", v) for v in args
        ]
        if len(bounds) == 1 and (self.known(bounds[0]) is UNKNOWN or self.known(bounds[0]) >= 0):
            return Iteration([Column(bounds[0])], lambda counter, use: use(counter))
        bounds = [self.constant(0), *bounds] if len(bounds) == 1 else bounds
        start, stop, step = (*bounds, self.constant(1))[:3]
        length = self.operator("aten::__range_length", start, stop, step)
        return Iteration(
            [Column(length)],
            lambda i, use: use(self.operator("aten::__derive_index", i, start, step)),
        )


def _jumps(body: list[ast.stmt]) -> bool:
    """A `raise` needs no flag, so what follows it need not move into the other branch."""
    return scopes.always_leaves(body) and not isinstance(body[-1], ast.Raise)


def _flattened(body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """With each `else` that follows a branch that leaves moved out, to come after its `if`."""
    flat, pending = [], list(reversed(body))
    while pending:
        statement = pending.pop()
        if isinstance(statement, ast.If) and scopes.always_leaves(statement.body):
            pending += reversed(statement.orelse)
            statement = ast.copy_location(ast.If(statement.test, statement.body, []), statement)
        flat.append(statement)
    return flat
