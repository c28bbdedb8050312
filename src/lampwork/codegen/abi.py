"""How compiled code meets its host. Every record is an array of 64-bit words.

    int run(context, constants, arguments, results)

returns the code of the exit that it took (zero or more), or a `Status`. The code holds no address
and knows nothing of Python: memory and threads come through the context.
"""

from __future__ import annotations

from enum import IntEnum

ENTRY = "run"
ALIGNMENT = 64


class Status(IntEnum):
    GUARD_FAILED = -1  # Nothing has been done yet.
    OUT_OF_MEMORY = -2
    INTERRUPTED = -3


class Context(IntEnum):
    """The host's services. The host may keep more words after these."""

    # Storage* (context, bytes): aligned and counted once; null if that much cannot be had.
    ALLOCATE = 0
    # Storage* (context, dtype, rank, i64* sizes_then_strides): the same, for a dense tensor that
    # will probably be returned, so that the host can make it one of its own.
    ALLOCATE_RESULT = 1
    # void (context, Storage*): its count has reached zero.
    FREE = 2
    # void (context, void (*task)(void*, i64 begin, i64 end), void* data, i64 count, i64 grain):
    # run `task` on ranges that partition [0, count), each about `grain` or more long.
    PARALLEL = 3
    # i64 (context): nonzero if the call should stop.
    POLL = 4
    # i32 (context, i64 handle, i64 code, operands, wanted, results, arguments, watched): run what
    # has no native form. `operands` and `watched` are laid out as a program's results are, but hold
    # no counts. `wanted` is a count, and then a dtype and a rank (-1 for a scalar) for each result.
    # It gives 1 if it has filled `results` with those, laid out as arguments are and each counted
    # once; 0 if it cannot, or if `watched` is not null and a tensor there or among `arguments` has
    # been resized; and -1 if the call should stop. Only a host that runs such programs needs it.
    CALL = 5
    # Generator* (context): the one that a draw uses unless it names another.
    GENERATOR = 6


TWISTER_WORDS, GENERATOR_BYTES = 624, 2648


class Generator(IntEnum):
    """A Mersenne Twister. Unlike other records it is laid out in bytes, as torch's CPU generator
    is, so that the same code draws from either."""

    # Where the mutex ends that is held during a draw. Systems differ in its size, up to 64 bytes.
    MUTEX_END = 80
    SEED = 104  # i64
    LEFT = 112  # i32: one more than the number of words that have not been used.
    NEXT = 120  # i32: the position of the first of those.
    STATE = 124  # The words.
    SPARE = 2632  # A double: the second of a pair of normal samples.
    HAS_SPARE = 2640  # i8


class Storage(IntEnum):
    """Counted memory. It belongs to one call, so counts are not atomic. The host may keep more
    words after these."""

    COUNT = 0
    DATA = 1
    BYTES = 2  # Only from ALLOCATE.


class Descriptor(IntEnum):
    """A tensor: these words, then its sizes, then its strides in elements."""

    STORAGE = 0
    DATA = 1  # The address of its first element.
    ROLE = 2  # An `ir.program.Role`.
    SIZES = 3


class List(IntEnum):
    """Elements are descriptors, each holding a count on its storage, or single scalars."""

    LENGTH = 0
    DATA = 1
    STORAGE = 2  # Holds the elements; null while there have been none.


# `constants` is the address of each constant buffer's data.
#
# `arguments` is the program's parameters, one after another: a descriptor for a tensor, with the
# role OWNER, and a word for a scalar (an int, a double's bits, or 0 or 1).
#
# `results` describes itself: a count, then for each result a Tag and what that says follows.
# Each result holds a count on its storage, and a list on its own and its elements' as well, which
# the host releases.


class Tag(IntEnum):
    SCALAR = 0  # dtype (INDEX, FLOAT64 or BOOL), value
    TENSOR = 1  # dtype, rank, descriptor
    LIST = 2  # dtype, rank (-1 for scalars), the words of a List
