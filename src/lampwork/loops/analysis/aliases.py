"""Which buffers may be the same memory."""

from __future__ import annotations

from collections.abc import Iterator

from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.loops.program import (
    HOST_MEMORY,
    Assign,
    Call,
    Define,
    Kernel,
    ListEdit,
    ListRead,
    ListRef,
    ListResult,
    Place,
    Program,
    Statement,
    TensorResult,
    Update,
    buffers_written,
    walk,
)

Holder = Buffer | ListRef


def flows(statement: Statement) -> Iterator[tuple[Holder, Holder]]:
    """Each (source, destination) along which the statement hands on a piece of memory."""
    match statement:
        case Assign():
            for target, word in zip(statement.targets, statement.words, strict=True):
                if isinstance(target, Buffer) and isinstance(word, Place):
                    yield word.buffer, target
        case ListEdit():
            yield from (
                (w.buffer, statement.items) for w in statement.words if isinstance(w, Place)
            )
        case ListRead():
            yield from ((statement.items, t) for t in statement.targets if isinstance(t, Buffer))


def lent_by(call: Call) -> Iterator[Holder]:
    for operand in call.operands:
        if isinstance(operand, (TensorResult, ListResult)):
            yield operand.place.buffer if isinstance(operand, TensorResult) else operand.items


def _reached_by_host(program: Program) -> list[Holder]:
    """A `Call` may keep what it is lent, and may return that or any memory of the caller's."""
    calls = [statement for statement in walk(program.body) if isinstance(statement, Call)]
    if not calls:
        return []
    given = (*program.parameters, *(target for call in calls for target in call.targets))
    buffers = [x for x in given if isinstance(x, Buffer)]
    return [*buffers, *(held for call in calls for held in lent_by(call))]


class Aliases:
    """Buffers that ever meet at a join, in a list or as overlapping arguments form one group."""

    def __init__(self, program: Program, through_host: bool = True) -> None:
        """Without `through_host`, what a `Call` may do with memory is left out."""
        self._leader: dict[Holder, Holder] = {}
        pairs = [pair for statement in walk(program.body) for pair in flows(statement)]
        if through_host:
            pairs += [(held, HOST_MEMORY) for held in _reached_by_host(program)]
        for a, b in (*pairs, *program.overlapping):
            self._leader.setdefault(a, a)
            self._leader.setdefault(b, b)
            self._leader[self.group(a)] = self.group(b)

    def group(self, holder: Holder) -> Holder:
        while (leader := self._leader.get(holder, holder)) is not holder:
            self._leader[holder] = self._leader[leader]
            holder = leader
        return holder

    def written(self, statement: Define | Update) -> object:
        """A name for the memory that a statement changes: its buffer's group, or while nothing else
        can stand for the buffer, that alone."""
        is_unshared = isinstance(statement, Define) or statement.unshared
        return (statement.buffer,) if is_unshared else self.group(statement.buffer)

    def read(self, buffer: Buffer) -> tuple[object, object]:
        """The names under which a buffer's contents may be changed."""
        return (buffer,), self.group(buffer)

    def is_alone(self, buffer: Buffer) -> bool:
        return buffer not in self._leader


def written_arguments(program: Program) -> list[Buffer]:
    """The parameters that the program may write, directly or through a reference."""
    aliases = Aliases(Program(body=program.body), through_host=False)
    writers = (s for s in walk(program.body) if isinstance(s, (Update, Kernel)))
    groups = {aliases.group(buffer) for s in writers for buffer in buffers_written(s)}
    return [x for x in program.parameters if isinstance(x, Buffer) and aliases.group(x) in groups]
