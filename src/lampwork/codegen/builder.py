"""A small typed builder for LLVM's text form.

Types are their LLVM spellings. Mutable state lives in `Variable`s, which LLVM turns back into
registers, so templates read as ordinary loops and branches and never write a phi.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

I1, I8, I32, I64, PTR, VOID = "i1", "i8", "i32", "i64", "ptr", "void"
WORD = 8
# What depends on the target is in a group, which is spelt out when the text is compiled.
TARGET_ATTRIBUTES = "#0"
_ATTRIBUTES = f"nounwind {TARGET_ATTRIBUTES}"
_PAGE_BYTES = 4096
# LLVM may put off making a frame until after an early exit. On x86-64 the loop that probes it
# then overwrites r11, though that may hold a value by then. A store to the frame keeps it first.
_FRAME_AT_ENTRY = ("  %frame = alloca i8", "  store volatile i8 0, ptr %frame")


@dataclass(frozen=True, slots=True)
class Value:
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


Operand = Value | int
NULL = Value(PTR, "null")


def vector(element: str, lanes: int) -> str:
    """One lane is a plain scalar."""
    return element if lanes == 1 else f"<{lanes} x {element}>"


def lanes_of(type: str) -> int:
    return int(type[1 : type.index(" ")]) if type[0] == "<" else 1


def element_of(type: str) -> str:
    return type[type.rindex(" ") + 1 : -1] if type[0] == "<" else type


def mangle(type: str) -> str:
    """How a type is spelt in an intrinsic's name."""
    element = element_of(type)
    short = {"half": "f16", "float": "f32", "double": "f64", PTR: "p0"}.get(element, element)
    return short if lanes_of(type) == 1 else f"v{lanes_of(type)}{short}"


def constant(type: str, number: float) -> Value:
    """A number in every lane. Integers wrap; a `float` must be exact in single precision."""
    element = element_of(type)
    if element in ("float", "double"):
        text = "0x" + struct.pack(">d", number).hex()
    else:
        text = str(int(number) % (1 << int(element[1:])))
    return Value(type, text if type == element else f"splat ({element} {text})")


def constant_vector(element: str, numbers: Sequence[int]) -> Value:
    items = ", ".join(f"{element} {number}" for number in numbers)
    return Value(f"<{len(numbers)} x {element}>", f"<{items}>")


class Module:
    shares_generators = True  # Whether another thread may draw from the same one.

    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self.functions: dict[str, str] = {}

    def add(self, function: Function) -> Value:
        self.functions[function.name] = function.text()
        return Value(PTR, f"@{function.name}")

    @contextmanager
    def define(
        self, name: str, result: str, *parameters: str, exported: bool = False
    ) -> Iterator[Function]:
        """A function that joins the module once its body is written."""
        function = Function(self, name, result, parameters, exported)
        yield function
        self.add(function)

    def words(self, name: str, count: int) -> Value:
        """An exported global of `count` words, zero at first."""
        self.declarations[name] = f"@{name} = global [{count} x i64] zeroinitializer, align 128"
        return Value(PTR, f"@{name}")

    def text(self) -> str:
        external = [text for name, text in self.declarations.items() if name not in self.functions]
        return "\n".join([*external, *self.functions.values()])


class Function:
    """A function being written. A parameter's type may carry attributes: `"ptr noalias"`."""

    def __init__(
        self,
        module: Module,
        name: str,
        result: str,
        parameters: Sequence[str],
        exported: bool = False,
        attributes: str = "",
    ) -> None:
        self.module, self.name, self.result = module, name, result
        self.exported, self.attributes = exported, attributes
        self.signature: list[str] = []
        self.parameters: list[Value] = []
        for parameter in parameters:
            self.add_parameter(parameter)
        self._allocas: list[str] = []
        self._scratch: dict[Hashable, tuple[int, int]] = {}  # Each one's line, and its size.
        self._lines: list[str] = []
        self._count = 0

    def add_parameter(self, type: str) -> Value:
        name = f"%p{len(self.parameters)}"
        self.signature.append(f"{type} {name}")
        self.parameters.append(Value(type.split()[0], name))
        return self.parameters[-1]

    def text(self, name: str = "") -> str:
        linkage = "" if self.exported else "internal "
        head = f"define {linkage}{self.result} @{name or self.name}({', '.join(self.signature)})"
        is_large = sum(size for _, size in self._scratch.values()) > _PAGE_BYTES
        first = _FRAME_AT_ENTRY if is_large or self.exported else ()
        body = [*first, *self._allocas, *self._lines, "  unreachable"]
        return "\n".join([f"{head} {_ATTRIBUTES} {self.attributes} {{", *body, "}\n"])

    def emit(self, type: str, text: str) -> Value:
        """Any instruction, given the type of its result."""
        if type == VOID:
            self._lines.append(f"  {text}")
            return Value(VOID, "")
        self._count += 1
        self._lines.append(f"  %v{self._count} = {text}")
        return Value(type, f"%v{self._count}")

    def binary(self, opcode: str, a: Operand, b: Operand) -> Value:
        a, b = _unify(a, b)
        return self.emit(a.type, f"{opcode} {a}, {b.name}")

    def add(self, a: Operand, b: Operand) -> Value:
        return self.binary("add", a, b)

    def sub(self, a: Operand, b: Operand) -> Value:
        return self.binary("sub", a, b)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self.binary("mul", a, b)

    def compare(self, predicate: str, a: Operand, b: Operand) -> Value:
        a, b = _unify(a, b)
        opcode = "fcmp" if element_of(a.type) in ("float", "double") else "icmp"
        return self.emit(vector(I1, lanes_of(a.type)), f"{opcode} {predicate} {a}, {b.name}")

    def select(self, condition: Value, a: Operand, b: Operand) -> Value:
        a, b = _unify(a, b)
        return self.emit(a.type, f"select {condition}, {a}, {b}")

    def convert(self, opcode: str, value: Value, type: str) -> Value:
        return value if value.type == type else self.emit(type, f"{opcode} {value} to {type}")

    def shuffle(self, a: Value, lanes: Sequence[int], b: Value | None = None) -> Value:
        """Pick lanes out of `a` followed by `b`. Picking one gives a scalar."""
        element = element_of(a.type)
        if len(lanes) == 1:
            return self.emit(element, f"extractelement {a}, i32 {lanes[0]}")
        text = f"shufflevector {a}, {b or a.type + ' poison'}, {constant_vector(I32, lanes)}"
        return self.emit(vector(element, len(lanes)), text)

    def splat(self, value: Value, lanes: int) -> Value:
        """`value` in every lane, unless it is a vector already."""
        if lanes_of(value.type) == lanes:
            return value
        type = vector(value.type, lanes)
        if value.name[0] != "%":
            return Value(type, f"splat ({value})")
        first = self.emit(type, f"insertelement {type} poison, {value}, i32 0")
        text = f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer"
        return self.emit(type, text)

    def offset(self, pointer: Value, count: Operand, element: str = I8) -> Value:
        """The address `count` elements on."""
        count = as_value(count)
        type = vector(PTR, lanes_of(count.type))
        return self.emit(type, f"getelementptr {element}, {pointer}, {count}")

    def load(self, type: str, pointer: Value, align: int = 1) -> Value:
        return self.emit(type, f"load {type}, {pointer}, align {align}")

    def store(self, value: Operand, pointer: Value, align: int = 1) -> None:
        self.emit(VOID, f"store {as_value(value)}, {pointer}, align {align}")

    def load_word(self, type: str, record: Value, index: Operand) -> Value:
        return self.load(type, self.offset(record, index, I64), WORD)

    def store_word(self, value: Operand, record: Value, index: Operand) -> None:
        self.store(value, self.offset(record, index, I64), WORD)

    def load_atomic(self, word: Value) -> Value:
        return self.emit(I64, f"load atomic i64, {word} seq_cst, align {WORD}")

    def store_atomic(self, value: Operand, word: Value, order: str = "seq_cst") -> None:
        self.emit(VOID, f"store atomic {as_value(value)}, {word} {order}, align {WORD}")

    def update_atomic(self, operation: str, word: Value, value: Operand) -> Value:
        """`xchg`, `add` and the like. The result is what the word held before."""
        return self.emit(I64, f"atomicrmw {operation} {word}, {as_value(value)} seq_cst")

    def replace_atomic(self, word: Value, old: Value, new: Value) -> Value:
        """Whether the word still held `old`, and so now holds `new`."""
        pair = self.emit("{i64, i1}", f"cmpxchg {word}, {old}, {new} seq_cst seq_cst")
        return self.emit(I1, f"extractvalue {pair}, 1")

    def call(self, callee: str | Value, result: str, *operands: Operand) -> Value:
        """Call through a pointer, or by name, declaring the name if the module lacks it."""
        args = [as_value(operand) for operand in operands]
        if isinstance(callee, str):
            types = ", ".join(arg.type for arg in args)
            self.module.declarations.setdefault(callee, f"declare {result} @{callee}({types})")
            callee = Value(PTR, f"@{callee}")
        return self.emit(result, f"call {result} {callee.name}({', '.join(map(str, args))})")

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """An `llvm.` function whose operands and result all have one type."""
        args = _unify(*operands)
        return self.call(f"llvm.{name}.{mangle(args[0].type)}", args[0].type, *args)

    def stack(self, size: int, align: int = 64) -> Value:
        """`size` bytes that last until the function returns."""
        return self.scratch(object(), size, align)

    def scratch(self, purpose: Hashable, size: int, align: int = 64) -> Value:
        """Bytes that every use for this `purpose` shares, so that the frame does not grow."""
        line, earlier = self._scratch.get(purpose, (len(self._allocas), 0))
        self._scratch[purpose] = line, (size := max(size, earlier))
        self._allocas[line : line + 1] = [f"  %s{line} = alloca [{size} x i8], align {align}"]
        return Value(PTR, f"%s{line}")

    def variable(self, initial: Operand | str) -> Variable:
        """A mutable local, set here to `initial`; or, given a type, zero from the start."""
        type = initial if isinstance(initial, str) else as_value(initial).type
        variable = Variable(self, type, f"%s{len(self._allocas)}")
        self._allocas.append(f"  {variable.name} = alloca {type}")
        if isinstance(initial, str):
            self._allocas.append(f"  store {type} zeroinitializer, ptr {variable.name}")
        else:
            variable.set(initial)
        return variable

    def label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def place(self, label: str) -> None:
        """Fall through to `label`, and go on writing there."""
        self._lines += [f"  br label %{label}", f"{label}:"]

    def jump(self, label: str) -> None:
        self._lines += [f"  br label %{label}", f"{self.label()}:"]

    def jump_unless(self, condition: Value, label: str, likely: bool = False) -> None:
        onward = self.label()
        weights = ', !prof !{!"branch_weights", i32 2000, i32 1}' if likely else ""
        self._lines += [f"  br {condition}, label %{onward}, label %{label}{weights}", f"{onward}:"]

    def leave(self, value: Operand | None = None) -> None:
        result = VOID if value is None else as_value(value, self.result)
        self._lines += [f"  ret {result}", f"{self.label()}:"]

    @contextmanager
    def when(self, condition: Value, rare: bool = False) -> Iterator[None]:
        end = self.label()
        if rare:
            self.jump_unless(self.binary("xor", condition, 1), body := self.label(), likely=True)
            self.jump(end)
            self.place(body)
        else:
            self.jump_unless(condition, end)
        yield
        self.place(end)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """A loop. It yields the label to jump to in order to leave."""
        top, end = self.label(), self.label()
        self.place(top)
        yield end
        self.jump(top)
        self.place(end)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """`for i in range(start, stop, step)`, with a positive step."""
        counter = self.variable(as_value(start))
        first, last = (as_value(bound).name for bound in (start, stop))
        # A path round the loop, though never taken, costs it registers.
        is_entered = first.isdigit() and last.isdigit() and int(first) < int(last) < 1 << 63
        entry = nullcontext() if is_entered else self.when(self.compare("slt", start, stop))
        with entry, self.forever() as end:
            index = counter.get()
            yield index
            following = self.binary("add nsw", index, step)
            counter.set(following)
            self.jump_unless(self.compare("slt", following, stop), end)


@dataclass(frozen=True, slots=True)
class Variable:
    function: Function
    type: str
    name: str
    stays_in_memory: bool = False

    def get(self) -> Value:
        load = "load volatile" if self.stays_in_memory else "load"
        return self.function.emit(self.type, f"{load} {self.type}, ptr {self.name}")

    def set(self, value: Operand) -> None:
        self.function.emit(VOID, f"store {as_value(value, self.type)}, ptr {self.name}")


def as_value(operand: Operand, type: str = I64) -> Value:
    return operand if isinstance(operand, Value) else constant(type, operand)


def _unify(*operands: Operand) -> list[Value]:
    type = next((operand.type for operand in operands if isinstance(operand, Value)), I64)
    return [as_value(operand, type) for operand in operands]
