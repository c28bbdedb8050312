"""What Python and the support library agree on. A record is an array of 64-bit words."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, Protocol

from lampwork.ir.dtypes import DType

BUILTIN = "call_program"
INTERRUPTED_RESULTS = "_lampwork_results"  # An attribute of the error that a signal raises.
ELEMENT_DTYPES = [dtype for dtype in DType if dtype.is_held and dtype is not DType.INDEX]
# The memory of dropped results is kept for new ones, up to so much for each host.
KEPT_RESULT_BYTES = 128 << 20
MAX_THREADS = 256
CPU_SET_BYTES = 128


class Host(IntEnum):
    """The library that a tensor object belongs to."""

    NUMPY = 0
    TORCH = 1


class Binding(IntEnum):
    """How to call one program: these words, then a `Parameter` for each parameter."""

    RUN = 0
    CONSTANTS = 1
    THREADS = 2  # The address of a `Threads`.
    HOST = 3
    LONG_RUNNING = 4
    ARGUMENT_WORDS = 5
    RESULT_WORDS = 6
    PARAMETER_COUNT = 7
    FLOAT_MODE = 8  # That in which its constants were folded.


class Threads(IntEnum):
    """What the pool reads at the start of each job."""

    MOST = 0
    ASK = 1  # A function `i32 ()` that may give fewer, or null.
    CPUS = 2  # A `cpu_set_t` for new workers on Linux; if null, they get their creator's.
    # OpenMP's `GOMP_parallel`, `omp_get_thread_num` and `omp_get_max_threads`, or null.
    RUN_TEAM = 3
    TEAM_MEMBER = 4
    TEAM_SIZE = 5


class Parameter(IntEnum):
    RANK = 0  # -1 for a scalar.
    DTYPE = 1
    HOST = 2
    WRITTEN = 3
    REQUIRES_GRAD = 4  # -1 where either will do.


class Import(IntEnum):
    """Objects and functions that Python stores in the `imports` global before they are needed."""

    NONE = 0
    RUNTIME_ERROR = 1
    TYPE_ERROR = 2
    NDARRAY = 3
    NUMPY_NEW = 4
    NUMPY_SET_BASE = 5
    NUMPY_SAME_DTYPE = 6
    NUMPY_ALLOCATOR = 7
    CONVERT = 8  # Gives a tensor's memory as one of the other host.
    EXCEPTION = 9
    INTERRUPTED_RESULTS = 10
    TORCH_GENERATOR = 11  # An `abi.Generator`, or null while lampwork's own is in use.


class ElementType(IntEnum):
    """The `element_types` global has one of these for each dtype's number."""

    SIZE = 0
    NUMPY = 1
    TORCH = 2
    TORCH_CODE = 3  # Its c10::ScalarType.


class Library(Protocol):
    """The loaded support library, as a host sees it."""

    def address(self, name: str) -> int:
        """Where an exported function or global is."""

    def builtin(self, name: str, held: tuple[object, ...] = ()) -> Callable[..., Any]:
        """An exported `METH_FASTCALL` function as a Python one, with `held` for its `self`."""

    def store(self, table: str, index: int, value: object) -> None:
        """An int is stored as itself, and any other object as its address."""

    def provide(self, imports: Mapping[Import, object]) -> None: ...

    def describe_dtypes(self, field: ElementType, describe: Callable[[DType], object]) -> None: ...

    def at_full_collections(self, release: Callable[[], object]) -> None:
        """Call `release` whenever Python collects all of its garbage."""
