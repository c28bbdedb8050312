"""Native functions that take tensors out of the caller's memory, and that hand results back."""

from __future__ import annotations

from lampwork.codegen import counting
from lampwork.codegen.abi import Descriptor, Storage
from lampwork.codegen.builder import I1, I64, NULL, PTR, WORD, Function, Module, Value
from lampwork.codegen.support.records import BLOCK_WORDS, Block, address, is_null, is_set, leave_if

# Only an argument's storage has a null LINK. Its OWNER is the copy, once made.
COPY = Block.OWNER
_NEVER_ZERO = 1 << 62


def borrow(f: Function, data: Value, size: Value) -> Value:
    """A storage for the caller's memory, which lasts until the function returns."""
    storage = f.stack(BLOCK_WORDS * WORD, WORD)
    f.store_word(_NEVER_ZERO, storage, Storage.COUNT)
    f.store_word(data, storage, Storage.DATA)
    f.store_word(size, storage, Storage.BYTES)
    f.store_word(NULL, storage, COPY)
    f.store_word(NULL, storage, Block.LINK)
    return storage


def define(module: Module) -> None:
    _define_keep(module)
    _define_copy(module)
    _define_hand_over(module)


def _define_keep(module: Module) -> None:
    # Move a descriptor off the caller's memory. Views of one argument still share, in its copy.
    with module.define("keep", I1, PTR, PTR) as f:
        context, descriptor = f.parameters
        storage = f.load_word(PTR, descriptor, Descriptor.STORAGE)
        leave_if(f, is_null(f, storage), 1)
        leave_if(f, is_set(f, f.load_word(PTR, storage, Block.LINK)), 1)
        source = f.load_word(PTR, storage, Storage.DATA)
        with f.when(is_null(f, f.load_word(PTR, storage, COPY))):
            size = f.load_word(I64, storage, Storage.BYTES)
            made = f.call("take_block", PTR, context, size)
            leave_if(f, is_null(f, made), 0)
            f.call("memcpy", PTR, f.load_word(PTR, made, Storage.DATA), source, size)
            f.store_word(made, storage, COPY)
        copy = f.load_word(PTR, storage, COPY)
        offset = f.sub(f.load_word(I64, descriptor, Descriptor.DATA), address(f, source))
        counting.retain(f, copy)
        f.store_word(copy, descriptor, Descriptor.STORAGE)
        data = f.offset(f.load_word(PTR, copy, Storage.DATA), offset)
        f.store_word(data, descriptor, Descriptor.DATA)
        f.leave(1)


def _define_copy(module: Module) -> None:
    # Write the elements in row-major order, and return the end of them. The rank is at least 1.
    with module.define("copy_dense", PTR, PTR, PTR, I64, PTR, PTR, I64) as f:
        target, source, rank, sizes, strides, itemsize = f.parameters
        count, stride = f.load(I64, sizes), f.load(I64, strides)
        with f.when(f.compare("eq", rank, 1)):
            for width in (1, 2, 4, 8, 16):
                with f.when(f.compare("eq", itemsize, width)), f.loop(0, count) as n:
                    type = f"i{8 * width}"
                    element = f.load(type, f.offset(source, f.mul(n, stride), type))
                    f.store(element, f.offset(target, n, type))
            f.leave(f.offset(target, f.mul(count, itemsize)))
        cursor = f.variable(target)
        inner = f.sub(rank, 1), f.offset(sizes, WORD), f.offset(strides, WORD), itemsize
        with f.loop(0, count) as n:
            row = f.offset(source, f.mul(f.mul(n, stride), itemsize))
            cursor.set(f.call("copy_dense", PTR, cursor.get(), row, *inner))
        f.leave(cursor.get())

    with module.define("is_dense", I1, I64, PTR, PTR) as f:
        rank, sizes, strides = f.parameters
        step = f.variable(1)
        with f.loop(0, rank) as n:
            dim = f.sub(f.sub(rank, 1), n)
            size, stride = f.load_word(I64, sizes, dim), f.load_word(I64, strides, dim)
            with f.when(f.compare("ne", size, 1)):
                leave_if(f, f.compare("ne", stride, step.get()), 0)
            step.set(f.mul(step.get(), size))
        f.leave(1)


def _define_hand_over(module: Module) -> None:
    # Store at `held` a counted storage and the address of the tensor's elements, in row-major order
    # where nothing else will change them. The storage is null if there was no memory.
    with module.define("hand_over", I1, PTR, PTR, I64, I64, I64, I1, PTR) as f:
        context, descriptor, dtype, itemsize, rank, is_state, held = f.parameters
        storage = f.load_word(PTR, descriptor, Descriptor.STORAGE)
        source = f.load_word(PTR, descriptor, Descriptor.DATA)
        sizes = f.offset(descriptor, Descriptor.SIZES, I64)
        strides = f.offset(sizes, rank, I64)
        is_dense = f.call("is_dense", I1, rank, sizes, strides)
        may_share = f.binary("and", is_dense, f.binary("xor", is_state, 1))
        with (
            f.when(f.binary("and", may_share, is_set(f, storage))),
            f.when(f.compare("eq", f.load_word(I64, storage, Storage.COUNT), 1)),
        ):
            counting.retain(f, storage)
            f.store_word(storage, held, Descriptor.STORAGE)
            f.store_word(source, held, Descriptor.DATA)
            f.leave(1)
        size = f.call("dense_bytes", I64, dtype, rank, sizes)
        copy = f.call("take_block", PTR, context, size)
        f.store_word(copy, held, Descriptor.STORAGE)
        leave_if(f, is_null(f, copy), 0)
        target = f.load_word(PTR, copy, Storage.DATA)
        f.store_word(target, held, Descriptor.DATA)
        leave_if(f, f.compare("eq", size, 0), 1)
        with f.when(is_dense):
            f.call("memcpy", PTR, target, source, size)
            f.leave(1)
        f.call("copy_dense", PTR, target, source, rank, sizes, strides, itemsize)
        f.leave(1)
