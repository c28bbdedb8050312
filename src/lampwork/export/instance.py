"""An instance: the context that its calls run in, its state, and the functions that keep it.

It is one array of words that starts with the context, so the allocator's list of storages lasts
from call to call. Those are the chunks of its `heap`, and destroying it frees them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from lampwork.codegen import counting
from lampwork.codegen.abi import Context, Descriptor, Storage
from lampwork.codegen.builder import (
    I1,
    I32,
    I64,
    NULL,
    PTR,
    VOID,
    WORD,
    Function,
    Operand,
    Value,
    constant,
)
from lampwork.codegen.support import clock, float_mode, memory, pool, seeding
from lampwork.codegen.support.interface import MAX_THREADS, Binding, ElementType, Threads
from lampwork.codegen.support.records import Call, is_null, is_set, leave_if
from lampwork.codegen.target import Target
from lampwork.export import heap, processor
from lampwork.export.interface import Symbols
from lampwork.export.library import Code, Library, encoded
from lampwork.export.samples import FORM, ScalarSample, Shaped, atoms, layout, record_words
from lampwork.export.state import Attribute, Layout, describes, sample_of
from lampwork.ir.dtypes import DType
from lampwork.ir.expr.buffers import Role

NO_MEMORY = "there is not enough memory"

_BINDING = heap.END
_THREADS = _BINDING + len(Binding)
_MESSAGE = _THREADS + len(Threads)  # The address of the last error's text, which follows the words.
_GENERATOR = _MESSAGE + 1
_BLOCKS = _GENERATOR + seeding.OWN_GENERATOR_WORDS
_CALLBACKS = {
    Context.ALLOCATE: "take_block",
    Context.ALLOCATE_RESULT: "allocate_result",
    Context.FREE: "return_block",
    Context.PARALLEL: "parallel",
    Context.POLL: "never_interrupted",
    Context.GENERATOR: "own_generator",
}
_CONVERSIONS = {I64: "%lld", "double": "%.15g", PTR: "%s"}
_LONGEST_NUMBER = 24


class Instance:
    """Words and messages are added to it until `finish`, which fixes its size."""

    def __init__(self, library: Library, state: Layout, target: Target) -> None:
        self.library, self.state, self.target = library, state, target
        self.blocks = state.blocks()
        self._words, self._message_bytes = _BLOCKS + len(self.blocks), 1
        self.records = {
            attribute: self.reserve(max(map(record_words, attribute.forms.values())))
            for attribute in state.attributes.values()
        }
        self._unfit_message = f"this processor cannot run code that was exported for {target}"
        _define_services(library, target)

    def reserve(self, words: int) -> int:
        self._words += words
        return self._words - words

    def record(self, f: Function, attribute: Attribute) -> Value:
        return f.offset(f.parameters[0], self.records[attribute], I64)

    def descriptor(self, f: Function, tensor: object) -> list[Operand]:
        """The words for this instance's copy of one of the model's tensors."""
        array = describes(tensor)
        assert array is not None
        storage = data = NULL
        for number, block in enumerate(self.blocks):
            if array.span and array.address in block:
                storage = f.load_word(PTR, f.parameters[0], _BLOCKS + number)
                start = f.load_word(PTR, storage, Storage.DATA)
                data = f.offset(start, array.address - block.start)
        return [storage, data, Role.OWNER, *array.shape, *array.strides]

    def assign(
        self, f: Function, attribute: Attribute, sample: object, words: list[Operand]
    ) -> None:
        """Give an attribute a value of the sample's form, taking a count on each of its tensors."""
        record = self.record(f, attribute)
        for offset, leaf in layout(sample):
            if isinstance(leaf, Shaped):
                counting.retain(f, words[offset - 1 + Descriptor.STORAGE])
        form = f.load_word(I64, record, FORM)
        for number, old in enumerate(attribute.forms.values()):
            if tensors := [offset for offset, leaf in layout(old) if isinstance(leaf, Shaped)]:
                with f.when(f.compare("eq", form, number)):
                    for offset in tensors:
                        storage = f.load_word(PTR, record, offset + Descriptor.STORAGE)
                        counting.release(f, f.parameters[0], storage)
        store_words(f, [attribute.form_number(sample), *words], record)

    def set_error(self, f: Function, pieces: Sequence[str | Value]) -> None:
        """A piece is plain text, or a number or a short string that is known at run time."""
        values = [piece for piece in pieces if isinstance(piece, Value)]
        template = "".join(
            x.replace("%", "%%") if isinstance(x, str) else _CONVERSIONS[x.type] for x in pieces
        )
        size = len(encoded(template)) + _LONGEST_NUMBER * len(values) + 1
        self._message_bytes = max(self._message_bytes, size)
        self.library.declarations["snprintf"] = "declare i32 @snprintf(ptr, i64, ptr, ...)"
        buffer = f.load_word(PTR, f.parameters[0], _MESSAGE)
        operands = [buffer, constant(I64, size), self.library.string(template), *values]
        f.emit(I32, f"call i32 (ptr, i64, ptr, ...) @snprintf({', '.join(map(str, operands))})")

    def fail_if(self, f: Function, condition: Value, code: Code, *pieces: str | Value) -> None:
        with f.when(condition, rare=True):
            self.set_error(f, pieces)
            f.leave(code)

    @contextmanager
    def public(self, name: str, result: str, *parameters: str) -> Iterator[Function]:
        function = Function(self.library, name, result, parameters)
        yield function
        self.library.publish(function)

    def finish(self, symbols: Symbols) -> None:
        self._define_lifetime(prefix := symbols.prefix)
        with self.public(f"{prefix}_error", PTR, PTR) as f:
            with f.when(is_null(f, f.parameters[0])):
                leave_if(f, _is_unfit(f), self.library.string(self._unfit_message))
                f.leave(self.library.string("the instance is null, as when there is no memory"))
            f.leave(f.load_word(PTR, f.parameters[0], _MESSAGE))
        with self.public(f"{prefix}_set_threads", I32, PTR, I64) as f:
            instance, count = f.parameters
            leave_if(f, is_null(f, instance), Code.INVALID_ARGUMENT)
            is_wrong = f.compare("uge", f.sub(count, 1), MAX_THREADS)
            limits = f"the number of threads must be from 1 to {MAX_THREADS}, not "
            self.fail_if(f, is_wrong, Code.INVALID_ARGUMENT, limits, count)
            _call_after_forks(f, self.target, "forget_workers")
            f.store_word(count, instance, _THREADS + Threads.MOST)
            f.leave(Code.OK)
        with self.public(symbols.seed, I32, PTR, I64) as f:
            instance, seed = f.parameters
            leave_if(f, is_null(f, instance), Code.INVALID_ARGUMENT)
            _call_after_forks(f, self.target, "note_fork")
            f.call("seed_generator", VOID, f.offset(instance, _GENERATOR, I64), seed)
            f.leave(Code.OK)
        with self.public(symbols.reserve, I32, PTR, I64) as f:
            instance, size = f.parameters
            leave_if(f, is_null(f, instance), Code.INVALID_ARGUMENT)
            self.fail_if(f, f.compare("slt", size, 0), Code.INVALID_ARGUMENT, "a size is ", size)
            f.store_word(
                f.intrinsic("umin", size, memory.ABSURD_BYTES), instance, heap.Heap.RESERVED
            )
            leave_if(f, f.call("make_room", I1, instance, constant(I1, 1), 0), Code.OK)
            f.store_word(0, instance, heap.Heap.RESERVED)
            self.set_error(f, [NO_MEMORY])
            f.leave(Code.OUT_OF_MEMORY)
        # Each use of this table declares it blank, so it is filled in last.
        sizes = {(dtype, ElementType.SIZE): dtype.itemsize for dtype in DType}
        cells = ((dtype, field) for dtype in range(max(DType) + 1) for field in ElementType)
        self.library.table("element_types", [constant(I64, sizes.get(cell, 0)) for cell in cells])  # type: ignore[arg-type]

    def _define_lifetime(self, prefix: str) -> None:
        with self.library.define("discard", VOID, PTR) as f:
            (instance,) = f.parameters
            with f.forever() as released:
                storage = f.load_word(PTR, instance, Call.STORAGES)
                f.jump_unless(is_set(f, storage), released)
                f.call("free_chunk", VOID, storage)
            f.call("free", VOID, instance)
            f.leave()

        # Not inlined, so that `create` has no vector instruction on its way to a refusal.
        start = Function(self.library, "start", "i1", [PTR], attributes="noinline")
        self._start(start, start.parameters[0])
        self.library.add(start)

        with self.public(f"{prefix}_create", PTR) as f:
            leave_if(f, _is_unfit(f), NULL)
            instance = f.call("calloc", PTR, self._words * WORD + self._message_bytes, 1)
            leave_if(f, is_null(f, instance), NULL)
            leave_if(f, f.call("start", "i1", instance), instance)
            f.call("discard", VOID, instance)
            f.leave(NULL)

        with self.public(f"{prefix}_destroy", VOID, PTR) as f:
            with f.when(is_set(f, f.parameters[0])):
                f.call("discard", VOID, f.parameters[0])
            f.leave()

    def _start(self, f: Function, instance: Value) -> None:
        for service, name in _CALLBACKS.items():
            f.store_word(Value(PTR, f"@{name}"), instance, service)
        f.store_word(f.offset(instance, _BINDING, I64), instance, Call.BINDING)
        f.store_word(f.offset(instance, _THREADS, I64), instance, _BINDING + Binding.THREADS)
        f.store_word(1, instance, _THREADS + Threads.MOST)
        f.store_word(f.offset(instance, self._words, I64), instance, _MESSAGE)
        f.call("start_generator", VOID, f.offset(instance, _GENERATOR, I64))
        if "draw_words" in self.library.functions:
            # Seeding is a system call, which must not wait for a branch that draws.
            _call_after_forks(f, self.target, "note_fork")
            f.call("own_generator", PTR, instance)
        for number, block in enumerate(self.blocks):
            storage = f.call("take_block", PTR, instance, len(block))
            leave_if(f, is_null(f, storage), 0)
            data = f.load_word(PTR, storage, Storage.DATA)
            f.call("memcpy", PTR, data, self.library.memory(block), len(block))
            f.store_word(storage, instance, _BLOCKS + number)
        for attribute in self.records:
            words: list[Operand] = []
            for part in atoms(attribute.initial):
                if ScalarSample.fits(part):
                    words.append(ScalarSample.of(part).word)
                elif describes(part):
                    words += self.descriptor(f, part)
            self.assign(f, attribute, sample_of(attribute.initial), words)
        f.call("start_measuring", VOID, instance)
        f.leave(1)


def _call_after_forks(f: Function, target: Target, name: str) -> None:
    """Have the child of every later `fork` call a function."""
    was_set = f.module.words(f"{name}.is_called", 1)
    with f.when(f.compare("eq", f.update_atomic("xchg", was_set, 1), 0)):
        target.system.call_after_forks(f, Value(PTR, f"@{name}"))


def _is_unfit(f: Function) -> Value:
    return f.binary("xor", f.call(processor.IS_FIT, I1), 1)


def store_words(f: Function, words: Iterable[Operand], record: Value, start: int = 0) -> None:
    for position, word in enumerate(words, start):
        f.store_word(word, record, position)


def _define_services(library: Library, target: Target) -> None:
    clock.define(library, target)
    float_mode.define(library, target)
    memory.define(library, target)
    heap.define(library)
    pool.define(library, target)
    processor.define(library, target)
    seeding.define(library, target)

    with library.define("own_generator", PTR, PTR) as f:
        f.leave(f.call("seeded_generator", PTR, f.offset(f.parameters[0], _GENERATOR, I64)))

    with library.define("allocate_result", PTR, PTR, I64, I64, PTR) as f:
        context, *shape = f.parameters
        f.leave(f.call("take_block", PTR, context, f.call("dense_bytes", I64, *shape)))

    with library.define("never_interrupted", I64, PTR) as f:
        f.leave(0)
