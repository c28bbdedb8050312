"""What a node may share, write and otherwise do, read from its operator's signature."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from lampwork.ir.graph import Node, Value
from lampwork.ir.kinds import RESHAPERS, Kind
from lampwork.ir.literals import is_array
from lampwork.ir.schema import Schema, kind_of_constant
from lampwork.ir.types import ANY, BOOL, FLOAT, INT, SCALAR, TENSOR, NamedType, TensorType, Type
from lampwork.ops.builtins.table import builtin_named, find_builtin
from lampwork.ops.custom import USER_DEFINED
from lampwork.ops.symbolic.table import overloads


@dataclass(frozen=True, slots=True)
class Behaviour:
    shared: tuple[int, ...] = ()  # The inputs that an output may be, be a view of, or hold.
    written: tuple[int, ...] = ()
    stores: bool = False  # It may put its other inputs into its first.
    effect: bool = False  # It must run, and in order: it draws, prints or raises.
    opaque: bool = False  # It may keep, write or return its inputs, and all that callers reach.
    reshapes: bool = False  # It may change the sizes or strides of a tensor object.
    compares: bool = False  # It may ask whether an input is the same object as another.
    switches_mode: bool = False  # It may change grad mode, autocast or the default dtype.
    number: Type | None = None  # The type of its result, if that is sure to be a number.

    @property
    def is_pure(self) -> bool:
        """Whether it only computes a result. It may still raise."""
        return not (self.written or self.effect or self.opaque)


PURE = Behaviour()
PASSES_ON = Behaviour(shared=(0,))
_PYTHON = Behaviour(opaque=True, reshapes=True, compares=True)
_MODE_SWITCH = Behaviour(opaque=True, reshapes=True, compares=True, switches_mode=True)


def aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


CONSTRUCTS = frozenset({Kind.LIST_CONSTRUCT, Kind.TUPLE_CONSTRUCT})
UNPACKS = frozenset({Kind.LIST_UNPACK, Kind.TUPLE_UNPACK})
OPERANDS = CONSTRUCTS | {Kind.CONSTANT}  # They spell out arguments, and cost nothing to run.
IDENTITY_TESTS = aten("__is__ __isnot__")

_BY_KIND = {
    **dict.fromkeys((Kind.CONSTANT, Kind.UNINITIALIZED, Kind.IF, Kind.LOOP), PURE),
    **dict.fromkeys((*UNPACKS, Kind.UNCHECKED_CAST), PASSES_ON),
    **dict.fromkeys(("aten::__getitem__", Kind.TUPLE_INDEX), PASSES_ON),
    **dict.fromkeys((Kind.RAISE, Kind.PRINT, "aten::warn"), Behaviour(effect=True)),
    **dict.fromkeys((Kind.PYTHON_OP, Kind.HOST_CALL, Kind.ENTER, Kind.EXIT), _MODE_SWITCH),
    **dict.fromkeys((Kind.ENTER_AUTOCAST, Kind.EXIT_AUTOCAST), _MODE_SWITCH),
    **dict.fromkeys(IDENTITY_TESTS, Behaviour(compares=True, number=BOOL)),
    **dict.fromkeys(aten("len Int IntImplicit __range_length"), Behaviour(number=INT)),
    **dict.fromkeys(aten("Float FloatImplicit"), Behaviour(number=FLOAT)),
    **dict.fromkeys((*aten("Bool __not__"), Kind.ISINSTANCE), Behaviour(number=BOOL)),
    "aten::set_grad_enabled": Behaviour(effect=True, switches_mode=True),
    "aten::is_grad_enabled": Behaviour(effect=True, number=BOOL),
    Kind.IS_AUTOCAST_ENABLED: Behaviour(effect=True, number=BOOL),
    Kind.AUTOCAST_DTYPE: Behaviour(effect=True),
    Kind.SET_ATTR: Behaviour(opaque=True),
    Kind.GET_ATTR: Behaviour(opaque=True),  # It may be a property.
    Kind.NUM_TO_TENSOR: PURE,
    Kind.DTYPE: PURE,
    Kind.DEVICE: PURE,
}
_ONLY_MOVE_ITEMS = aten("append insert extend list slice add add_ mul copy") | {Kind.TUPLE}
_EMPTY_CONTAINERS = aten("list dict") | {Kind.DICT_CONSTRUCT}
_RANDOM_FACTORIES = aten("rand randn randint randperm rand_like randn_like randint_like")
_RANDOM_FILLS = aten("normal_ uniform_ bernoulli_ random_ exponential_")
# With one of these set, an operator draws or updates statistics, which no signature admits.
_SWITCHES = frozenset({"train", "training", "use_input_stats", "dropout_p", "max_norm", "inplace"})
_NUMBER_TYPES = {"int": INT, "float": FLOAT, "bool": BOOL, "Scalar": SCALAR}
_TRANSPARENT_TYPES = frozenset(
    {*_NUMBER_TYPES, "str", "NoneType", "Device", "List", "Tuple", "Dict"}
)


def behaviour_of(node: Node) -> Behaviour:
    """Declared types only pick among signatures. A call that fits none may do anything."""
    kind, everything = node.kind, tuple(range(len(node.inputs)))
    if node.blocks and kind not in (Kind.IF, Kind.LOOP):
        return _MODE_SWITCH
    if kind == "aten::_set_item" and len(node.inputs) == 3:
        container, key, _ = (value.type for value in node.inputs)
        # A tensor copies the value, but an unannotated parameter may turn out to be a list.
        stores = container == TENSOR or not isinstance(container, TensorType)
        return Behaviour((0,), (0,), stores, compares=stores and key != INT)
    if kind == Kind.GET_ATTR and node.attributes.get("name") == "cell_contents":
        return PASSES_ON  # Reading a captured variable runs no code.
    if kind in _BY_KIND and "out" not in node.keywords:
        return _BY_KIND[kind]
    if kind in CONSTRUCTS or (kind in _EMPTY_CONTAINERS and not node.inputs):
        return Behaviour(shared=everything)
    if kind == Kind.CALL_METHOD and node.attributes.get("name") in ("__enter__", "__exit__"):
        return _MODE_SWITCH
    if kind in (Kind.CALL_FUNCTION, Kind.CALL_METHOD):
        return _PYTHON
    types = [value.type for value in node.inputs]
    builtin = builtin_named(kind)
    if (
        builtin
        and types
        and "out" not in node.keywords
        and find_builtin(kind, types, _is_tensor_type)
    ):
        operands = types if overloads(kind) else types[:1]
        if any(isinstance(t, NamedType) and t.name not in _TRANSPARENT_TYPES for t in operands):
            return Behaviour(opaque=True, compares=True)  # It may run a method of the user's.
        written = (0,) if builtin.mutates else ()
        compares = kind not in _ONLY_MOVE_ITEMS
        return Behaviour(everything, written, builtin.mutates, builtin.effect, compares=compares)
    # A user's operator may be defined again, with another signature.
    behaviour = _operator_behaviour.__wrapped__ if kind in USER_DEFINED else _operator_behaviour
    return behaviour(kind, tuple(map(_sketch, node.inputs)), node.keywords)


def behaviour_with(node: Node, operands: Sequence[object]) -> Behaviour:
    """What a tensor operator does with these real operands."""
    if node.kind in _BY_KIND and "out" not in node.keywords:
        return _BY_KIND[node.kind]
    found = _operator_behaviour(node.kind, tuple(map(_sketch_of_real, operands)), node.keywords)
    # A norm's signature marks its statistics as written, but they are so only in training.
    is_evaluating = node.kind.endswith("_norm") and not found.effect and "out" not in node.keywords
    return replace(found, written=()) if is_evaluating else found


def _sketch_of_real(operand: object) -> tuple[str, bool]:
    if is_array(operand):
        return "Tensor", False
    if isinstance(operand, (list, tuple)):
        kinds = {_sketch_of_real(item)[0] for item in operand}
        return f"{kinds.pop() if len(kinds) == 1 else ANY.name}[]", False
    kind = kind_of_constant(operand)
    return (kind, not operand) if kind else (ANY.name, False)


def _is_tensor_type(type: object) -> bool:
    return isinstance(type, TensorType)


def kind_of_value(value: Value) -> str:
    return _sketch(value)[0]


def _sketch(value: Value) -> tuple[str, bool]:
    """A value's type as signatures name it, and whether it is sure to be false."""
    if value.node.kind == Kind.CONSTANT:
        constant = value.node.attributes["value"]
        if kind := kind_of_constant(constant):
            return kind, not constant
        if is_array(constant):
            return "Tensor", False
    return _kind_of_type(value.type), False


def _kind_of_type(type: Type) -> str:
    if isinstance(type, TensorType):
        return "Tensor"
    if type.name == "Optional" and type.parameters:
        return _kind_of_type(type.parameters[0])
    if type.name in ("List", "Tuple"):
        kinds = set(map(_kind_of_type, type.parameters))
        kind = kinds.pop() if len(kinds) == 1 else ANY.name
        return f"{ANY.name if kind.endswith('[]') else kind}[]"
    return type.name


@dataclass(frozen=True, slots=True)
class _Argument:
    position: int
    kind: str
    is_false: bool


@lru_cache(4096)
def _operator_behaviour(
    kind: str, sketches: tuple[tuple[str, bool], ...], keywords: tuple[str, ...]
) -> Behaviour:
    arguments = [_Argument(position, *sketch) for position, sketch in enumerate(sketches)]
    count = len(arguments) - len(keywords)
    named = dict(zip(keywords, arguments[count:], strict=True))
    fitting = [
        _declared_behaviour(operator.schema, bound)
        for operator in overloads(kind)
        if (bound := operator.schema.bind(arguments[:count], named, lambda a: a.kind)) is not None
    ]
    if fitting and kind not in RESHAPERS and (not sketches or sketches[0][0] != ANY.name):
        numbers = {behaviour.number for behaviour in fitting}
        return Behaviour(
            shared=tuple({position for one in fitting for position in one.shared}),
            written=tuple({position for one in fitting for position in one.written}),
            effect=any(one.effect for one in fitting) or kind in _RANDOM_FACTORIES | _RANDOM_FILLS,
            number=numbers.pop() if len(numbers) == 1 else None,
        )
    if kind in _RANDOM_FACTORIES and all(name != "Tensor" for name, _ in sketches[1:]):
        return Behaviour(effect=True)
    if kind in _RANDOM_FILLS:
        return Behaviour(shared=(0,), written=(0,), effect=True)
    keeps_shape = any(o.schema.parameters[0].written for o in overloads(kind) if sketches)
    reshapes = kind in RESHAPERS or "out" in keywords or (kind.endswith("_") and not keeps_shape)
    # TorchScript prints `out` by position, after the arguments of the plain form.
    out_by_position = bool(overloads(kind)) and len(sketches) > 1 and sketches[-1][0] == "Tensor"
    return Behaviour(opaque=True, reshapes=reshapes or (out_by_position and not fitting))


def _declared_behaviour(schema: Schema, bound: list[object]) -> Behaviour:
    pairs = list(zip(schema.parameters, bound, strict=True))
    given = [(parameter, a) for parameter, a in pairs if isinstance(a, _Argument)]
    if any(
        not argument.is_false if isinstance(argument, _Argument) else argument
        for parameter, argument in pairs
        if parameter.name in _SWITCHES
    ):
        written = [a for p, a in given if p.written or p.name.startswith("running_")]
        tensors = tuple(a.position for parameter, a in given if parameter.type == "Tensor")
        in_place = tensors if any(p.name in ("max_norm", "inplace") for p, _ in given) else ()
        return Behaviour(tensors, (*(a.position for a in written), *in_place), effect=True)
    (result, *more) = schema.results or (None,)
    return Behaviour(
        shared=tuple(argument.position for parameter, argument in given if parameter.alias),
        written=tuple(argument.position for parameter, argument in given if parameter.written),
        effect=not schema.results or any(p.type == "Generator" for p in schema.parameters),
        number=None if more or result is None or result.is_list else _NUMBER_TYPES.get(result.type),
    )
