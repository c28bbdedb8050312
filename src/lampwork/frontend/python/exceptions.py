"""`raise` and `try`.

The body of a `try` becomes a function, which `py::attempt` calls. What follows is an ordinary
branch on whether it failed. The error of a `raise` is a function too, so that native code need not
be able to make one that it may never raise.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from lampwork.frontend.lowering import syntax
from lampwork.frontend.lowering.builder import UNKNOWN, Builder
from lampwork.frontend.lowering.outlining import outlined
from lampwork.frontend.lowering.scope import GO_ON, RESULT, RETURNED, SKIP
from lampwork.frontend.lowering.statements import block
from lampwork.frontend.python.calls import call_python
from lampwork.frontend.python.names import callee_of
from lampwork.ir.graph import Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, BOOL, INT, STR
from lampwork.ops.builtins.objects import new_bound_class

if TYPE_CHECKING:
    from lampwork.frontend.python.dialect import PythonCompiler

_JUMPS = (ast.Return, ast.Break, ast.Continue)


def raise_statement(compiler: PythonCompiler, node: ast.Raise) -> None:
    builder, error, cause = compiler.builder, node.exc, node.cause
    if error is None:
        if not compiler.dialect.handling:
            builder.refuse("a `raise` with no error must be in an `except`")
        _raise_again(compiler, compiler.dialect.handling[-1])
        return
    call = error if isinstance(error, ast.Call) else ast.Call(error, [], [])
    cls = callee_of(compiler, call)
    if not (isinstance(cls, type) and issubclass(cls, BaseException)):
        cls = BaseException
    is_written = any(inspect.isfunction(getattr(cls, name)) for name in ("__init__", "__new__"))
    is_plain = cls is not BaseException and not is_written and not call.keywords
    has_cause = cause is not None and getattr(cause, "value", cause) is not None
    if is_plain and not has_cause and len(call.args) <= 1 and _is_text(call.args, cls):
        raise_with_message(compiler, cls, *call.args)
        return

    def instance() -> Value:
        causes = [cause] if cause and has_cause else []
        return call_python(builder, _as_error, [*map(compiler.expression, (error, *causes))])

    _raise(compiler, cls, instance)


def _is_text(args: Sequence[ast.expr], cls: type[BaseException]) -> bool:
    """Whether the error's text says all there is. That of a `KeyError` is not its key."""
    if any(isinstance(arg, ast.Starred) for arg in args):
        return False
    if args and isinstance(args[0], ast.Constant):
        return isinstance(args[0].value, str)
    return not issubclass(cls, (KeyError, StopIteration, SystemExit)) or not args


def raise_with_message(
    compiler: PythonCompiler, cls: type[BaseException], message: ast.expr | None = None
) -> None:
    builder = compiler.builder

    def text() -> Value:
        value = compiler.expression(message) if message else builder.constant("")
        return value if builder.is_sure(value, STR) else builder.operator("aten::str", value)

    _raise(compiler, cls, text)


def _raise(compiler: PythonCompiler, cls: type[BaseException], make: Callable[[], Value]) -> None:
    builder = compiler.builder
    scratch = builder.node(Kind.IF)
    with builder.inside(body := scratch.add_block()):
        body.set_outputs([message := make()])
    if builder.known(message) is UNKNOWN or body.nodes():
        function, arguments = outlined(body)
        maker = builder.constant(new_bound_class("partial", function))
        message = builder.emit(Kind.NAMED_TUPLE, maker, *arguments)
    scratch.remove()
    builder.node(Kind.RAISE, message, builder.error_class(cls))
    compiler.scope.leave_by_error()


def _as_error(error: object, *cause: object) -> BaseException:
    try:
        if cause:
            raise error from cause[0]  # type: ignore[misc]
        raise error  # type: ignore[misc]
    except BaseException as made:
        return made


def _raise_again(compiler: PythonCompiler, error: Value) -> None:
    compiler.builder.node(Kind.RAISE, error, compiler.builder.constant(BaseException))
    compiler.scope.leave_by_error()


def try_statement(compiler: PythonCompiler, node: ast.Try) -> None:
    if not node.finalbody:
        _try_except(compiler, node)
        return
    builder, scope = compiler.builder, compiler.scope
    if any(isinstance(inner, _JUMPS) for inner in syntax.own_nodes(node.finalbody)):
        builder.refuse("a `finally` that returns, breaks or continues is not supported")

    def after_error(_: Value, error: Value) -> None:
        with _handling(compiler, error):
            block(compiler, node.finalbody)
        _raise_again(compiler, error)

    body = partial(_try_except, compiler, node) if node.handlers else _lowering(compiler, node.body)
    before = dict(scope.variables)
    _attempt(compiler, body, [builder.constant(BaseException)], after_error)
    if not scope.has_raised:
        # It runs even if the body has returned or broken, which then takes its course.
        course = {name: scope.variables.get(name) for name in (SKIP, GO_ON, RETURNED, RESULT)}
        if scope.variables[RETURNED] is scope.true:  # No variable was kept for what follows.
            scope.variables = before
        scope.variables |= {SKIP: scope.false, GO_ON: scope.true, RETURNED: scope.false}
        block(compiler, node.finalbody)
        if not scope.has_raised:
            scope.variables |= {name: value for name, value in course.items() if value}


def _lowering(compiler: PythonCompiler, body: Sequence[ast.stmt]) -> Callable[[], None]:
    return partial(block, compiler, body)


def _try_except(compiler: PythonCompiler, node: ast.Try) -> None:
    builder, scope = compiler.builder, compiler.scope
    anything = builder.constant(BaseException)
    classes = [compiler.expression(h.type) if h.type else anything for h in node.handlers]

    def handle(position: Value, error: Value, first: int = 0) -> None:
        handler = node.handlers[first]
        run = partial(_handler, compiler, handler, error)
        if handler is node.handlers[-1]:
            run()
        else:
            is_it = builder.operator("aten::eq", position, builder.constant(first))
            scope.branch(is_it, run, partial(handle, position, error, first + 1))

    succeeded = _attempt(compiler, _lowering(compiler, node.body), classes, handle)
    if node.orelse and not scope.has_raised:
        scope.branch(succeeded, _lowering(compiler, node.orelse), lambda: None)


def _handler(compiler: PythonCompiler, handler: ast.ExceptHandler, error: Value) -> None:
    if handler.name:
        compiler.scope.write(handler.name, error)
    with _handling(compiler, error):
        block(compiler, handler.body)
    if handler.name:
        compiler.scope.forget(handler.name)


@contextmanager
def _handling(compiler: PythonCompiler, error: Value) -> Iterator[None]:
    compiler.dialect.handling.append(error)
    try:
        yield
    finally:
        compiler.dialect.handling.pop()


def _attempt(
    compiler: PythonCompiler,
    body: Callable[[], None],
    classes: Sequence[Value],
    handle: Callable[[Value, Value], None],
) -> Value:
    """Lower `body`, and `handle` for an error of one of the classes, whose position it is given.
    The result says whether there was no error."""
    builder = compiler.builder
    nothing, always_raises = builder.constant(None), False
    attempt = builder.node(Kind.ATTEMPT, nothing, builder.tuple(classes), nothing)
    position, error, results = (attempt.add_output(type) for type in (INT, ANY, ANY))
    succeeded = builder.emit("aten::lt", position, builder.constant(0), type=BOOL)

    def tolerantly() -> None:
        outer, builder.refuses_mistakes = builder.refuses_mistakes, False
        try:
            body()
        finally:
            builder.refuses_mistakes = outer

    def on_error() -> None:
        nonlocal always_raises
        handle(position, error)
        always_raises = compiler.scope.has_raised

    # The body is lowered as one side of the branch, so that variables merge as they do anywhere.
    compiler.scope.branch(succeeded, tolerantly, on_error)
    branch = succeeded.node.next
    _move_body(builder, branch, attempt, results)
    if always_raises:  # So native code may leave first, and have Python run the handler.
        function, arguments = outlined(branch.blocks[1], [position, error])
        handler = builder.tuple([builder.constant(function), *arguments])
        handler.node.move_before(attempt)
        attempt.set_input(2, handler)
    return succeeded


def _move_body(builder: Builder, branch: Node, attempt: Node, results: Value) -> None:
    side = branch.blocks[0]
    types = [value.type for value in side.outputs]
    with builder.inside(side):
        side.set_outputs([builder.tuple(side.outputs)])
        function, arguments = outlined(side)
        side.set_outputs(())
        for node in reversed(side.nodes()):
            node.remove()
        attempt.set_inputs([builder.constant(function), *attempt.inputs[1:], *arguments])
        side.set_outputs(
            builder.emit(Kind.TUPLE_INDEX, results, builder.constant(at), type=type, fresh=True)
            for at, type in enumerate(types)
        )


def names_that_outlive_errors(definition: syntax.Definition) -> set[str]:
    """The variables that a `try` may assign before it fails, and that are read outside its body."""
    body, found = syntax.body_of(definition), set()
    for node in syntax.own_nodes(body):
        if not isinstance(node, ast.Try):
            continue
        tried = [*node.body, *node.handlers, *node.orelse] if node.finalbody else node.body
        in_handlers = [*node.handlers, *node.finalbody]
        goes_on = any(not _ends_the_call(handler.body) for handler in node.handlers)
        has_outer_try = any(node in ast.walk(other) for other in _other_tries(body, node))
        inside = {inner for statement in tried for inner in ast.walk(statement)}
        is_repeated = any(node in ast.walk(loop) for loop in _loops(body))
        readers = body if goes_on or has_outer_try else in_handlers
        read = {
            name
            for inner in (part for statement in readers for part in ast.walk(statement))
            if (is_repeated or inner not in inside) and (name := _name_read(inner))
        }
        if not node.finalbody and _only_assigns_last(tried[-1]):
            tried = tried[:-1]
        found |= read & {name for name, _ in syntax.bindings(tried)}
    return found & syntax.local_names(definition)


def _ends_the_call(body: Sequence[ast.stmt]) -> bool:
    has_jump = any(isinstance(x, ast.Break | ast.Continue) for x in syntax.own_nodes(body))
    return isinstance(body[-1], ast.Raise | ast.Return) and not has_jump


def _other_tries(body: Sequence[ast.stmt], node: ast.Try) -> Iterator[ast.AST]:
    return (x for x in syntax.own_nodes(body) if isinstance(x, ast.Try) and x is not node)


def _loops(body: Sequence[ast.stmt]) -> Iterator[ast.AST]:
    return (x for x in syntax.own_nodes(body) if isinstance(x, ast.For | ast.While))


def _name_read(node: ast.AST) -> str:
    match node:
        case ast.Name(name, ast.Load() | ast.Del()) | ast.AugAssign(ast.Name(name)):
            return name
    return ""


def _only_assigns_last(statement: ast.AST) -> bool:
    """Whether nothing in it can fail once it has assigned."""
    match statement:
        case ast.Assign([ast.Name()], value) | ast.AugAssign(ast.Name(), _, value):
            return not any(syntax.bindings([value]))
        case ast.Import([_]) | ast.ImportFrom(_, [_]):
            return True
    return False
