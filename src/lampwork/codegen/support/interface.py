"""What Python and the support library agree on. A record is an array of 64-bit words."""

from __future__ import annotations

from enum import Enum, IntEnum

BUILTIN = "call_program"
INTERRUPTED_RESULTS = "_lampwork_results"  # An attribute of the error that a signal raises.
ANY_MODE, GRAD_ENABLED = "any_mode_is_active", "grad_is_enabled"
TORCH_TABLE = "torch_functions"
# The functions of a PyDataMemAllocator, in its order.
ALLOCATOR_FUNCTIONS = ("array_malloc", "array_calloc", "array_realloc", "array_free")
# Where a tensor object has its at::Tensor, which is a pointer to a TensorImpl.
HANDLE_OFFSET = object.__basicsize__
MAX_THREADS = 256


class Host(IntEnum):
    """The library that a tensor object belongs to."""

    NUMPY = 0
    TORCH = 1


class Binding(IntEnum):
    """How to call one program: these words, then a `Parameter` for each parameter."""

    RUN = 0
    CONSTANTS = 1
    THREADS = 2  # The address of the thread count.
    HOST = 3
    LONG_RUNNING = 4
    ARGUMENT_WORDS = 5
    RESULT_WORDS = 6
    PARAMETER_COUNT = 7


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
    TORCH_TENSOR = 8
    TORCH_PARAMETER = 9
    TORCH_PLAIN_VTABLE = 10  # That of a TensorImpl which is of no derived class.
    TORCH_AUTOCAST_KEYS = 11
    TORCH_TRACER_KEYS = 12
    TORCH_EMPTY_LARGE = 13
    TORCH_AS_STRIDED = 14
    TORCH_VIEW = 15
    TORCH_CONVERT = 16
    INTERRUPTED_RESULTS = 17


class ElementType(IntEnum):
    """The `element_types` global has one of these for each dtype's number."""

    SIZE = 0
    NUMPY = 1
    TORCH = 2
    TORCH_CODE = 3  # Its c10::ScalarType.


class Symbol(Enum):
    """Generated code cannot catch a C++ exception, so only a function that throws none may be here.

    The C functions catch their own, and return a status. The others read a flag, except for `WRAP`
    and `AS_STRIDED`, whose operands are checked first. Those fail only if there is no memory left
    for one small object.
    """

    DATA = "aoti_torch_get_data_ptr"
    DEVICE_TYPE = "aoti_torch_get_device_type"
    DTYPE = "aoti_torch_get_dtype"
    RANK = "aoti_torch_get_dim"
    SIZES = "aoti_torch_get_sizes"
    STRIDES = "aoti_torch_get_strides"
    STORAGE_OFFSET = "aoti_torch_get_storage_offset"
    EMPTY = "aoti_torch_empty_strided"
    STORAGE_BYTES = "aoti_torch_get_storage_size"
    BLANK = "aoti_torch_new_uninitialized_tensor"
    DELETE = "aoti_torch_delete_tensor_object"
    WRAP = "_Z16THPVariable_WrapON2at10TensorBaseE"
    # Null where torch was built with another C++ library than GCC's.
    AS_STRIDED = (
        "_ZN2at4_ops10as_strided4callERKNS_6TensorEN3c108ArrayRefINS5_6SymIntEEES8_St8optionalIS7_E"
    )
    IS_NEGATED = "_ZN2at6native6is_negERKNS_6TensorE"
    REQUIRES_GRAD = "_ZNK3c1010TensorImpl13requires_gradEv"
    GRAD_ENABLED = "_ZN3c108GradMode10is_enabledEv"
    FUNCTION_MODES = "_ZN2at4impl22PythonTorchFunctionTLS9stack_lenEv"
    DISPATCH_MODES = "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv"
    ALL_EXCLUDED = "_ZN3c104impl31tls_is_dispatch_keyset_excludedENS_14DispatchKeySetE"
    ALL_INCLUDED = "_ZN3c104impl31tls_is_dispatch_keyset_includedENS_14DispatchKeySetE"
