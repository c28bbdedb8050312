"""Finds the instructions of a function by which it can reach outside its own frame.

Python does not show a tracer its value stack. So an instruction's operands are given as the
expressions that loaded them, where those are as simple as `config.model.depth`.
"""

from __future__ import annotations

import dis
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from types import CodeType

_CODES_KEPT = 4096
# These builtins tell things about their argument that no attribute access would report.
BY_NAME = ("getattr", "hasattr", "setattr", "delattr")
_INSPECTORS = ("type", "id", "vars", *BY_NAME)
_WITHOUT_EFFECT = ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# Python's own lookups raise these, and operators do not.
_LOOKUP_ERRORS = frozenset(
    {"AttributeError", "ImportError", "KeyError", "ModuleNotFoundError", "NameError"}
    | {"StopIteration", "TypeError"}
)


class Scope(Enum):
    CONSTANT = auto()
    LOCAL = auto()
    GLOBAL = auto()
    IMPORT = auto()


@dataclass(frozen=True, slots=True)
class Path:
    """A variable, a string or an imported module, and the attributes that lead on from it."""

    scope: Scope
    name: str = ""
    attributes: tuple[str, ...] = ()


class Action(Enum):
    READ_GLOBAL = auto()
    WRITE_GLOBAL = auto()
    READ_CELL = auto()
    WRITE_CELL = auto()
    READ_ATTRIBUTE = auto()
    WRITE_ATTRIBUTE = auto()
    INSPECT = auto()  # Loads one of the inspectors, to call it on the operands.
    COMPARE_IDENTITY = auto()


@dataclass(frozen=True, slots=True)
class Step:
    action: Action
    name: str = ""
    operands: tuple[Path | None, ...] = ()  # None stands for any other expression.
    is_prefix: bool = False  # What it reads serves only to read an attribute of that.
    is_in_type_test: bool = False  # It is among the arguments of `isinstance` or `issubclass`.


@lru_cache(_CODES_KEPT)
def steps_of(code: CodeType) -> Mapping[int, Step]:
    """By the offset at which a trace function is told of each."""
    reader, instructions = _Reader(code), list(_instructions(code))
    following = [instruction.opname for instruction, _, _ in instructions[1:]]
    for (instruction, offset, is_target), after in zip(instructions, [*following, ""], strict=True):
        if is_target:
            reader.loaded.clear()
        reader.read(instruction, offset, is_prefix=after in _ATTRIBUTE_LOADS)
    # Versions of Python differ in whether they report an instruction or its EXTENDED_ARG.
    own = {instruction.offset: start for instruction, start, _ in instructions}
    return reader.steps | {at: reader.steps[o] for at, o in own.items() if o in reader.steps}


def _instructions(code: CodeType) -> Iterator[tuple[dis.Instruction, int, bool]]:
    """Each that has an effect, the offset of its prefix, and whether a jump may lead to it."""
    start, is_target = None, False
    for instruction in dis.get_instructions(code):
        is_target |= instruction.is_jump_target
        if start is None and instruction.opname == "EXTENDED_ARG":
            start = instruction.offset
        if instruction.opname not in _WITHOUT_EFFECT:
            yield instruction, instruction.offset if start is None else start, is_target
            start, is_target = None, False


class _Reader:
    def __init__(self, code: CodeType) -> None:
        self.steps: dict[int, Step] = {}
        self.loaded: list[tuple[Path, int]] = []  # The top of the stack, with where each began.
        self._free = code.co_freevars
        self._module: Path | None = None
        self._import_level = 0
        self._is_in_type_test = False

    def read(self, instruction: dis.Instruction, offset: int, is_prefix: bool) -> None:
        opname, name, loaded = instruction.opname, instruction.argval, self.loaded

        def note(action: Action, *operands: Path | None) -> None:
            self.steps[offset] = Step(action, name, operands, is_prefix, self._is_in_type_test)

        if opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            note(Action.INSPECT, None, None) if name in _INSPECTORS else note(Action.READ_GLOBAL)
            self._is_in_type_test |= name in ("isinstance", "issubclass")
            loaded.append((Path(Scope.GLOBAL, name), offset))
        elif opname in _ATTRIBUTE_LOADS:
            owner, start = loaded.pop() if loaded else (None, 0)
            note(Action.READ_ATTRIBUTE, owner)
            if owner:
                loaded.append((replace(owner, attributes=(*owner.attributes, name)), start))
        elif opname == "LOAD_DEREF":
            if name in self._free:
                note(Action.READ_CELL)
            loaded.append((Path(Scope.LOCAL, name), offset))
        elif "LOAD_FAST" in opname:
            names = name if isinstance(name, tuple) else (name,)
            if opname.startswith("STORE"):  # It stores one variable and then loads another.
                loaded.clear()
                names = names[1:]
            loaded += ((Path(Scope.LOCAL, each), offset) for each in names)
        elif opname in _CONSTANT_LOADS:
            self._import_level = name if type(name) is int else self._import_level
            loaded.append((Path(Scope.CONSTANT, name if type(name) is str else ""), offset))
        elif opname == "COPY" and instruction.arg == 1:
            loaded += loaded[-1:]
        else:
            if found := self._consume(instruction):
                note(*found)
            self._give_operands(instruction, offset)
            loaded.clear()

    def _consume(
        self, instruction: dis.Instruction
    ) -> tuple[Action, *tuple[Path | None, ...]] | None:
        below, top = [None, None, *(path for path, _ in self.loaded)][-2:]
        match instruction.opname:
            case "STORE_GLOBAL" | "DELETE_GLOBAL":
                return (Action.WRITE_GLOBAL,)
            case "STORE_DEREF" | "DELETE_DEREF" if instruction.argval in self._free:
                return (Action.WRITE_CELL,)
            case "STORE_ATTR" | "DELETE_ATTR":
                return Action.WRITE_ATTRIBUTE, top
            case "LOAD_SUPER_ATTR":
                return Action.READ_ATTRIBUTE, None
            case "IS_OP" if not any(x and x.scope is Scope.CONSTANT for x in (below, top)):
                return Action.COMPARE_IDENTITY, below, top
            case "IMPORT_NAME":
                self._module = Path(Scope.IMPORT, "." * self._import_level + instruction.argval)
            case "IMPORT_FROM":
                return Action.READ_ATTRIBUTE, self._module
            case "CALL":
                self._is_in_type_test = False
        return None

    def _give_operands(self, consumer: dis.Instruction, offset: int) -> None:
        """Tell the inspectors that have been loaded what is known of their arguments."""
        for position, (path, start) in enumerate(self.loaded):
            step = self.steps.get(start)
            if step is None or step.action is not Action.INSPECT or path.attributes:
                continue
            rest = [operand for operand, _ in self.loaded[position + 1 :]]
            count = consumer.arg if consumer.opname == "CALL" else None
            if count == len(rest):  # At the call, the steps that load the operands have been seen.
                self.steps[start], start = replace(step, action=Action.READ_GLOBAL), offset
            else:
                # The first argument is whole, unless the instruction is to use it as an operand.
                is_whole = step.name in BY_NAME and count != len(rest) - 1
                rest = rest[:1] if is_whole else []
            self.steps[start] = replace(step, operands=(*rest, None, None)[:2])


@lru_cache(_CODES_KEPT)
def protected_ranges(code: CodeType) -> Sequence[range]:
    """The offsets at which an `except` clause may catch an operator's error."""
    bytecode = dis.Bytecode(code)
    entries = bytecode.exception_entries  # type: ignore[attr-defined]
    handlers = {range(entry.start, entry.end): entry.target for entry in entries}
    instructions = list(bytecode) if handlers else []

    def is_caught(target: int | None) -> bool:
        """A handler that catches nothing, such as a `finally`, passes the error to its own."""
        seen = set()
        while target is not None and target not in seen:
            seen.add(target)
            if _catches([each for each in instructions if each.offset >= target]):
                return True
            target = next((outer for span, outer in handlers.items() if target in span), None)
        return False

    return [span for span, target in handlers.items() if is_caught(target)]


def _catches(handler: Sequence[dis.Instruction]) -> bool:
    """Whether these instructions begin with `except` clauses, of which one may match."""
    if handler[0].opname != "PUSH_EXC_INFO":
        return False
    rest, names = handler[1:], set[str]()
    while rest:
        instruction, rest = rest[0], rest[1:]
        if instruction.opname == "POP_TOP" and not names:
            return True  # A bare `except`.
        if instruction.opname in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH"):
            if names - _LOOKUP_ERRORS:
                return True
            next_clause = next(each.argval for each in rest if "JUMP" in each.opname)
            rest, names = [each for each in rest if each.offset >= next_clause], set()
        elif instruction.opname.startswith("LOAD_"):
            names.add(str(instruction.argval))
        elif instruction.opname not in ("BUILD_TUPLE", *_WITHOUT_EFFECT):
            break
    return False
