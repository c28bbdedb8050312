"""Appends in place to a tensor that a loop extends by `cat`, such as a key-value cache.

Inside the loop the tensor lies in memory with spare room along the dim that grows, and moves only
when that is used up. It is copied to eager's layout where the loop is left.

The tensor goes by several names: the reference that the loop carries, the result of the `cat`, and
references that branches choose among those. Each stands for the start of the same contents, which
appending never changes. So this is sound if nothing writes to them, and nothing else keeps one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from lampwork.ir.expr import (
    BOOL,
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Var,
    axis,
    const,
    divide,
    maximum,
    rewrite,
    substitute,
    substitute_all,
)
from lampwork.ir.expr.buffers import Buffer, Load, Origin, accesses_in, load
from lampwork.ir.hints import hint
from lampwork.ir.loops.mentions import targets_of
from lampwork.ir.loops.program import (
    Assign,
    Define,
    Exit,
    If,
    Piece,
    Place,
    Program,
    Statement,
    Target,
    TensorResult,
    Update,
    While,
    Word,
    buffers_read,
    buffers_written,
    nested_blocks,
    walk,
    words_of,
)
from lampwork.loops.analysis.affine import (
    axes_of,
    delinearise,
    is_packed,
    linearise,
    memory_order,
    packed_strides,
    within,
)
from lampwork.loops.analysis.aliases import Aliases, flows
from lampwork.loops.kernels import piece_starts

# The room is this much more than twice what is needed, so that a short tensor rarely moves.
_SPARE = 8
# Each exit that hands the tensor over has its own code to copy it.
_MOST_EXITS = 8
# An extent that is the same at both of these lengths is taken not to grow.
_LONG = 1 << 20, 1 << 21

Shape = tuple[Expr, ...]


def grow_in_place(program: Program) -> None:
    if any(_base(s) for s in walk(program.body)):
        _visit(program.body, Aliases(program))


def _visit(block: list[Statement], aliases: Aliases) -> None:
    for entry, statement in pairwise([None, *block]):
        for nested in nested_blocks(statement):
            _visit(nested, aliases)
        if not (isinstance(entry, Assign) and isinstance(statement, While)):
            continue
        inside = list(walk(statement.body))
        inner = {s for loop in inside if isinstance(loop, While) for s in walk(loop.body)}
        written = {
            aliases.group(buffer)
            for s in inside
            if not isinstance(s, Define)
            for buffer in buffers_written(s)
        }
        readers: dict[Buffer, list[Statement]] = {}
        for s in inside:
            for buffer in buffers_read(s):
                readers.setdefault(buffer, []).append(s)
        for cat in (s for s in inside if isinstance(s, Define) and s not in inner):
            if (carried := _base(cat)) and aliases.group(carried) not in written:
                growth = _Growth(entry, statement, cat, carried, readers)
                if growth.is_sound(inner):
                    position = block.index(entry)
                    block[position : position + 2] = growth.rewritten()


def _base(cat: Statement) -> Buffer | None:
    """The reference that a definition starts with the whole of, if it then adds something."""
    if not isinstance(cat, Define) or len(cat.pieces) < 2:
        return None
    first, own = cat.pieces[0], cat.buffer
    if not isinstance(first.body, Load) or (cat.shape, cat.strides) != (own.shape, own.strides):
        return None
    base = first.body.buffer
    if base.origin is not Origin.REFERENCE or base.shape != tuple(a.extent for a in first.axes):
        return None
    is_whole = first.body.address is _address(first.axes, base.strides)
    return base if is_whole and not base.shape[cat.dim].is_const else None


def _address(axes: Sequence[Var], strides: Shape, start: Expr = ZERO) -> Expr:
    return start + linearise([ZERO if a.extent is ONE else a for a in axes], strides)


@dataclass(frozen=True)
class _Room:
    """Where a name's contents lie. Until it `has_grown`, it is the tensor that entered the loop."""

    memory: Buffer
    capacity: Expr
    has_grown: Expr

    @property
    def words(self) -> list[Word]:
        return [Place(self.memory, ZERO), self.capacity, self.has_grown]

    def set_to(self, other: _Room) -> Assign:
        variables = [x for x in (self.capacity, self.has_grown) if isinstance(x, Var)]
        return Assign([self.memory, *variables], other.words[: 1 + len(variables)])


class _Growth:
    def __init__(
        self,
        entry: Assign,
        loop: While,
        cat: Define,
        carried: Buffer,
        readers: dict[Buffer, list[Statement]],
    ) -> None:
        self.entry, self.loop, self.cat, self.carried, self.dim = entry, loop, cat, carried, cat.dim
        self.order = memory_order(cat.shape, cat.strides)
        self.names = [carried, cat.buffer]
        for name in self.names:
            for source, target in (pair for s in readers.get(name, ()) for pair in flows(s)):
                if source is name and isinstance(target, Buffer) and target not in self.names:
                    self.names.append(target)
        # Other names under which the result of the `cat` leaves the loop, as for a `return`.
        handed_on = list(flows(loop.body[-1]))
        self.twins = [
            x for x in self.names[2:] if (cat.buffer, x) in handed_on and x not in readers
        ]
        self.uses = list(dict.fromkeys(s for name in self.names for s in readers.get(name, ())))
        self.rooms = {name: self._variable_room(name) for name in self.names}
        # What the loop is given. No variable of the loop may be read before `entry` has set it.
        self.entered = self._buffer(Origin.REFERENCE, _shape_after(entry, carried)[self.dim])

    def is_sound(self, inner: set[Statement]) -> bool:
        """`inner` are the statements of nested loops."""
        onward = self.loop.body[-1]
        if not isinstance(onward, Assign) or not all(map(self._is_alike, self.names)):
            return False
        is_given = self.carried in self.entry.targets
        if not is_given or _shape_after(self.entry, self.carried) != self.entered.shape:
            return False
        if {x for x in onward.targets if x in self.names} != {self.carried, *self.twins}:
            return False
        if self.twins and (self.cat.buffer, self.carried) not in flows(onward):
            return False
        setters = [s for s in walk(self.loop.body) if any(x in self.names for x in targets_of(s))]
        if not inner.isdisjoint(setters) or not all(map(self._hands_on_whole, setters)):
            return False
        exits = [s for s in self.uses if isinstance(s, Exit)]
        return len(exits) <= _MOST_EXITS and all(map(self._can_follow, self.uses))

    def _is_alike(self, name: Buffer) -> bool:
        """Whether it differs from the result of the `cat` only in its length."""
        return (
            len(name.shape) == len(self.cat.shape)
            and name.shape == self._with_length(name.shape[self.dim])
            and memory_order(name.shape, name.strides) == self.order
            and is_packed(name.shape, name.strides)
        )

    def _hands_on_whole(self, assign: Statement) -> bool:
        """Whether each name that it sets becomes another name, and not a view or a stranger."""
        if not isinstance(assign, Assign):
            return False
        return all(
            isinstance(place, Place)
            and place.buffer in self.names
            and place.offset is ZERO
            and _shape_after(assign, name) == place.buffer.shape
            for name, place in zip(assign.targets, assign.words, strict=True)
            if isinstance(name, Buffer) and name in self.names
        )

    def _can_follow(self, use: Statement) -> bool:
        reads = [x for x in accesses_in(_formulas(use)) if x.buffer in self.names]
        if isinstance(use, Define | Update):
            return all(isinstance(x, Load) and self._new_address(x) is not None for x in reads)
        if isinstance(use, Exit):  # Two names might be one tensor, and would be copied apart.
            return sum(name in self.names for name in buffers_read(use)) == 1
        return isinstance(use, Assign) and not reads

    def _new_address(self, read: Load) -> Expr | None:
        """Where a load finds its element in the room, if that is cheap to work out."""
        name, address, memory = read.buffer, read.address, self.rooms[read.buffer].memory
        if self.order[0] == self.dim:
            return address
        if (indices := delinearise(address, name.shape, name.strides)) is not None:
            return linearise(indices, memory.strides)
        # A few items counted from the end, as in `x[:, -1:]`, are worth a division each.
        length, stride = name.shape[self.dim], name.strides[self.dim]
        item, inside = divide(address, stride)
        if not within(inside, stride) or any(_grows(a.extent, length) for a in axes_of(item)):
            return None
        return address + item // maximum(length, 1) * (memory.shape[self.dim] - length) * stride

    def _with_length(self, length: Expr) -> Shape:
        return (*self.cat.shape[: self.dim], length, *self.cat.shape[self.dim + 1 :])

    def _buffer(self, origin: Origin, length: Expr) -> Buffer:
        shape = self._with_length(length)
        strides = packed_strides(shape, self.order)
        return replace(self.cat.buffer, origin=origin, shape=shape, strides=strides, name="")

    def _variable_room(self, name: Buffer) -> _Room:
        largest = _capacity(self.cat.shape[self.dim])
        capacity = Var("capacity", hint=hint(largest), bounds=(0, largest.high))
        has_grown = TRUE if name is self.cat.buffer else Var("has_grown", BOOL, False)
        return _Room(self._buffer(Origin.REFERENCE, capacity), capacity, has_grown)

    def _moved(self, source: Buffer, shape: Shape, needed: Expr, room: _Room) -> list[Statement]:
        """Give `room` new memory, which starts with so much of `source`."""
        memory = self._buffer(Origin.TEMPORARY, _capacity(needed))
        axes = tuple(map(axis, shape))
        old = load(source, _address(axes, source.strides))
        copy = Update(memory, axes, _address(axes, memory.strides), old, source=self.cat.source)
        copy.unshared = True
        return [Define(memory, []), copy, room.set_to(_Room(memory, _capacity(needed), FALSE))]

    def _copied_out(self, name: Buffer, reference: Buffer, *twins: Buffer) -> If:
        """Make `reference` stand for a name's contents, laid out as eager has them."""
        room, dense = self.rooms[name], replace(name, origin=Origin.TEMPORARY, name="")
        axes = tuple(map(axis, name.shape))
        contents = Piece(axes, load(room.memory, _address(axes, room.memory.strides)))
        copy = Define(dense, [contents], source=self.cat.source)
        copied = Assign([reference, *twins], [Place(dense, ZERO)] * (1 + len(twins)))
        return If(
            room.has_grown, [copy, copied], [Assign([reference], [Place(self.entered, ZERO)])]
        )

    def rewritten(self) -> list[Statement]:
        """The loop, with what must run before and after it."""
        carried, entered = self.carried, self.entered
        given = Assign([entered], [self.entry.words[self.entry.targets.index(carried)]])
        first = self._moved(entered, entered.shape, entered.shape[self.dim], self.rooms[carried])
        for use in self.uses:
            self._follow(use)
        self._expand(self.loop.body)
        last = self._copied_out(carried, carried, *self.twins)
        return [given, *first, self.entry, self.loop, last]

    def _in_room(self, x: Expr) -> Expr:
        if not isinstance(x, Load) or x.buffer not in self.names:
            return x
        address = self._new_address(x)
        assert address is not None
        return load(self.rooms[x.buffer].memory, address)

    def _follow(self, use: Statement) -> None:
        """Have a statement take the contents from their room."""
        if isinstance(use, Define):
            use.pieces = [Piece(x.axes, *rewrite([x.body], self._in_room)) for x in use.pieces]
        elif isinstance(use, Update):
            use.address, use.value = rewrite([use.address, use.value], self._in_room)
        elif isinstance(use, Assign):
            pairs: list[tuple[Target, Word]] = []
            for target, word in zip(use.targets, use.words, strict=True):
                if target in self.twins:
                    continue
                if isinstance(target, Buffer) and isinstance(word, Place) and target in self.names:
                    rooms = self.rooms[target].set_to(self.rooms[word.buffer])
                    pairs += zip(rooms.targets, rooms.words, strict=True)
                else:
                    pairs.append((target, word))
            use.targets, use.words = [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def _expand(self, block: list[Statement]) -> None:
        result: list[Statement] = []
        for statement in block:
            for nested in nested_blocks(statement):
                self._expand(nested)
            if isinstance(statement, Exit) and statement in self.uses:
                result += self._handed_over(statement)
            result += self._appended() if statement is self.cat else [statement]
        block[:] = result

    def _appended(self) -> list[Statement]:
        cat, old, new = self.cat, self.rooms[self.carried], self.rooms[self.cat.buffer]
        needed, strides = cat.shape[self.dim], new.memory.strides
        moved = self._moved(old.memory, self.carried.shape, needed, new)
        room = If(needed <= old.capacity, [new.set_to(old)], moved)
        writes = [
            Update(new.memory, x.axes, _address(x.axes, strides, start * strides[self.dim]), x.body)
            for x, start in zip(cat.pieces[1:], piece_starts(cat)[1:], strict=True)
        ]
        return [room, *(replace(write, source=cat.source) for write in writes)]

    def _handed_over(self, exit: Exit) -> list[Statement]:
        """Give an exit a reference of its own, to the contents in eager's layout."""
        (name,) = (buffer for buffer in buffers_read(exit) if buffer in self.names)
        own = replace(name, origin=Origin.REFERENCE, name="")
        exit.results = [
            replace(x, place=Place(own, x.place.offset))
            if isinstance(x, TensorResult) and x.place.buffer is name
            else x
            for x in exit.results
        ]
        return [self._copied_out(name, own)]


def _shape_after(assign: Assign, name: Buffer) -> Shape:
    pairs = zip(assign.targets, assign.words, strict=True)
    numbers = {a: b for a, b in pairs if isinstance(a, Var) and isinstance(b, Expr)}
    return tuple(substitute_all(name.shape, numbers))


def _grows(extent: Expr, length: Expr) -> bool:
    far, further = (substitute(extent, dict.fromkeys(length.free, const(n))) for n in _LONG)
    return far is not further


def _capacity(length: Expr) -> Expr:
    return 2 * length + _SPARE


def _formulas(statement: Statement) -> list[Expr]:
    return [word for word in words_of(statement) if isinstance(word, Expr)]
