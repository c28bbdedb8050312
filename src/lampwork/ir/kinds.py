"""The kinds of node that the compiler itself makes or looks for.

Tensor operators are not here: each is named once, by its definition in `ops/families/`. Kinds under
`prim::` are TorchScript's. Those under `py::` have no counterpart there, so an archive cannot name
them. Saved files hold these names, so none may change.
"""

from typing import Final

# In a branch that is `written_as` this, what only the other side reads gets a gradient of zeros.
COND: Final = "cond"
# To a comparison or a lookup that is `written_as` this, a dtype does not equal its number.
PYTHON: Final = "python"


class Kind:
    """Plain strings rather than an enum, since a node's kind may be any operator's name too."""

    # The two ends of a block, and values that come from nowhere.
    PARAM: Final = "prim::Param"
    RETURN: Final = "prim::Return"
    CONSTANT: Final = "prim::Constant"
    UNINITIALIZED: Final = "prim::Uninitialized"  # A value that no path goes on to read.

    # Control flow.
    IF: Final = "prim::If"
    LOOP: Final = "prim::Loop"
    EARLY_RETURN: Final = "prim::ReturnStmt"  # Only the specialiser writes it.
    RAISE: Final = "prim::RaiseException"
    # Calls a function. It gives the position of the class of error that it caught, or -1; that
    # error; and the result.
    ATTEMPT: Final = "py::attempt"
    # Round a `try` whose handlers always raise. Only the specialiser writes them.
    ENTER_TRY: Final = "py::enter_try"
    EXIT_TRY: Final = "py::exit_try"
    ENTER: Final = "prim::Enter"
    EXIT: Final = "prim::Exit"

    # Calls.
    CALL_FUNCTION: Final = "prim::CallFunction"
    CALL_METHOD: Final = "prim::CallMethod"
    PYTHON_OP: Final = "prim::PythonOp"  # A callee that runs in Python.
    HOST_CALL: Final = "py::host_call"  # A fallback inside native code. The specialiser writes it.
    APPLY: Final = "py::apply"  # A call with `*` or `**` arguments.
    MERGE_KEYWORDS: Final = "py::merge_keywords"
    PRINT: Final = "prim::Print"

    # Objects.
    CREATE_OBJECT: Final = "prim::CreateObject"
    GET_ATTR: Final = "prim::GetAttr"
    SET_ATTR: Final = "prim::SetAttr"
    OBJECT: Final = "py::object"  # An object made from its class and attributes.
    ATTRIBUTE: Final = "py::attribute"  # A callable that reads an attribute named at run time.
    ASSIGN: Final = "py::assign"  # A callable that assigns one.
    ENUM_NAME: Final = "prim::EnumName"
    ENUM_VALUE: Final = "prim::EnumValue"

    # Checks that a file's code reaches only the file's own objects.
    ARCHIVE_OBJECT: Final = "py::archive_object"
    ARCHIVE_CALLABLE: Final = "py::archive_callable"
    ARCHIVE_OWNER: Final = "py::archive_owner"

    # Containers.
    LIST_CONSTRUCT: Final = "prim::ListConstruct"
    LIST_UNPACK: Final = "prim::ListUnpack"
    TUPLE_CONSTRUCT: Final = "prim::TupleConstruct"
    TUPLE_UNPACK: Final = "prim::TupleUnpack"
    TUPLE_INDEX: Final = "prim::TupleIndex"
    DICT_CONSTRUCT: Final = "prim::DictConstruct"
    UNPACK_STARRED: Final = "py::unpack_starred"
    NAMED_TUPLE: Final = "py::record"
    TUPLE: Final = "py::tuple"
    FROZENSET: Final = "py::frozenset"
    SIZE: Final = "py::Size"
    SLICE: Final = "py::slice"
    RANGE: Final = "py::range"
    REVERSED: Final = "py::reversed"
    ZIP: Final = "py::zip"
    ZIP_LENGTH: Final = "py::zip_length"
    PRODUCT: Final = "py::product"
    HAS_ITEM: Final = "py::has_item"  # Whether a loop over a sequence goes on.
    TO_LIST: Final = "prim::tolist"

    # Types.
    ISINSTANCE: Final = "prim::isinstance"
    HAS_TYPE: Final = "py::has_type"
    HAS_VALUE: Final = "py::has_value"
    DECLARES: Final = "py::declares"  # Whether its class has this field, or a file's this method.
    UNCHECKED_CAST: Final = "prim::unchecked_cast"
    UNWRAP_OPTIONAL: Final = "prim::unchecked_unwrap_optional"

    # Numbers.
    MAX: Final = "prim::max"
    MIN: Final = "prim::min"
    ABS: Final = "prim::abs"
    ROUND: Final = "py::round"
    LIBRARY_CALL: Final = "py::library_call"  # Of a function of `math` or `cmath`, by name.
    WRAP_INT: Final = "prim::wrap_int"  # To 64 bits, as an archive's ints are.
    NUM_TO_TENSOR: Final = "prim::NumToTensor"

    # What a file's reader puts round the operators that would hand out old memory.
    STORAGE_BYTES: Final = "py::storage_bytes"
    CLEAR_STORAGE: Final = "py::clear_storage"

    # The two ends of a `with torch.autocast(...)`.
    ENTER_AUTOCAST: Final = "py::enter_autocast"
    EXIT_AUTOCAST: Final = "py::exit_autocast"

    # Text.
    REPR: Final = "py::repr"
    ASCII: Final = "py::ascii"
    FORMAT_VALUE: Final = "py::format_value"
    FORMAT_FIELDS: Final = "py::format_fields"
    STR_FORMAT: Final = "py::str_format"

    # What a tensor, a dtype or a device says about itself, and torch's modes.
    SHAPE: Final = "prim::shape"
    DTYPE: Final = "prim::dtype"
    DEVICE: Final = "prim::device"
    DEVICE_TYPE: Final = "prim::type"
    DEVICE_INDEX: Final = "prim::index"
    LAYOUT: Final = "prim::layout"
    REQUIRES_GRAD: Final = "prim::requires_grad"
    GRAD: Final = "prim::grad"
    DATA: Final = "prim::data"
    FINFO: Final = "py::finfo"
    IINFO: Final = "py::iinfo"
    IS_FLOATING_DTYPE: Final = "py::is_floating_dtype"
    IS_COMPLEX_DTYPE: Final = "py::is_complex_dtype"
    IS_AUTOCAST_ENABLED: Final = "py::is_autocast_enabled"
    AUTOCAST_DTYPE: Final = "py::autocast_dtype"


# These change the sizes, the strides or the flags of the tensor object that they are given.
RESHAPERS = frozenset(
    f"aten::{name}_"
    for name in (
        "resize", "resize_as", "set", "squeeze", "unsqueeze", "t", "transpose", "swapaxes",
        "swapdims", "as_strided", "detach", "requires_grad",
    )
)  # fmt: skip
ARCHIVE_CHECKS = (Kind.ARCHIVE_OBJECT, Kind.ARCHIVE_CALLABLE, Kind.ARCHIVE_OWNER)
PRINTERS = (Kind.PRINT, "aten::warn")
