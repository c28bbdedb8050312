"""Turns variables into SSA values across branches and loops.

`return`, `break` and `continue` assign hidden variables, which merge like any other. Where they
stay constant no flag reaches the graph, and `prune` drops those that nothing reads.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence

from lampwork.errors import CompileError, LateCompileError
from lampwork.frontend.lowering import syntax
from lampwork.frontend.lowering.builder import UNKNOWN, Builder
from lampwork.frontend.lowering.dead_branches import is_setting
from lampwork.frontend.lowering.result_types import join
from lampwork.ir.graph import Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, INT, Type

SKIP = "$skip"  # The rest of this iteration, or of the function, does not run.
GO_ON = "$go_on"  # Neither `break` nor `return` has run in this iteration.
RETURNED = "$returned"
RESULT = "$result"
_RAISED = "$raised"
_CHOICE = "$choice"
_IS_BOUND = "$bound_"  # Prefixes a variable that is assigned on some paths only.

Variables = dict[str, Value]


class Scope:
    """The variables of one function, at the point that its builder has reached."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.true, self.false = self.builder.constant(True), self.builder.constant(False)
        self.variables: Variables = {SKIP: self.false, GO_ON: self.true, RETURNED: self.false}
        self.cells: dict[str, Value] = {}  # Those shared with closures, as lists of 0 or 1 item.
        self.captured: set[str] = set()  # Those that belong to a function around this one.
        self.globals: set[str] = set()  # Those that are declared to be the module's.
        self.defers_refusals = False
        self.depth = 0  # How many blocks of statements are open.
        self.loops = 0  # How many of those are the bodies of loops.
        self._widened: dict[tuple[ast.AST, str], Type] = {}

    @property
    def has_raised(self) -> bool:
        return _RAISED in self.variables

    def holds(self, name: str) -> bool:
        return name in self.variables or name in self.cells

    def read(self, name: str) -> Value:
        if name in self.cells:
            self._check_bound(name, self.builder.operator("aten::Bool", self.cells[name]))
            return self.builder.emit(
                "aten::__getitem__", self.cells[name], self.builder.constant(0)
            )
        if name not in self.variables:
            self.builder.refuse(f"`{name}` is read before it is assigned")
        if (is_bound := self.variables.pop(_IS_BOUND + name, None)) is not None:
            self._check_bound(name, is_bound)
        return self.variables[name]

    def _check_bound(self, name: str, is_bound: Value) -> None:
        check = self.builder.node(Kind.IF, is_bound)
        check.add_block()
        with self.builder.inside(check.add_block()):
            self.raise_unbound(name)

    def raise_unbound(self, name: str) -> Value:
        if name in self.captured:
            message = f"cannot access free variable '{name}', which has no value"
            return self.builder.raise_error(message, NameError)
        message = f"cannot access local variable '{name}' where it has no value"
        return self.builder.raise_error(message, UnboundLocalError)

    def cell_of(self, name: str) -> Value | None:
        """A cell for a closure to capture; None if the variable's present value will do."""
        if name in self.cells:
            return self.cells[name]
        is_bound = self._is_bound(self.variables, name)
        if is_bound is self.true:
            return None
        cell = self.builder.list([])
        self.branch(is_bound, lambda: self._fill(cell, self.variables[name]), lambda: None)
        return cell

    def _fill(self, cell: Value, value: Value) -> None:
        self.branch(
            self.builder.operator("aten::Bool", cell),
            lambda: self.builder.operator("aten::_set_item", cell, self.builder.constant(0), value),
            lambda: self.builder.operator("aten::append", cell, value),
        )

    def write(self, name: str, value: Value) -> None:
        if name in self.cells:
            self._fill(self.cells[name], value)
            return
        value.name = value.name or _label(name)
        self.variables[name] = value
        self.variables.pop(_IS_BOUND + name, None)

    def forget(self, name: str) -> None:
        self.variables.pop(name, None)
        self.variables.pop(_IS_BOUND + name, None)

    def restore(self, name: str, earlier: Variables) -> None:
        self.variables |= {key: earlier[key] for key in (name, _IS_BOUND + name) if key in earlier}

    def leave_function(self, result: Value) -> None:
        self.variables |= {SKIP: self.true, GO_ON: self.false, RETURNED: self.true, RESULT: result}

    def leave_by_error(self) -> None:
        self.variables |= {SKIP: self.true, _RAISED: self.true}

    def choose(self, condition: Value, *arms: Callable[[], Value]) -> Value:
        """Like the builder's, for arms that may assign variables or raise."""

        def assigning(arm: Callable[[], Value]) -> Callable[[], None]:
            def run() -> None:
                value = arm()
                self.variables[_CHOICE] = value

            return run

        self.branch(condition, *map(assigning, arms))
        return self.variables.pop(_CHOICE, None) or self.builder.uninitialized()

    def branch(self, condition: Value, *arms: Callable[[], object]) -> None:
        if (known := self.builder.known(condition)) is not UNKNOWN:
            arms[0 if known else 1]()
            return
        node = self.builder.node(Kind.IF, condition)
        before, cells, paths = self.variables, self.cells, []
        refusal = None
        for arm in arms:
            self.variables, self.cells = dict(before), dict(cells)
            with self.builder.inside(node.add_block()):
                try:
                    arm()
                except CompileError as error:
                    if refusal or not (self.defers_refusals and is_setting(condition)):
                        raise refusal or error from None
                    self.variables, refusal = dict(before), error
                    self._refuse_if_reached(error)
            paths.append(self.variables)
        self.cells = cells
        if all(_RAISED in path for path in paths):
            self.variables = before
            self.leave_by_error()
        else:
            self.variables = self._merge_paths(node, paths)

    def _refuse_if_reached(self, error: CompileError) -> None:
        for node in reversed(self.builder.block.nodes()):
            node.remove()
        operands = self.builder.constant(str(error)), self.builder.constant(LateCompileError)
        self.builder.node(Kind.RAISE, *operands).source = None  # The text has its line.
        self.leave_by_error()

    def _merge_paths(self, node: Node, paths: list[Variables]) -> Variables:
        finishing = [None if _RAISED in path else path for path in paths]
        running = [path if path and path[RETURNED] is not self.true else None for path in finishing]
        merged: Variables = {}
        for name in paths[0] | paths[1]:
            if name.startswith(_IS_BOUND):
                continue
            hidden = name.startswith("$")
            values = [
                path.get(name) if path else None for path in (finishing if hidden else running)
            ]
            if not any(values):
                continue
            merged[name] = self._merge(node, name, values)
            if not hidden:
                flags = [self._is_bound(path, name) if path else None for path in running]
                if (flag := self._merge(node, _IS_BOUND + name, flags)) is not self.true:
                    merged[_IS_BOUND + name] = flag
        return merged

    def _is_bound(self, variables: Variables, name: str) -> Value:
        return variables.get(_IS_BOUND + name, self.true if name in variables else self.false)

    def _merge(self, node: Node, name: str, values: Sequence[Value | None]) -> Value:
        """None stands for a path on which the value is never read."""
        present = [value for value in values if value]
        first, last = present[0], present[-1]
        if first is last and first.node.block not in node.blocks:
            return first
        output = node.add_output(join(first.type, last.type), _label(name))
        for block, value in zip(node.blocks, values, strict=True):
            with self.builder.inside(block):
                block.set_outputs(
                    (*block.outputs, value or self.builder.uninitialized(output.type))
                )
        return output if self.builder.guesses.isdisjoint(present) else self.builder.guess(output)

    def loop(
        self,
        statement: ast.AST,
        trips: Value,
        body: Callable[[Value], None],
        start: Value | None = None,
        again: Callable[[Value], Value] | None = None,
    ) -> Value:
        """Run `body` on each counter; the result is whether nothing broke out.

        `start` says whether to run at all, and `again` whether to go on after an iteration.
        """
        outer = self.variables
        initial = self._carried(statement)
        while True:
            node = self.builder.node(Kind.LOOP, trips, start or self.true, *initial.values())
            with self.builder.inside(block := node.add_block()):
                counter = block.add_input(INT)
                inner = {
                    name: self._carry(statement, name, value) for name, value in initial.items()
                }
                self.variables = outer | inner | {GO_ON: self.true, RETURNED: self.false}
                self.variables.pop(RESULT, None)
                body(counter)
                go_on = self._go_on(counter, again)
                following = {name: self._following(name, inner) for name in inner}
                block.set_outputs((go_on, *following.values()))
            if not self._widen(statement, inner, following):
                break
            node.remove()
        self.variables = dict(outer)
        for name, first in initial.items():
            self.variables[name] = self._loop_output(
                node, name, first, inner[name], following[name]
            )
        completed = self.variables[GO_ON]
        returned = self.variables[RETURNED]
        self.variables |= {SKIP: returned, GO_ON: self.builder.negate(returned)}
        return completed

    def _carried(self, statement: ast.AST) -> Variables:
        initial = {GO_ON: self.true}
        if any(isinstance(node, ast.Return) for node in syntax.own_nodes([statement])):
            initial |= {RETURNED: self.false, RESULT: self.builder.uninitialized()}
        for name, node in syntax.bindings([statement]):
            if name not in self.cells and name not in self.globals:
                initial[name] = (
                    initial.get(name) or self.variables.get(name) or self.builder.uninitialized()
                )
                is_bound = self._is_bound(self.variables, name)
                if is_bound is not self.true or isinstance(getattr(node, "ctx", None), ast.Del):
                    initial[_IS_BOUND + name] = is_bound
        return initial

    def _carry(self, statement: ast.AST, name: str, initial: Value) -> Value:
        widened = self._widened.get((statement, name))
        value = self.builder.block.add_input(widened or initial.type, _label(name))
        return self.builder.guess(value) if widened or initial in self.builder.guesses else value

    def _go_on(self, counter: Value, again: Callable[[Value], Value] | None) -> Value:
        if self.has_raised:
            return self.false
        go_on = self.variables[GO_ON]
        if again is None:
            return go_on
        return self.choose(go_on, lambda: again(counter), lambda: self.false)

    def _following(self, name: str, inner: Variables) -> Value:
        ended = self.variables[RETURNED] is self.true and name not in (GO_ON, RETURNED, RESULT)
        if self.has_raised or ended:
            return inner[name]
        if name.startswith(_IS_BOUND):
            return self._is_bound(self.variables, name.removeprefix(_IS_BOUND))
        return self.variables.get(name, inner[name])

    def _widen(self, statement: ast.AST, inner: Variables, following: Variables) -> bool:
        """Whether the body relied on a type that it then changed, and must be lowered again."""
        stale = False
        for name, value in inner.items():
            after = following[name]
            type = join(value.type, after.type)
            doubted = (
                after in self.builder.guesses and value not in self.builder.guesses and type != ANY
            )
            if type != value.type or doubted:
                self._widened[statement, name] = value.type = type
                stale = stale or bool(value.uses)
        return stale

    def _loop_output(self, loop: Node, name: str, first: Value, inner: Value, last: Value) -> Value:
        unset = first.node.kind == Kind.UNINITIALIZED
        if unset:
            first.type = inner.type = last.type
        output = loop.add_output(inner.type, _label(name))
        if last is inner or last is first:
            inner.replace_uses(first)
            return first
        return (
            output if self.builder.guesses.isdisjoint((first, last)) else self.builder.guess(output)
        )


def _label(name: str) -> str:
    return name.lstrip("$").partition(".")[0]
