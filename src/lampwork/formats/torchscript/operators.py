"""What an operator means in an archive: TorchScript's meaning, wherever that is not Python's.

TorchScript chooses an overload by static types. An archive's code does not spell most of them, so
where one is not known here the graph tests the value, and specialising removes the test.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from lampwork.formats.allowed import is_allowed, refuse_if_reached, takes_a_function_or_file
from lampwork.formats.guards import guarded
from lampwork.formats.torchscript import restated
from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.lowering.function import Function
from lampwork.frontend.lowering.result_types import NUMBERS, element_type, name_of, without_none
from lampwork.ir.dtypes import Device, DType, Layout, MemoryFormat
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.literals import DTYPES_BY_SPELLING
from lampwork.ir.types import ANY, BOOL, FLOAT, INT, SCALAR, STR, TENSOR, Type, list_of
from lampwork.ops.builtins import torchscript_numbers, torchscript_text


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


_PROMOTING = _aten("add sub rsub mul div floor_divide remainder lt le gt ge")
_WRAPPING = _aten("add sub mul neg __lshift__")
_ENUM_KEYWORDS = {"dtype": DType, "layout": Layout, "memory_format": MemoryFormat}
# On two ints these are Python's, which the passes know more about.
_AS_PYTHONS_ON_INTS = _aten("floordiv remainder divmod") | {Kind.MIN, Kind.MAX}
_TESTS = _aten("isnan isinf isfinite")
_ONLY_ON_NUMBERS = _aten("floordiv divmod gamma mathremainder factorial") | {Kind.MIN, Kind.MAX}
# Tensors, lists or dicts have operators of these names too.
_NOT_ONLY_ON_STRINGS = _aten("len list slice __getitem__ index count split")
_OTHER_NAMES = {
    Kind.ABS: "aten::abs",
    Kind.SHAPE: "aten::size",
    "prim::StringIndex": "aten::__getitem__",
    "prim::itemsize": "aten::element_size",
    "aten::Size": "aten::list",
    "aten::ComplexImplicit": "aten::Complex",
    "aten::_tensor_to_list": "aten::tolist",
}
_CASTS = {f"aten::_cast_{name}": dtype for name, dtype in DTYPES_BY_SPELLING.items()}
_ELEMENT_DTYPES: dict[Type, DType] = {INT: DType.INT64, BOOL: DType.BOOL}
_SHOWN = "torchscript::shown"
_SHOWN_AS_IN_PYTHON = (INT, BOOL, STR, list_of(INT))


class Operators:
    """Emits the operators of one function."""

    def __init__(
        self,
        builder: Builder,
        version: int,
        is_trusted: bool,
        restatement: Callable[[str], Function] | None,
    ) -> None:
        """Code that `is_trusted` may use any operator. `restatement` finds a function of
        `restated`, and is None for those functions themselves."""
        self._builder, self._version, self._is_trusted = builder, version, is_trusted
        self._restatement = restatement

    def call(self, kind: str, args: Sequence[Value], named: Keywords) -> Value:
        builder = self._builder
        kind, args, named = self._respelled(_OTHER_NAMES.get(kind, kind), list(args), dict(named))
        if function := self._restated(kind, args, named):
            return function.call(builder, args, named)
        plain = partial(self._plain, kind, args, named)
        own = f"torchscript::{kind.partition('::')[2]}"
        if not args or not kind.startswith(("aten::", "prim::")):
            return plain()
        if own in torchscript_numbers.NUMBERS and not named:
            return self._on_numbers(own, kind, args, plain)
        if own in torchscript_text.STRINGS:
            return self._on_strings(own, kind, args, named, plain)
        if own in torchscript_text.TEXT and (kind != "aten::str" or args[0].type != INT):
            return builder.emit(own, *args, type=INT if kind == "aten::hash" else STR)
        return plain()

    def _respelled(
        self, kind: str, args: list[Value], named: dict[str, Value]
    ) -> tuple[str, list[Value], dict[str, Value]]:
        """The same call, as an operator that Python's code could have named."""
        builder, types = self._builder, [arg.type for arg in args]
        if kind in _PROMOTING and len(args) >= 2:
            args[1] = self._as_number(args[1])
            is_plain = kind in ("aten::add", "aten::mul") and len(args) == 2 and not named
            if is_plain and args[1].type == TENSOR:
                args[0] = self._as_number(args[0])
        elif kind == "aten::__lshift__" and types == [INT, INT]:
            count = builder.known(args[1])
            if type(count) is int and 0 <= count < 63:  # Native code can wrap a product.
                kind, args = "aten::mul", [args[0], builder.constant(1 << count)]
        elif kind in _CASTS and args:
            kind, args, named = "aten::to", [args[0], builder.constant(_CASTS[kind])], {}
        elif kind == "aten::select" and len(args) == 2 and not named:
            kind = "aten::__getitem__"
        elif kind == "aten::hash" and types in ([INT], [BOOL]):
            kind = "aten::Int"
        elif kind in ("aten::format", Kind.PRINT):
            args = [self._shown(arg) for arg in args]
        elif kind in ("aten::tensor", "aten::as_tensor") and len(args) == 1:
            # A list that turns out to be empty says nothing of its type.
            is_open = "dtype" not in named or builder.known(named["dtype"]) is None
            if is_open and (dtype := _dtype_of_list(types[0])):
                named["dtype"] = builder.constant(dtype)
        return kind, args, {name: self._as_enum(name, value) for name, value in named.items()}

    def _restated(self, kind: str, args: Sequence[Value], named: Keywords) -> Function | None:
        name, last_version = restated.OPERATORS.get(kind, ("", 0))
        if self._restatement is None or self._version > last_version or "out" in named:
            return None
        first = args[0].type if args else ANY
        if kind.startswith("aten::div") and (named or first in NUMBERS):
            return None
        is_plain = first == TENSOR or element_type(first) in (INT, FLOAT, BOOL, STR, TENSOR)
        if kind in ("aten::sort", "aten::sorted") and (is_plain or len(args) > 2):
            return None
        if kind == "aten::sort" and not named.keys() <= {"reverse"}:
            return None
        return self._restatement(name)

    def _plain(self, kind: str, args: Sequence[Value], named: Keywords) -> Value:
        builder = self._builder
        if not self._is_trusted and not is_allowed(kind):
            return refuse_if_reached(builder, kind)
        if takes_a_function_or_file(kind, named):
            builder.refuse(f"an archive may not pass a function or a file to `{kind}`")
        if kind == "aten::device" and len(args) == 1 and builder.known(args[0]) == "cpu":
            return builder.constant(Device("cpu"))
        if self._is_trusted:
            result = builder.operator(kind, *args, named=named)
        else:
            result = guarded(builder, kind, args, named)
        if kind in ("aten::size", "aten::stride") and result.type != INT:
            return builder.emit("aten::list", result, type=result.type, fresh=True)
        if kind in (Kind.DTYPE, Kind.LAYOUT):
            return builder.operator("aten::Int", result)
        if kind == "aten::sum" and [arg.type for arg in args] == [list_of(FLOAT)]:
            return builder.operator("aten::Float", result)
        may_be_int = result.type in (INT, SCALAR, ANY)
        if (kind in _WRAPPING and may_be_int) or (kind == "aten::abs" and result.type == INT):
            return builder.guess(builder.emit(Kind.WRAP_INT, result, type=result.type))
        return result

    def _on_numbers(
        self, own: str, kind: str, args: Sequence[Value], plain: Callable[[], Value]
    ) -> Value:
        builder, types = self._builder, {without_none(arg.type) for arg in args}
        is_extreme = kind in (Kind.MIN, Kind.MAX)
        if (
            TENSOR in types
            or (kind in _AS_PYTHONS_ON_INTS and types == {INT})
            or (kind in _TESTS and types == {FLOAT})
            or (is_extreme and len(args) != 2)
            or kind in ("aten::min", "aten::max")
            or len(args) > 2
        ):
            return plain()
        result: Type = BOOL if kind in _TESTS else INT if kind == "aten::factorial" else ANY
        if result == ANY and types <= {INT, FLOAT} and kind not in ("aten::divmod", "aten::polar"):
            result = FLOAT
        on_numbers = partial(builder.emit, own, *args, type=result)
        unknown = [] if kind in _ONLY_ON_NUMBERS else [x for x in args if x.type not in NUMBERS]
        return self._unless_tensor(unknown, on_numbers, plain)

    def _unless_tensor(
        self, values: Sequence[Value], usual: Callable[[], Value], otherwise: Callable[[], Value]
    ) -> Value:
        if not values:
            return usual()
        builder = self._builder
        is_tensor = builder.operator(Kind.ISINSTANCE, values[0], builder.constant(TENSOR))
        return builder.choose(
            is_tensor, otherwise, lambda: self._unless_tensor(values[1:], usual, otherwise)
        )

    def _on_strings(
        self,
        own: str,
        kind: str,
        args: Sequence[Value],
        named: Keywords,
        plain: Callable[[], Value],
    ) -> Value:
        builder, type = self._builder, without_none(args[0].type)
        result = _STRING_RESULTS.get(kind, ANY)
        on_string = partial(builder.emit, own, *args, named=named, type=result)
        if type == STR or kind not in _NOT_ONLY_ON_STRINGS:
            return on_string()
        if type != ANY or len(args) > 4:
            return plain()
        is_string = builder.operator(Kind.ISINSTANCE, args[0], builder.constant(str))
        return builder.choose(is_string, on_string, plain)

    def _shown(self, value: Value) -> Value:
        if value.type in _SHOWN_AS_IN_PYTHON:
            return value
        return self._builder.emit(_SHOWN, value)

    def _as_number(self, value: Value) -> Value:
        """Tracing saves the 2.5 of `x * 2.5` as a tensor, which still promotes as a number."""
        known = self._builder.known(value)
        is_scalar = value.type == TENSOR and getattr(known, "ndim", None) == 0
        if is_scalar and str(known.dtype).removeprefix("torch.") in ("float64", "int64"):
            return self._builder.constant(known.item())
        return value

    def _as_enum(self, keyword: str, value: Value) -> Value:
        members = {int(member): member for member in _ENUM_KEYWORDS.get(keyword, ())}
        number = self._builder.known(value)
        is_member = type(number) is int and number in members
        return self._builder.constant(members[number]) if is_member else value


def keep_messages_native(graph: Graph) -> None:
    """An error's message shows values as Python does, which native code can do for any number."""
    for node in [node for node in graph.walk() if node.kind in (_SHOWN, "torchscript::str")]:
        if not _is_only_raised(node.output):
            continue
        if node.kind == _SHOWN:
            node.output.replace_uses(node.inputs[0])
            node.remove()
        else:
            node.kind = "aten::str"


def _is_only_raised(text: Value) -> bool:
    users = [user for user, _ in text.uses]
    for user in users:
        if user.kind in ("aten::format", "aten::add", Kind.WRAP_INT):
            users += (later for later, _ in user.output.uses if later not in users)
        elif user.kind != Kind.RAISE:
            return False
    return True


_STRING_RESULTS: dict[str, Type] = {
    **dict.fromkeys(_aten("len find rfind index rindex count ord"), INT),
    **dict.fromkeys(_aten("split rsplit splitlines list"), list_of(STR)),
    **dict.fromkeys(_aten("slice __getitem__ chr strip lstrip rstrip lower upper replace"), STR),
}


def _dtype_of_list(type: Type) -> DType | None:
    if name_of(type) != "List":
        return None
    item = element_type(type)
    return _ELEMENT_DTYPES.get(item) or _dtype_of_list(item)
