"""What Python and torch's part of the support library agree on."""

from __future__ import annotations

from enum import Enum, IntEnum

SYMBOLS, LINKS = "torch_symbols", "torch_links"  # The globals that hold the two tables below.


class Link(IntEnum):
    """Objects and numbers that Python stores before a tensor is met."""

    EMPTY = 0
    VIEW = 1
    # These are null in the fast binding.
    READ = 2
    DATA_POINTER = 3
    # These serve only the fast binding.
    TENSOR = 4
    PARAMETER = 5
    HANDLE_OFFSET = 6  # Where a tensor object has its at::Tensor, a pointer to a TensorImpl.
    PLAIN_VTABLE = 7  # That of a TensorImpl which is of no derived class.
    AUTOCAST_KEYS = 8
    TRACER_KEYS = 9
    TRANSFORM_KEYS = 10
    AS_STRIDED = 11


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
    IS_CONJUGATED = "_ZN2at6native7is_conjERKNS_6TensorE"
    REQUIRES_GRAD = "_ZNK3c1010TensorImpl13requires_gradEv"
    GRAD_ENABLED = "_ZN3c108GradMode10is_enabledEv"
    FUNCTION_MODES = "_ZN2at4impl22PythonTorchFunctionTLS9stack_lenEv"
    DISPATCH_MODES = "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv"
    ALL_EXCLUDED = "_ZN3c104impl31tls_is_dispatch_keyset_excludedENS_14DispatchKeySetE"
    ALL_INCLUDED = "_ZN3c104impl31tls_is_dispatch_keyset_includedENS_14DispatchKeySetE"


# What older releases export instead, to be called in the same way.
OLDER_NAMES = {Symbol.WRAP: "_Z16THPVariable_WrapRKN2at10TensorBaseE"}
