"""Speaks of a call's objects in plain data, which means the same in another process.

Objects are numbered as they are met. A *description* holds all that the specialiser can find out
about a value by itself, and goes into a key. A *reference* is enough to get the value again.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from enum import Enum, EnumType
from functools import reduce
from importlib import import_module
from operator import attrgetter
from types import FunctionType, NoneType
from typing import Any, TypeAlias

from lampwork.errors import Source
from lampwork.frontend.constants import is_identified
from lampwork.hosts.torch.constants import from_torch
from lampwork.hosts.torch.loaded import is_tensor_metaclass
from lampwork.hosts.torch.values import to_torch
from lampwork.ir.dtypes import Device, DType, Layout, MemoryFormat
from lampwork.ir.expr import Expr, Var
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.fragment import Fragment
from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.ir.types import NamedType, TensorType
from lampwork.ops.builtins.objects import Bound, bound_class
from lampwork.ops.symbolic.closures import Closure
from lampwork.ops.symbolic.host_calls import (
    ConstantForm,
    ContainerForm,
    NumberForm,
    OperandForm,
    Sample,
    TensorForm,
)
from lampwork.ops.symbolic.host_objects import HostObject, OperatorResults, results_class
from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.system.disk_cache import digest

# Numbers, texts and bytes, in tuples and lists: what `digest` takes.
Description: TypeAlias = object

ATOMS = frozenset({type(None), int, str, bytes})  # Equal ones cannot be told apart.
_ENUMS = (DType, Layout, MemoryFormat)
_FORMS = (ConstantForm, ContainerForm, NumberForm, OperandForm, TensorForm)
RECORDS = frozenset({Source, Device, NamedType, TensorType, *_FORMS})
_NAMEABLE_PACKAGES = ("builtins", "collections", "lampwork", "sys", "torch")
# Their code depends on nothing but the values that it is given.
_PURE_PACKAGES = ("builtins", "collections", "_collections", "enum", "types", "lampwork")
# What the specialiser reads of a class, beside the names and kinds of its members.
_CLASS_FACTS = ("_fields", "__match_args__", "how", "detail")
_IS_HEAP_TYPE = 1 << 9
_NODE_STRUCTURE = ("attributes", "block", "blocks", "inputs", "outputs", "next", "previous")
NODE_FACTS = tuple(slot for slot in Node.__slots__ if slot not in _NODE_STRUCTURE)
_node_facts = attrgetter(*NODE_FACTS)


class Unkeyable(Exception):
    """Something that may shape the code cannot be put in a key."""


class Catalogue:
    def __init__(self) -> None:
        self._objects: list[object] = []
        self._numbers: dict[int, int] = {}
        self._described: set[int] = set()
        self._behaviours: dict[type, bytes] = {}
        self._digests: dict[int, tuple[object, bytes]] = {}
        # The nodes and values of the code that has been described. Few calls need their numbers.
        self._unnumbered: list[Graph | Fragment] = []
        self._parts: dict[Node | Value, int] = {}
        self._parts_in_order: list[Node | Value] = []

    def __contains__(self, value: object) -> bool:
        return id(value) in self._numbers

    def _number(self, value: object) -> int:
        number = self._numbers.setdefault(id(value), len(self._objects))
        if number == len(self._objects):
            self._objects.append(value)
        return number

    def has_part(self, part: Node | Value) -> bool:
        self._number_parts()
        return part in self._parts

    def _number_parts(self) -> None:
        for code in self._unnumbered:
            for part in _parts_of(code):
                if self._parts.setdefault(part, len(self._parts)) == len(self._parts_in_order):
                    self._parts_in_order.append(part)
        self._unnumbered.clear()

    def _by_value(self, value: Any, inner: Callable[[Any], Description]) -> Description:
        """None for what is not plain data. `inner` speaks of its parts."""
        kind = type(value)
        if kind is bool:
            return "bool", int(value)
        if kind in (float, complex):
            return kind.__name__, struct.pack("dd", value.real, value.imag)
        if kind in (tuple, list, frozenset):
            return kind.__name__, *map(inner, value)
        if kind in (slice, range):
            return kind.__name__, inner(value.start), inner(value.stop), inner(value.step)
        if kind in _ENUMS:
            return "member", kind.__name__, value.name
        if kind in RECORDS:
            return "fields", kind.__name__, *(inner(getattr(value, f.name)) for f in fields(kind))
        if kind is Closure:  # Nobody is asked about what it holds, so all of that must be here.
            _require(value.is_ours, f"`{value.name}` is defined outside lampwork")
            return "closure", *map(self.reference, (value.name, value.define, value.data))
        return ("ellipsis",) if value is ... else None

    def _mention(self, value: object) -> Description:
        """Of an object in a graph, only which it is: the specialiser has to ask for the rest."""
        if type(value) in ATOMS:
            return value
        if type(value) in RECORDS:
            if id(value) not in self._digests:
                self._digests[id(value)] = value, digest(self._by_value(value, self._mention))
            return ("digest", self._digests[id(value)][1])
        return self._by_value(value, self._mention) or ("object", self._number(value))

    def describe_code(self, code: Graph | Fragment) -> Description:
        numbers: dict[Value, int] = {}
        mention = self._mention

        def defined(values: Iterable[Value]) -> list[Description]:
            return [(numbers.setdefault(x, len(numbers)), mention(x.type)) for x in values]

        def step(node: Node) -> Description:
            if node.kind == "aten::hash":
                raise Unkeyable("hashes differ from process to process")
            attributes = [(name, mention(value)) for name, value in node.attributes.items()]
            if _is_only_searched(node):
                attributes = [("names", sorted(node.attributes["value"]))]
            facts = [*map(mention, _node_facts(node))], attributes
            operands = [numbers[value] for value in node.inputs]
            return facts, operands, [*map(block, node.blocks)], defined(node.outputs)

        def block(part: Block | Fragment) -> Description:
            inputs, nodes = part.inputs, part.nodes() if isinstance(part, Block) else part.nodes
            return defined(inputs), [*map(step, nodes)], [numbers[x] for x in part.outputs]

        self._unnumbered.append(code)
        whole = code if isinstance(code, Graph) else code.whole
        return whole and whole.believes_inputs, block(code)

    def describe(self, value: Any) -> Description:
        """`value` is as the specialiser sees it."""
        kind, describe = type(value), self.describe
        if kind in ATOMS:
            return value
        if (plain := self._by_value(value, describe)) is not None:
            return plain
        if kind is dict:
            return "dict", *map(describe, value.items())
        if isinstance(value, tuple):
            return "record", self._data_class(kind), *map(describe, value)
        if kind is Sym:
            return "symbol", describe(value.expr)
        if isinstance(value, Expr) and not isinstance(value, Var):
            return "expr", str(value.op), *map(describe, (value.dtype, value.args, value.payload))
        if isinstance(value, type) and type(value) not in (type, EnumType):
            _require(is_tensor_metaclass(type(value)), "a metaclass decides what is an instance")
        return self._once(value, self._describe_object)

    def describe_samples(self, samples: Sequence[Sample] | None) -> Description:
        """A sample knows an object by its id, which is of no use in another process."""

        def portable(sample: Sample) -> object:
            known = self._numbers
            numbers = [[[known[n]] if n in known else n for n in row] for row in sample.numbers]
            return sample.grad_enabled, sample.kinds, numbers, sample.form, sample.values

        return self.reference(samples and [*map(portable, samples)])

    def _once(self, value: object, describe: Callable[[Any], Description]) -> Description:
        number = self._number(value)
        if number in self._described:
            return "object", number
        self._described.add(number)
        return "object", number, describe(value)

    def _describe_object(self, value: object) -> Description:
        facts: object
        if isinstance(value, type):
            return self._describe_class(value)
        if isinstance(value, HostObject):
            real, handle = value.value, value.handle
            _require(real.__class__ is type(real), "an object passes for one of another class")
            name = handle.name if handle and not handle.fixed else None
            return name, self._number(real), self._once(type(real), self._describe_class)
        if isinstance(value, Tensor):
            return self.describe(value.buffer), [*map(self._number, value.grad_sources)]
        if isinstance(value, Buffer):
            facts = value.origin.name, *value.owner, str(value.device), value.is_encoded
        elif isinstance(value, Var):
            facts = value.dtype, value.hint, value.low, value.high, value.entry
        elif isinstance(value, Enum):
            return self._data_class(type(value)), self.describe((value.name, value.value))
        elif isinstance(value, Graph):
            facts = None  # Its nodes count once it is inlined.
        else:
            _require(is_identified(value), f"a {type(value).__name__} has rules of its own")
            facts = type(value).__name__, getattr(value, "__name__", None)
        return self.describe(facts)

    def _describe_class(self, cls: type) -> Description:
        names = cls.__module__, cls.__qualname__, cls.__name__
        bases = [self._once(base, self._describe_class) for base in cls.__bases__]
        if not cls.__flags__ & _IS_HEAP_TYPE:
            return names, bases
        own = vars(cls)
        members = sorted(
            (str(k), type(x).__name__, hasattr(type(x), "fset")) for k, x in own.items()
        )
        facts = [self._mention(own.get(name)) for name in _CLASS_FACTS]
        facts.append([*own.get("__dataclass_fields__", ())])
        if isinstance(cls, EnumType):
            facts += [self.describe(member) for member in cls.__members__.values()]  # type: ignore[var-annotated]
        return names, bases, members, facts

    def _data_class(self, cls: type) -> Description:
        """Builtins are folded on its instances, which would run any code that it has."""
        if cls not in self._behaviours:
            members = [pair for base in cls.__mro__ for pair in vars(base).items()]
            _require(all(_is_pure(x) for _, x in members), f"{cls.__name__} has code of its own")
            choices = [(name, choice) for name, x in members if (choice := _choice(x))]
            self._behaviours[cls] = digest(choices)
        return self._behaviours[cls], self._once(cls, self._describe_class)

    def reference(self, value: Any) -> Hashable:
        kind, refer = type(value), self.reference
        if kind in ATOMS:
            return value  # type: ignore[no-any-return]
        if value in self:
            return "object", self._number(value)
        if (plain := self._by_value(value, refer)) is not None:
            return plain
        if kind is dict:
            return "dict", *map(refer, value.items())
        if kind in (Node, Value) and self.has_part(value):
            return "part", self._parts[value]
        if value is NoneType:  # It has no name among the builtins.
            return ("NoneType",)
        if kind is HostObject and value.handle is None:
            return "outside", refer(value.value)
        if (ours := from_torch(value)) is not value:
            return "torch", refer(ours)
        if isinstance(value, tuple) and kind.__module__ != "torch":
            return "record", refer(kind), *map(refer, value)
        if isinstance(value, type) and value.__bases__ == (Bound,):
            recipe = value.how, value.detail  # type: ignore[attr-defined]
            if bound_class(*recipe) is value:
                return "bound", *map(refer, recipe)
        if isinstance(value, type) and value.__bases__[1:] == (OperatorResults,):
            return "results", value.__name__, refer(value._fields)  # type: ignore[attr-defined]
        with suppress(AttributeError, KeyError):
            module, name = value.__module__, value.__qualname__
            is_open = module.partition(".")[0] in _NAMEABLE_PACKAGES and module in sys.modules
            if is_open and _named(module, name) is value:
                return "named", module, name
        what = f"the class {value.__name__}" if isinstance(value, type) else f"a {kind.__name__}"
        raise Unkeyable(f"{what} cannot be found again in another process")

    def find(self, reference: object) -> Any:
        if type(reference) is not tuple:
            return reference
        if reference[0] == "object":
            return self._objects[reference[1]]
        if reference[0] == "part":
            self._number_parts()
            return self._parts_in_order[reference[1]]
        return _MAKERS[reference[0]](*map(self.find, reference[1:]))


def _parts_of(code: Block | Fragment) -> Iterator[Node | Value]:
    yield from code.inputs
    for node in code.nodes() if isinstance(code, Block) else code.nodes:
        yield node
        yield from node.outputs
        for block in node.blocks:
            yield from _parts_of(block)


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise Unkeyable(reason)


def is_set_of_names(value: object) -> bool:
    return type(value) is frozenset and all(type(item) is str for item in value)


def _is_only_searched(node: Node) -> bool:
    """Whether it is a set whose order, which differs from process to process, is never seen."""
    if not is_set_of_names(node.attributes.get("value")):
        return False
    return all(user.kind == "aten::__contains__" and not n for user, n in node.output.uses)


def _code_of(member: object) -> object:
    return getattr(member, "fget", None) or getattr(member, "__func__", member)


def _choice(member: object) -> str:
    """Which of Python's own functions a class has taken, or which option, such as a flag's
    boundary."""
    if isinstance(member, Enum):
        return str(member._name_)
    return str(getattr(_code_of(member), "__qualname__", ""))


def _is_pure(member: object) -> bool:
    if isinstance(code := _code_of(member), FunctionType):
        home = code.__globals__.get("__name__", "")
        is_generated = "_tuple_new" in code.__globals__  # By `namedtuple`.
        return bool(home.partition(".")[0] in _PURE_PACKAGES or is_generated)
    is_inert = not callable(code) and not hasattr(type(code), "__get__")
    return is_inert or type(code).__module__ in _PURE_PACKAGES


def _named(module: str, name: str) -> object:
    return reduce(getattr, name.split("."), import_module(module))


_CLASSES: dict[str, Any] = {cls.__name__: cls for cls in (*_ENUMS, *RECORDS)}
_MAKERS: dict[str, Callable[..., Any]] = {
    "bool": bool,
    "float": lambda data: struct.unpack("dd", data)[0],
    "complex": lambda data: complex(*struct.unpack("dd", data)),
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "frozenset": lambda *items: frozenset(items),
    "dict": lambda *items: dict(items),
    "slice": slice,
    "range": range,
    "member": lambda enum, name: _CLASSES[enum][name],
    "fields": lambda cls, *values: _CLASSES[cls](*values),
    "ellipsis": lambda: ...,
    "NoneType": lambda: NoneType,
    "closure": Closure,
    "outside": HostObject,
    "torch": to_torch,
    "record": lambda cls, *items: tuple.__new__(cls, items),
    "bound": bound_class,
    "results": results_class,
    "named": _named,
}
