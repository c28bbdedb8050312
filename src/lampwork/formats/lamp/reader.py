"""Makes the values that a file describes. None of its code is run, and nothing is imported."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from functools import partial, partialmethod
from inspect import Parameter, Signature
from typing import Any

from lampwork.formats import classes
from lampwork.formats.classes import ArchiveClass, ArchiveModule
from lampwork.formats.lamp import vocabulary
from lampwork.formats.lamp.encoded_weights import EncodedWeights
from lampwork.formats.lamp.graphs import Graphs, Json, Watcher, at, names, typed
from lampwork.formats.nesting import DEEPEST_NESTING, Allowance, items_of
from lampwork.formats.tensors import Bytes, Placement, Tensors
from lampwork.frontend.lowering.builder import Builder
from lampwork.frontend.lowering.function import Default, Function, captured_at
from lampwork.hosts.torch.values import to_numpy
from lampwork.ir.dtypes import Device, DType
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ops.builtins.objects import ArchiveObject, Bound, is_special, new_bound_class
from lampwork.ops.quantized_packing import checked, packed
from lampwork.ops.quantized_values import Layer, Quantized
from lampwork.runtime.weights.ownership import Encodings

# Runs a function on an instance and further arguments, for Python's operators and properties.
Run = Callable[..., Any]

MODULE = "saved"
MOST_ANCESTORS = 64

_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float, "complex": complex, "bytes": bytes.fromhex, "device": Device.parse,
}  # fmt: skip
_PARAMETER_KINDS = {
    name: getattr(Parameter, name.upper())
    for name in (
        "positional_only", "positional_or_keyword", "var_positional", "keyword_only", "var_keyword",
    )
}  # fmt: skip
_VIEWS = (None, Kind.TUPLE, Kind.SIZE)


class Reader:
    """Whatever can be changed is made empty and filled later, so values may refer to each other."""

    def __init__(self, storages: Mapping[str, Bytes], tensors: Tensors, size: int) -> None:
        self._storages, self._tensors = storages, tensors
        self._allowance = Allowance(size, _parts_of)
        self._entries: Sequence[Json] = ()
        self._made: dict[int, Any] = {}
        self._later: deque[Callable[[], object]] = deque()
        self._is_lazy = False
        self._classes: list[Any] = []
        self._boolean: set[str] = set()
        self._depth = 0
        self.encodings: Encodings = []

    def read(self, program: Json, run: Run | None, on_edit: Watcher | None = None) -> Any:
        """Without `run`, its classes have no operators and properties that Python can see.
        `on_edit` is for a file that is known to be sound, as in `Graphs`."""
        self._entries = typed(program["values"], list)
        with EncodedWeights(self._storages, self._entries) as self._encoded_weights:
            self._graphs, self._is_lazy = Graphs(program, self._value, on_edit), bool(on_edit)
            if self._is_lazy:
                self.values()  # So that reading a graph later makes none.
            else:
                self._graphs.read_all()
            root = self._value(program["root"])
            while self._later:
                self._later.popleft()()
        if not self._is_lazy:
            self._allowance.check([*self._made.values()])
        if not isinstance(root, ArchiveModule) and type(root) is not Function:
            raise ValueError("it holds neither a module nor a function")
        if run:
            for cls in self._classes:
                _connect(cls, run)
        return root

    def values(self) -> list[Any]:
        """All that the file describes, in its order."""
        return [self._value([position]) for position in range(len(self._entries))]

    def _value(self, reference: object) -> Any:
        if not isinstance(reference, list | dict):
            return reference
        (position,) = reference
        entry = at(self._entries, position)
        if position not in self._made:
            if self._depth == DEEPEST_NESTING:
                raise ValueError(f"its data nests more than {DEEPEST_NESTING} deep")
            self._depth += 1
            self._made[position] = self._make(entry["kind"], entry)
            self._depth -= 1
        return self._made[position]

    def _values(self, references: object) -> list[Any]:
        return [self._value(reference) for reference in typed(references, list)]

    def _keys(self, references: object) -> list[Any]:
        """Hashing a value walks all of it."""
        self._allowance.check(keys := self._values(references))
        return keys

    def _attributes(self, table: Json) -> dict[str, Any]:
        if any(map(is_special, typed(table, dict))):
            raise ValueError("an attribute has a name that is reserved")
        return {name: self._value(reference) for name, reference in table.items()}

    def _instance_of(self, cls: Any, reference: object) -> Any:
        if not isinstance(value := self._value(reference), cls):
            raise ValueError("it is malformed: a value is of the wrong kind")
        return value

    def _subclass_of(self, base: Any, reference: object) -> Any:
        if not issubclass(cls := self._instance_of(type, reference), base):
            raise ValueError("it is malformed: a class is of the wrong kind")
        return cls

    def _make(self, kind: str, entry: Json) -> Any:
        made: Any
        if kind in _FROM_TEXT:
            return _FROM_TEXT[kind](typed(entry["text"], str))
        if kind in vocabulary.ENUMS:
            return _member(vocabulary.ENUMS[kind], entry["name"])
        if kind in vocabulary.SEQUENCES:
            items = (self._keys if kind == "frozenset" else self._values)(entry["items"])
            return vocabulary.SEQUENCES[kind](items)
        if kind in vocabulary.MAPPINGS:
            made = vocabulary.MAPPINGS[kind]()
            self._later.append(partial(self._fill_mapping, made, entry))
            return made
        match kind:
            case "named":
                return vocabulary.NAMED[entry["name"]]
            case "slice" | "range":
                return (slice if kind == "slice" else range)(*self._values(entry["items"]))
            case "tensor":
                return self._tensor(entry, self._storages[entry["storage"]])
            case "encoded_tensor":
                encoded, data = self._encoded_weights.read(entry, _member(DType, entry["dtype"]))
                made = self._tensor(entry | {"offset": 0}, data)
                self.encodings.append((made, encoded))
                return made
            case "quantized":
                return checked(Quantized(*self._values(entry["items"])))
            case "packed":
                layers = [Layer(*to_numpy(self._values(x))) for x in typed(entry["layers"], list)]
                return packed(entry["layer"], layers, entry["reduce_range"])
            case "numpy_scalar":
                number = self._instance_of((int, float), entry["value"])
                return _member(DType, entry["dtype"]).numpy.type(number)
            case "list":
                made = []
                self._later.append(lambda: made.extend(self._values(entry["items"])))
                return made
            case "object":
                made = object.__new__(self._subclass_of(ArchiveClass, entry["class"]))
                self._later.append(lambda: vars(made).update(self._attributes(entry["attributes"])))
                return made
            case "record":
                cls = self._subclass_of(Bound | ArchiveObject, entry["class"])
                return tuple.__new__(cls, self._values(entry["items"]))
            case "member":
                return self._subclass_of(ArchiveObject, entry["class"]).__members__[entry["name"]]
            case "operator" if entry["view"] in _VIEWS:
                return vocabulary.Operator(typed(entry["name"], str), entry["view"])
            case "function":
                return self._function(entry)
            case "closure_class" | "partial_class":
                function = self._instance_of(Function, entry["function"])
                return new_bound_class(kind.removesuffix("_class"), function)
            case "error_class" if issubclass(base := vocabulary.NAMED[entry["base"]], Exception):
                return type(entry["name"], (base,), {"__module__": MODULE})
            case "enum_class" | "record_class" | "object_class" | "module_class":
                made = self._class(kind, typed(entry["name"], str), entry)
                self._later.append(partial(self._fill_class, made, entry))
                self._classes.append(made)
                return made
        raise ValueError(f"it is malformed: it has a value of the kind {kind!r:.40}")

    def _fill_mapping(self, mapping: dict[Any, Any], entry: Json) -> None:
        mapping.update(zip(self._keys(entry["keys"]), self._values(entry["items"]), strict=True))

    def _tensor(self, entry: Json, data: Bytes) -> Any:
        dtype = _member(DType, entry["dtype"])
        if dtype is DType.BOOL and entry["storage"] not in self._boolean:
            self._boolean.add(entry["storage"])
            if data.max(initial=0) > 1:
                raise ValueError("a boolean tensor holds something other than 0 and 1")
        place = Placement(entry["offset"], entry["sizes"], entry["strides"])
        storage = self._tensors.storage(data, dtype)
        tensor = self._tensors.view(storage, place, entry.get("requires_grad") is True)
        if entry.get("parameter"):
            self._tensors.mark_as_parameter(tensor)
        return tensor

    def _function(self, entry: Json) -> Function:
        function = Function(typed(entry["name"], str), Signature(), lambda _: None)
        function.captured = typed(entry["captured"], int)
        self._later.append(partial(self._fill_function, function, entry))
        return function

    def _fill_function(self, function: Function, entry: Json) -> None:
        function.signature = Signature([*map(self._parameter, entry["parameters"])])
        function.define(partial(self._graphs.at, entry["graph"]))
        if "entry" in entry:
            function.entry = self._instance_of(Function, entry["entry"])
        count = function.captured + len(function.signature.parameters)
        if not self._is_lazy and (function.captured < 0 or len(function.graph.inputs) != count):
            raise ValueError(f"it is malformed: `{function.name}` does not fit its graph")

    def _parameter(self, entry: Json) -> Parameter:
        default: Any = Parameter.empty
        if "captured" in entry:
            default = Default(partial(captured_at, typed(entry["captured"], int)))
        elif "default" in entry:
            default = Default(partial(_computed_by, self._graphs.at(entry["default"])))
        return Parameter(entry["name"], _PARAMETER_KINDS[entry["kind"]], default=default)

    def _class(self, kind: str, name: str, entry: Json) -> Any:
        if kind == "record_class":
            return classes.record_class(name, MODULE, names(entry["fields"]))
        if kind == "enum_class":
            members = self._attributes(entry["members"])
            self._allowance.check([*members.values()])
            return classes.enum_class(name, MODULE, members, entry["base"])
        bases = [self._subclass_of(ArchiveClass, base) for base in entry["bases"]]
        if sum(len(base.__mro__) for base in bases) > MOST_ANCESTORS:
            raise ValueError(f"{name} has more than the limit of {MOST_ANCESTORS} ancestors")
        is_module = kind == "module_class"
        lists = vocabulary.NAME_LISTS.items() if is_module else ()
        facts = {held: names(entry[listed]) for listed, held in lists}
        return classes.object_class(name, MODULE, bases, is_module, facts)

    def _fill_class(self, cls: Any, entry: Json) -> None:
        for table in ("methods", "getters", "setters"):
            items = typed(entry[table], dict).items()
            setattr(cls, f"__{table}__", {k: self._instance_of(Function, v) for k, v in items})
        if any(map(is_special, cls.__getters__)):
            raise ValueError("a property has a name that is reserved")
        if issubclass(cls, ArchiveClass):
            cls.__constants__ = self._attributes(entry["constants"])
            for name, value in cls.__constants__.items():
                setattr(cls, name, value)
            classes.check_hooks(cls)


def _connect(cls: Any, run: Run) -> None:
    """Let Python's operators and `getattr` find what the class's tables hold."""

    def call(instance: Any, function: Function, *args: Any) -> Any:
        result = run(function, instance, *args)
        return iter(result) if function is cls.__methods__.get("__iter__") else result

    for name, getter in cls.__getters__.items() if not issubclass(cls, Enum | tuple) else ():
        setter = partial(run, cls.__setters__[name]) if name in cls.__setters__ else None
        setattr(cls, name, property(partial(run, getter), setter))
    operators = cls.__methods__.keys() & vocabulary.OPERATOR_METHODS
    if issubclass(cls, tuple) and not cls._fields:
        # Whatever walks a tuple must find its items. The file's code still gets the methods.
        operators -= {*vocabulary.CONTAINER_METHODS}
    for name in operators:
        setattr(cls, name, partialmethod(call, cls.__methods__[name]))


def _member(enum: Any, name: Any) -> Any:
    if (member := enum[typed(name, str).upper()]) < 0:
        raise KeyError(name)
    return member


def _computed_by(graph: Graph, builder: Builder, _: Sequence[Value]) -> Value:
    return builder.emit(Kind.CALL_FUNCTION, graph=graph)


def _parts_of(value: object) -> Collection[object]:
    """Objects may refer to each other in a ring, but no module may be its own submodule."""
    if isinstance(value, ArchiveModule):
        return [part for part in vars(value).values() if isinstance(part, ArchiveModule)]
    return items_of(value)
