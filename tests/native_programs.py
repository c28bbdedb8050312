"""Small hand-written programs for testing the host side of the native interface."""

from contextlib import contextmanager

from lampwork.codegen.abi import ENTRY, Context, Descriptor, Status, Storage, Tag
from lampwork.codegen.builder import I32, I64, NULL, PTR, VOID, WORD, Function, Module
from lampwork.ir.dtypes import DType
from lampwork.ir.expr.buffers import Role
from lampwork.runtime.native.binding import Host, ScalarParameter, bind
from lampwork.runtime.native.jit import load_code

INT = ScalarParameter(DType.INDEX)


class Program(Function):
    """The entry point being written. An argument is a word, or the list of a descriptor's words."""

    def __init__(self, *parameters):
        super().__init__(Module(), ENTRY, I32, [PTR] * 4, exported=True)
        self.context, self.constants, words, self.results = self.parameters
        self.declared, self.arguments, self.result_words = parameters, [], 1
        position = 0
        for parameter in parameters:
            scalar = isinstance(parameter, ScalarParameter)
            types = [I64] if scalar else [PTR, PTR] + [I64] * (1 + 2 * parameter.rank)
            loaded = [self.load_word(type, words, position + i) for i, type in enumerate(types)]
            self.arguments.append(loaded[0] if scalar else loaded)
            position += len(types)

    def service(self, which, result, *operands):
        return self.call(self.load_word(PTR, self.context, which), result, self.context, *operands)

    def checked(self, storage):
        with self.when(self.compare("eq", storage, NULL)):
            self.leave(Status.OUT_OF_MEMORY)
        return storage, self.load_word(PTR, storage, Storage.DATA)

    def allocate(self, size):
        return self.checked(self.service(Context.ALLOCATE, PTR, size))

    def allocate_result(self, dtype, layout):
        words = self.stack(WORD * len(layout))
        self.fill(words, layout)
        rank = len(layout) // 2
        return self.checked(self.service(Context.ALLOCATE_RESULT, PTR, dtype, rank, words))

    def fill(self, record, words):
        for index, word in enumerate(words):
            self.store_word(word, record, index)

    @contextmanager
    def parallel(self, data, count, grain):
        with self.module.define("task", VOID, PTR, I64, I64) as task:
            yield task
            task.leave()
        self.service(Context.PARALLEL, VOID, self.module.add(task), data, count, grain)

    def finish(self, *results, code=0):
        words = [len(results), *(word for result in results for word in result)]
        self.result_words = max(self.result_words, len(words))
        self.fill(self.results, words)
        self.leave(code)

    def bound(self, host=Host.NUMPY, long_running=False, constants=()):
        self.module.add(self)
        code = load_code(self.module.text())
        return bind(code, self.declared, constants, self.result_words, long_running, host)


def scalar(word, dtype=DType.INDEX):
    return [Tag.SCALAR, dtype, word]


def tensor(descriptor, dtype=DType.FLOAT32):
    return [Tag.TENSOR, dtype, (len(descriptor) - Descriptor.SIZES) // 2, *descriptor]


def add_vectors(parameter):
    """`a + b` for float32 vectors of one length."""
    f = Program(parameter, parameter)
    (_, a, _, length, a_stride), (_, b, _, other, b_stride) = f.arguments
    with f.when(f.compare("ne", length, other)):
        f.leave(Status.GUARD_FAILED)
    storage, out = f.allocate_result(DType.FLOAT32, [length, 1])
    with f.loop(0, length) as i:
        x = f.load("float", f.offset(a, f.mul(i, a_stride), "float"))
        y = f.load("float", f.offset(b, f.mul(i, b_stride), "float"))
        f.store(f.binary("fadd", x, y), f.offset(out, i, "float"))
    f.finish(tensor([storage, out, Role.OWNER, length, 1]))
    return f
