"""The loop program: what operator definitions write, `loops/` optimises and `codegen/` emits.

Memory is flat buffers, read by `load(buffer, address)` expressions with addresses in elements.
A view is therefore only an address formula, and never appears here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto

from lampwork.errors import Source
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import ZERO, Expr, Var
from lampwork.ir.expr.buffers import Buffer, Origin, accesses_in
from lampwork.ir.loops.schedule import CpuSchedule

# A constant dim up to this long (xyz, a box) is unrolled, so that a long one gets the vectors.
TINY = 4
# A cached row should stay in the first-level cache.
MOST_ROW_BYTES = 32 * 1024
# A kernel's rows live on the stack, which for a thread of a C program may be only 128 KiB.
MOST_KERNEL_ROW_BYTES = 64 * 1024
# Filling more than this takes ten times as long as allocating it.
SMALL_BYTES = 8 * 1024
COMPRESS_SPARE = 4


@dataclass(eq=False, slots=True)
class ListRef:
    """A growable list, held natively."""

    width: int = 0  # Words to an element; fixed by the first element stored.
    name: str = ""  # From the text that it was parsed from.


@dataclass(frozen=True, slots=True)
class Place:
    """A position in a buffer, in elements."""

    buffer: Buffer
    offset: Expr


Word = Expr | Place
Target = Var | Buffer


@dataclass(frozen=True, slots=True)
class Piece:
    """Part of a buffer's contents: `body` for each point of `axes`, one axis for each dim."""

    axes: tuple[Var, ...]
    body: Expr


@dataclass(eq=False, slots=True)
class Define:
    """Create a temporary. Its `pieces` lie one after another along `dim`; with none it is blank."""

    buffer: Buffer
    pieces: list[Piece]
    dim: int = 0
    source: Source | None = None
    preferred: Sequence[int] = ()  # The order of dims that suits its kernel, if it may choose.
    # How the pieces index the memory. The buffer's owner may see it under another shape.
    shape: tuple[Expr, ...] = ()
    strides: tuple[Expr, ...] = ()

    def __post_init__(self) -> None:
        if not self.shape:
            self.shape, self.strides = self.buffer.shape, self.buffer.strides


@dataclass(eq=False, slots=True)
class Update:
    """Write into an existing buffer, for each point of `axes`.

    Points that differ in an `ordered` axis are visited in order, and may read what earlier ones
    wrote. Otherwise no point reads or writes what another writes.
    """

    buffer: Buffer
    axes: tuple[Var, ...]
    address: Expr
    value: Expr
    ordered: tuple[Var, ...] = ()
    source: Source | None = None
    unshared: bool = False  # Nothing else stands for the buffer yet.


@dataclass(eq=False, slots=True)
class Sort:
    """Fill `order` with the stable ascending order of each row of `keys`. Both are int64 and
    contiguous, and `keys` is left as it was. With a `count`, only that many of each row."""

    order: Buffer
    keys: Buffer
    rows: Expr
    length: Expr
    count: Expr | None = None
    source: Source | None = None


@dataclass(eq=False, slots=True)
class Compress:
    """Fill `positions`, which is int64, with the places of the true elements among the first
    `length` of `mask`, in order. It needs room for `COMPRESS_SPARE` more, which hold nothing."""

    positions: Buffer
    mask: Buffer
    length: Expr


@dataclass(eq=False, slots=True)
class Draw:
    """Fill the first `count` elements of `buffer` from the generator at an address, or else from
    the host's. An int32 takes its next word and an int64 its next two, low half first. A float64
    takes a standard normal sample. It must run, and in order, even if nothing reads the buffer."""

    buffer: Buffer
    count: Expr
    generator: Expr = ZERO


@dataclass(eq=False, slots=True)
class Assign:
    """Set variables and references, all at once. Only here may a scalar be read from memory."""

    targets: list[Target]
    words: list[Word]


@dataclass(eq=False, slots=True)
class If:
    condition: Expr
    then: list[Statement]
    otherwise: list[Statement] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class While:
    """The body ends by assigning the variables that `condition` reads.

    A signal ends the program, if this is one of its own loops and not an operator's. With
    `stopped`, it only sets that and ends the loop, so that the program can leave in good order.
    """

    condition: Expr
    body: list[Statement]
    is_interruptible: bool = False
    stopped: Var | None = None


class ListAction(StrEnum):
    NEW = auto()
    INSERT = auto()
    SET = auto()
    DELETE = auto()


@dataclass(eq=False, slots=True)
class ListEdit:
    """Start a list, or change the element at `index`, which `words` give unless it is deleted."""

    action: ListAction
    items: ListRef
    index: Expr
    words: list[Word] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class ListRead:
    """Set `targets` from the element at `index`; with no index, set one to the list's length."""

    items: ListRef
    index: Expr | None
    targets: list[Target]


@dataclass(frozen=True, slots=True)
class TensorResult:
    """`role` is a `Role`, known at run time where branches disagree on it."""

    place: Place
    role: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    is_paired: bool = False  # It is complex, and its strides count pairs of elements.


@dataclass(frozen=True, slots=True)
class ListResult:
    """A list of tensors of this dtype and rank, or of scalars if `rank` is None."""

    items: ListRef
    dtype: DType
    rank: int | None


Result = Expr | TensorResult | ListResult


@dataclass(eq=False, slots=True)
class Exit:
    """Leave the program with this code. An error is an exit too, with the values for its text."""

    code: int
    results: list[Result]


@dataclass(eq=False, slots=True)
class Call:
    """Have the host run something that has no native form. `handle` and `code` tell it what.

    The first of `targets` says whether the others were set. They are a variable for each number
    that it returns, and for each tensor a reference, then its sizes, then its strides.
    """

    code: int
    handle: Expr
    operands: list[Result]  # Lent without a copy. The host may keep them.
    targets: list[Target]
    writes: bool = False  # It may write to any memory that the host can reach.
    # It may also resize a tensor. If it does so to an argument or one of `watched`, it has failed.
    is_opaque: bool = False
    watched: list[TensorResult] = field(default_factory=list)
    source: Source | None = None


# Stands for all the memory that the host can reach, and overlaps each buffer that is part of it.
HOST_MEMORY = Buffer(Origin.ARGUMENT, DType.UINT8, (), ())


@dataclass(frozen=True, slots=True)
class Store:
    buffer: Buffer
    address: Expr
    value: Expr


@dataclass(eq=False, slots=True)
class Kernel:
    """One loop nest, outermost axis first. At each point every load precedes every store.
    `ordered` is as in an `Update`. How it is run is a matter for its `schedule`.

    Any subexpression is evaluated in the outermost loop that it can be, so a reduction that depends
    only on the leading axes runs once for each row.
    """

    axes: tuple[Var, ...]
    stores: list[Store]
    ordered: tuple[Var, ...] = ()
    sources: list[Source] = field(default_factory=list)
    unfused: str = ""  # Why its result is written to memory and not fused into what reads it.
    is_packing: bool = False  # It only copies an operand into the order that another reads it in.
    schedule: CpuSchedule | None = None

    @property
    def scheduled(self) -> CpuSchedule:
        """The schedule, for code that runs only once there is one."""
        assert self.schedule is not None, "the kernel has not been scheduled"
        return self.schedule

    @property
    def is_precomputed(self) -> bool:
        return self.stores[0].buffer.is_precomputed

    def roots(self) -> list[Expr]:
        return [x for store in self.stores for x in (store.address, store.value)]

    def with_roots(self, roots: Sequence[Expr]) -> list[Store]:
        return [Store(s.buffer, *roots[2 * n : 2 * n + 2]) for n, s in enumerate(self.stores)]


@dataclass(eq=False, slots=True)
class Release:
    """Nothing uses this from here on."""

    held: Buffer | ListRef


Statement = (
    Define
    | Update
    | Sort
    | Compress
    | Draw
    | Assign
    | If
    | While
    | ListEdit
    | ListRead
    | Exit
    | Kernel
    | Release
    | Call
)


@dataclass(frozen=True, slots=True)
class Span:
    """The bytes from one address up to another."""

    start: Expr
    end: Expr
    is_written: bool


@dataclass(eq=False, slots=True)
class MemoryPlan:
    """Where temporaries live. One that it does not list is allocated when it is defined."""

    offsets: dict[Buffer, int] = field(default_factory=dict)
    reserves: dict[Buffer, int] = field(default_factory=dict)  # Offsets of `SMALL_BYTES` each.
    arena_bytes: int = 0
    # Counted, and made on every trip of a loop, which can use an earlier trip's memory again.
    recycled: set[Buffer] = field(default_factory=set)
    # Probably returned, or lent to the host, which therefore allocates them as tensors of its own.
    results: set[Buffer] = field(default_factory=set)

    def bytes_of(self, buffer: Buffer) -> range | None:
        """The part of the arena that the buffer has, if any."""
        if (start := self.offsets.get(buffer)) is not None:
            return range(start, start + buffer.size.high * buffer.dtype.itemsize)
        start = self.reserves.get(buffer)
        return None if start is None else range(start, start + SMALL_BYTES)


@dataclass(eq=False, slots=True)
class Program:
    """One specialisation. It runs only if all of its `guards` hold, and no written span of
    `disjoint` meets another. The `overlapping` arguments may share memory."""

    parameters: list[Buffer | Var] = field(default_factory=list)
    guards: list[Expr] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)
    overlapping: list[tuple[Buffer, Buffer]] = field(default_factory=list)
    disjoint: list[Span] = field(default_factory=list)
    # Run once beforehand, to fill the constants that are computed from weights.
    preparation: list[Kernel] = field(default_factory=list)
    plan: MemoryPlan = field(default_factory=MemoryPlan)


def nested_blocks(statement: object) -> list[list[Statement]]:
    if isinstance(statement, If):
        return [statement.then, statement.otherwise]
    return [statement.body] if isinstance(statement, While) else []


def walk(block: list[Statement]) -> Iterator[Statement]:
    pending = [iter(block)]
    while pending:
        for statement in pending[-1]:
            yield statement
            if nested := nested_blocks(statement):
                pending += map(iter, reversed(nested))
                break
        else:
            pending.pop()


def words_of(statement: Statement) -> list[Word]:
    """The expressions and places that a statement itself uses, not counting nested blocks."""
    match statement:
        case Define():
            return [piece.body for piece in statement.pieces]
        case Update():
            return [statement.address, statement.value]
        case Kernel():
            return [*statement.roots()]
        case Assign() | ListEdit():
            return statement.words
        case If() | While():
            return [statement.condition]
        case Exit():
            return [
                result.place for result in statement.results if isinstance(result, TensorResult)
            ]
        case Call():
            lent = *statement.operands, *statement.watched
            return [result.place for result in lent if isinstance(result, TensorResult)]
    return []


def buffers_read(statement: Statement) -> dict[Buffer, None]:
    if isinstance(statement, (Sort, Compress)):
        return {statement.keys if isinstance(statement, Sort) else statement.mask: None}
    words = words_of(statement)
    read = [word.buffer for word in words if isinstance(word, Place)]
    read += [x.buffer for x in accesses_in([word for word in words if isinstance(word, Expr)])]
    return dict.fromkeys(read)


def buffers_written(statement: Statement) -> list[Buffer]:
    match statement:
        case Define() | Update() | Draw():
            return [statement.buffer]
        case Kernel():
            return [store.buffer for store in statement.stores]
        case Sort():
            return [statement.order]
        case Compress():
            return [statement.positions]
        case Call() if statement.writes:
            return [HOST_MEMORY]
    return []


def constants_read(program: Program) -> list[Buffer]:
    """In the order that the entry point takes them."""
    used = (buffer for statement in walk(program.body) for buffer in buffers_read(statement))
    return list(dict.fromkeys(buffer for buffer in used if buffer.origin is Origin.CONSTANT))
