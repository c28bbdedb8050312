"""The C function of a method: it finds the variant that applies, and acts on the exit taken."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from lampwork.codegen import counting
from lampwork.codegen.abi import Descriptor, List, Status
from lampwork.codegen.builder import (
    I1,
    I8,
    I32,
    I64,
    PTR,
    WORD,
    Function,
    Operand,
    Value,
    constant,
)
from lampwork.codegen.entry_point import add_entry
from lampwork.codegen.kernels import KernelTable
from lampwork.codegen.support.records import is_null, is_set, leave_if
from lampwork.export import buffers, heap, ownership
from lampwork.export.caller import Located, Record
from lampwork.export.instance import NO_MEMORY, Instance, store_words
from lampwork.export.interface import Method, Port, returned
from lampwork.export.library import Code
from lampwork.export.messages import failure_pieces, is_untraced
from lampwork.export.samples import ScalarSample, atoms, record_words, width
from lampwork.export.variants import Variant, assignments, sample_after
from lampwork.ir.dtypes import DType
from lampwork.ir.expr.buffers import Buffer, Role
from lampwork.ir.loops.program import constants_read
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Outcome, leaf_key, leaves

_Staged = Mapping[int, tuple[Value, Value]]  # A result's descriptor, and what `hand_over` gave.
_NUMBER_TYPES = {DType.INDEX: I64, DType.FLOAT64: "double", DType.BOOL: I8}
_DIGEST_FACTOR = 0x9E3779B97F4A7C15  # Any large odd number would do.


def define_method(
    instance: Instance, kernels: KernelTable, method: Method, symbol: str, filling: str | None
) -> None:
    """`filling` names the form that takes buffers for its results."""
    with instance.library.define(f"{symbol}.body", I32, PTR) as f:
        _Dispatcher(f, instance, kernels, method).write()
    buffers.define_lending(instance, symbol, f)
    if filling:
        buffers.define_filling(instance, filling, f, method.results or ())


class _Dispatcher:
    def __init__(
        self, f: Function, instance: Instance, kernels: KernelTable, method: Method
    ) -> None:
        self.f, self.instance, self.kernels, self.method = f, instance, kernels, method
        self.context = f.parameters[0]
        self.frame = f.stack(record_words(method.sample) * WORD, WORD)
        self.borrowed: list[Value] = []
        self.given: list[str | Value] = []  # The arguments, for an error's text.
        self.ports = method.results or []
        self.held = instance.reserve(len(self.ports))  # The storages of the last call's results.
        # What decides how much memory the call takes: a digest of its sizes and ints, the bytes of
        # its tensors, and the estimate for the variant that runs.
        self.digest, self.argument_bytes = constant(I64, 1), constant(I64, 0)
        self.estimate, self.code, self.end = f.variable(I64), f.variable(I32), f.label()

    def write(self) -> None:
        f, method = self.f, self.method
        leave_if(f, is_null(f, self.context), Code.INVALID_ARGUMENT)
        for offset, port in method.arguments().items():
            self.given.append(f"{', ' * bool(self.given)}{port.name} ")
            (self.take_number if port.rank is None else self.take_tensor)(offset, port)
        self.outputs = [
            [f.add_parameter(PTR) for _ in range(2 if port.rank else 1)] for port in self.ports
        ]
        self.capacities = f.add_parameter(PTR)
        for variant in method.variants:
            self.attempt(variant)
        signatures = "".join(f"\n  {signature}" for signature in method.signatures)
        state = ", or for the state that earlier calls have left" * bool(self.instance.records)
        advice = f"){state}. It was exported for:{signatures}"
        self.instance.set_error(f, [f"{method.name} has no code for (", *self.given, advice])
        f.leave(Code.NOT_COVERED)
        f.place(self.end)
        for storage in self.borrowed:
            counting.release(f, self.context, f.load_word(PTR, storage, ownership.COPY))
        self.make_room()
        f.leave(self.code.get())

    def leave(self, code: Code) -> None:
        """After a variant has run."""
        self.code.set(code)
        self.f.jump(self.end)

    def note_size(self, size: Value) -> None:
        self.digest = self.f.add(self.f.mul(self.digest, _DIGEST_FACTOR), size)

    def make_room(self) -> None:
        f, last_digest = self.f, self.instance.reserve(1)
        is_new = f.compare("ne", f.load_word(I64, self.context, last_digest), self.digest)
        f.store_word(self.digest, self.context, last_digest)
        # The state that this call leaves may send the next to another variant.
        programs = [variant.lowered for variant in self.method.variants if self.instance.records]
        fixed = [
            heap.estimate(program)
            for program in programs
            if all(x.size.is_const for x in program.parameters if isinstance(x, Buffer))
        ]
        estimate = f.intrinsic("umax", self.estimate.get(), max(fixed, default=0))
        f.call("make_room", I1, self.context, is_new, estimate)

    def take_number(self, offset: int, port: Port) -> None:
        f = self.f
        value = f.add_parameter(_NUMBER_TYPES[port.dtype])
        if port.dtype is DType.BOOL:
            value = f.convert("zext", f.compare("ne", value, 0), I64)
        if port.dtype is DType.INDEX:
            self.note_size(value)
        f.store_word(value, self.frame, offset)
        self.given += ["= ", value]

    def take_tensor(self, offset: int, port: Port) -> None:
        f, data, sizes = self.f, self.f.add_parameter(PTR), []
        if port.rank:
            pointer = f.add_parameter(PTR)
            self.refuse_if(is_null(f, pointer), f"the sizes of {port.name} are a null pointer")
            sizes = [f.load_word(I64, pointer, dim) for dim in range(port.rank)]
        strides: list[Value] = []
        step = count = constant(I64, 1)
        for size in reversed(sizes):
            self.refuse_if(f.compare("slt", size, 0), f"{port.name} has a size of ", size)
            self.note_size(size)
            strides.insert(0, step)
            step, count = f.mul(step, f.intrinsic("smax", size, 1)), f.mul(count, size)
        is_missing = f.binary("and", is_null(f, data), is_set(f, count))
        self.refuse_if(is_missing, f"{port.name} is a null pointer")
        own_bytes = f.mul(count, port.dtype.itemsize)
        self.argument_bytes = f.add(self.argument_bytes, own_bytes)
        self.borrowed.append(ownership.borrow(f, data, own_bytes))
        store_words(f, [self.borrowed[-1], data, Role.OWNER, *sizes, *strides], self.frame, offset)
        self.given += ["of sizes [", *[x for size in sizes for x in (", ", size)][1:], "]"]

    def refuse_if(self, condition: Value, *pieces: str | Value) -> None:
        self.instance.fail_if(self.f, condition, Code.INVALID_ARGUMENT, *pieces)

    def record(self, record: Record) -> Value:
        return self.frame if record is None else self.instance.record(self.f, record)

    def attempt(self, variant: Variant) -> None:
        f, library, miss = self.f, self.instance.library, self.f.label()
        name = f"run.{len(library.functions)}"
        result_words = add_entry(
            self.kernels, name, variant.lowered, constants_read(variant.lowered)
        )
        constants = library.table(f"{name}.constants", list(map(library.array, variant.constants)))
        for (record, position), word in variant.expected.items():
            f.jump_unless(
                f.compare("eq", f.load_word(I64, self.record(record), position), word), miss
            )
        words: list[Operand] = []
        for place in (parameter.value for parameter in variant.parameters):
            if isinstance(place, Located):
                start = f.offset(self.record(place.record), place.offset, I64)
                words += [f.load_word(I64, start, n) for n in range(width(place.leaf))]
            else:
                words += self.instance.descriptor(f, place)
        arguments, results = f.stack(len(words) * WORD, WORD), f.stack(result_words * WORD, WORD)
        store_words(f, words, arguments)
        status = f.call(name, I32, self.context, constants, arguments, results)
        f.jump_unless(f.compare("ne", status, Status.GUARD_FAILED), miss)
        self.estimate.set(heap.scaled_estimate(f, variant.lowered, self.argument_bytes))
        for code, outcome in enumerate(variant.outcomes):
            with f.when(f.compare("eq", status, code), rare=outcome.failure is not None):
                _Exit(self, outcome, results).write()
        self.instance.set_error(f, [NO_MEMORY])
        self.leave(Code.OUT_OF_MEMORY)
        f.place(miss)


class _Exit:
    """What can fail comes first, so that the state is assigned whole or not at all."""

    def __init__(self, call: _Dispatcher, outcome: Outcome, results: Value) -> None:
        self.call, self.outcome, self.f = call, outcome, call.f
        self.places: dict[object, Value] = {}  # The word or the descriptor of each leaf.
        position = 1
        for leaf in outcome.leaves:
            position += 2 if isinstance(leaf, Sym) else 3
            self.places[leaf_key(leaf)] = self.f.offset(results, position, I64)
            if isinstance(leaf, Tensor):
                position += Descriptor.SIZES + 2 * leaf.rank
            else:
                position += 1 if isinstance(leaf, Sym) else len(List)

    def write(self) -> None:
        f, call, outcome = self.f, self.call, self.outcome
        assigned = assignments(outcome, call.instance.state)
        kept = {id(leaf): leaf for leaf in leaves(assigned) if isinstance(leaf, Tensor)}
        values = [] if outcome.failure else [value for _, value in returned(outcome)]
        successes = [f.call("keep", I1, call.context, self.places[key]) for key in kept]
        staged: dict[int, tuple[Value, Value]] = {}
        for number, value in enumerate(values):
            port = call.ports[number]
            if port.rank is not None:
                descriptor, held = staged[number] = (
                    self.descriptor(value, port),
                    f.stack(2 * WORD, WORD),
                )
                shape = (
                    port.dtype if port.dtype >= 0 else DType.INT64,
                    port.dtype.itemsize,
                    port.rank,
                )
                is_state = constant(I1, id(value) in kept)
                successes.append(
                    f.call("hand_over", I1, call.context, descriptor, *shape, is_state, held)
                )
        verdict = constant(I1, 1)
        for success in successes:
            verdict = f.binary("and", verdict, success)
        with f.when(f.binary("xor", verdict, 1), rare=True):
            self.give_up(staged, Code.OUT_OF_MEMORY, NO_MEMORY)
        if staged:
            with f.when(is_set(f, call.capacities)):
                self.check_capacities(staged)
        for attribute, value in assigned.items():
            call.instance.assign(f, attribute, sample_after(value, {}), list(self.words(value)))
        if outcome.failure:
            pieces = failure_pieces(outcome)
            call.instance.set_error(f, [x if isinstance(x, str) else self.shown(x) for x in pieces])
        for number, value in enumerate(values):
            if number in staged:
                self.give_tensor(number, *staged[number])
            else:
                self.give_number(number, value)
        failed = Code.NOT_COVERED if is_untraced(outcome) else Code.RAISED
        self.leave(failed if outcome.failure else Code.OK)

    def give_up(self, staged: _Staged, code: Code, message: str) -> None:
        for _, held in staged.values():
            self.release(held, Descriptor.STORAGE)
        self.call.instance.set_error(self.f, [message])
        self.leave(code)

    def check_capacities(self, staged: _Staged) -> None:
        f, is_short = self.f, constant(I1, 0)
        for number, (descriptor, _) in staged.items():
            count = buffers.element_count(f, self.give_sizes(number, descriptor))
            capacity = f.load_word(I64, self.call.capacities, number)
            is_short = f.binary("or", is_short, f.compare("sgt", count, capacity))
        with f.when(is_short, rare=True):
            self.give_up(staged, Code.BUFFER_TOO_SMALL, "a result does not fit in its buffer")

    def descriptor(self, value: Tensor | NativeList, port: Port) -> Value:
        f, place = self.f, self.places[id(value)]
        if isinstance(value, Tensor):
            return place
        storage, data, length = (
            f.load_word(I64, place, field) for field in (List.STORAGE, List.DATA, List.LENGTH)
        )
        descriptor = f.stack((Descriptor.SIZES + 2) * WORD, WORD)
        store_words(f, [storage, data, Role.OWNER, length, WORD // port.dtype.itemsize], descriptor)
        return descriptor

    def words(self, value: object) -> Iterator[Operand]:
        for part in atoms(value):
            if isinstance(part, Tensor):
                place = self.places[id(part)]
                yield self.f.load_word(PTR, place, Descriptor.STORAGE)
                for position in range(Descriptor.DATA, Descriptor.SIZES + 2 * part.rank):
                    yield self.f.load_word(I64, place, position)
            elif isinstance(part, Sym):
                yield self.f.load_word(I64, self.places[part.expr], 0)
            elif ScalarSample.fits(part):
                yield constant(I64, ScalarSample.of(part).word)

    def shown(self, number: Sym) -> Value:
        f, dtype, string = self.f, number.expr.dtype, self.call.instance.library.string
        word = f.load_word("double" if dtype.is_floating else I64, self.places[number.expr], 0)
        return (
            f.select(is_set(f, word), string("True"), string("False"))
            if dtype is DType.BOOL
            else word
        )

    def give_number(self, number: int, value: object) -> None:
        f, (output,), (word,) = self.f, self.call.outputs[number], self.words(value)
        assert isinstance(word, Value)
        is_flag = self.call.ports[number].dtype is DType.BOOL
        with f.when(is_set(f, output)):
            f.store(f.convert("trunc", word, I8) if is_flag else word, output)

    def give_tensor(self, number: int, descriptor: Value, held: Value) -> None:
        f, call = self.f, self.call
        self.release(call.context, call.held + number)
        f.store_word(f.load_word(PTR, held, Descriptor.STORAGE), call.context, call.held + number)
        with f.when(is_set(f, output := call.outputs[number][0])):
            f.store(f.load_word(PTR, held, Descriptor.DATA), output)
        self.give_sizes(number, descriptor)

    def give_sizes(self, number: int, descriptor: Value) -> list[Value]:
        f, rank = self.f, self.call.ports[number].rank or 0
        sizes = [f.load_word(I64, descriptor, Descriptor.SIZES + dim) for dim in range(rank)]
        for output in self.call.outputs[number][1:]:
            with f.when(is_set(f, output)):
                store_words(f, sizes, output)
        return sizes

    def release(self, record: Value, position: int) -> None:
        counting.release(self.f, self.call.context, self.f.load_word(PTR, record, position))

    def leave(self, code: Code) -> None:
        for leaf in self.outcome.leaves:
            if isinstance(leaf, Tensor):
                self.release(self.places[id(leaf)], Descriptor.STORAGE)
            elif isinstance(leaf, NativeList):
                counting.clear_list(
                    self.f, self.call.context, self.places[id(leaf)], leaf.items.width
                )
        self.call.leave(code)
