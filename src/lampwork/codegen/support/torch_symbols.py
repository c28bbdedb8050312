"""The functions of torch's libraries that are called directly, once Python has found them."""

from __future__ import annotations

from enum import Enum

from lampwork.codegen.builder import I8, PTR, Function, Operand, Value
from lampwork.codegen.support.records import is_set

TABLE = "torch_functions"


class Symbol(Enum):
    """Generated code cannot catch a C++ exception, so only a function that throws none may be here.

    The C functions catch their own, and return a status. The others read a flag, except for `WRAP`,
    which fails only if Python has no memory left for one small object.
    """

    DATA = "aoti_torch_get_data_ptr"
    DEVICE_TYPE = "aoti_torch_get_device_type"
    DTYPE = "aoti_torch_get_dtype"
    RANK = "aoti_torch_get_dim"
    SIZES = "aoti_torch_get_sizes"
    STRIDES = "aoti_torch_get_strides"
    STORAGE_OFFSET = "aoti_torch_get_storage_offset"
    EMPTY = "aoti_torch_empty_strided"
    DELETE = "aoti_torch_delete_tensor_object"
    WRAP = "_Z16THPVariable_WrapON2at10TensorBaseE"
    IS_NEGATED = "_ZN2at6native6is_negERKNS_6TensorE"
    REQUIRES_GRAD = "_ZNK3c1010TensorImpl13requires_gradEv"
    GRAD_ENABLED = "_ZN3c108GradMode10is_enabledEv"
    FUNCTION_MODES = "_ZN2at4impl22PythonTorchFunctionTLS9stack_lenEv"
    DISPATCH_MODES = "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv"
    ALL_EXCLUDED = "_ZN3c104impl31tls_is_dispatch_keyset_excludedENS_14DispatchKeySetE"
    ALL_INCLUDED = "_ZN3c104impl31tls_is_dispatch_keyset_includedENS_14DispatchKeySetE"


def call_torch(f: Function, symbol: Symbol, result: str, *operands: Operand) -> Value:
    function = f.load_word(PTR, f.module.words(TABLE, len(Symbol)), list(Symbol).index(symbol))
    return f.call(function, result, *operands)


def ask_torch(f: Function, symbol: Symbol, *operands: Operand) -> Value:
    """Call one that returns a C++ bool."""
    return is_set(f, call_torch(f, symbol, I8, *operands))
