"""The two public forms of a method: one lends its results, and one fills the caller's buffers."""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.codegen.builder import I32, I64, NULL, PTR, WORD, Function, Value, constant
from lampwork.codegen.support.records import is_set, leave_if
from lampwork.export.instance import Instance, store_words
from lampwork.export.interface import Port
from lampwork.export.library import Code
from lampwork.ir.expr import INDEX


def define_lending(instance: Instance, symbol: str, body: Function) -> None:
    """The last parameter of `body` is the capacity of each result, or null if there is no limit."""
    with instance.public(symbol, I32, *(x.type for x in body.parameters[:-1])) as f:
        f.leave(f.call(body.name, I32, *f.parameters, NULL))


def define_filling(instance: Instance, symbol: str, body: Function, ports: Sequence[Port]) -> None:
    """The results are copied last, so a buffer may also be an argument."""
    inputs = body.parameters[: -1 - sum(2 if port.rank else 1 for port in ports)]
    with instance.public(symbol, I32, *(x.type for x in inputs)) as f:
        operands, capacities = [*f.parameters], f.stack(len(ports) * WORD, WORD)
        tensors: list[tuple[Port, Value, Value, Value]] = []
        for number, port in enumerate(ports):
            buffer = f.add_parameter(PTR)
            if port.rank is None:
                operands.append(buffer)
                continue
            capacity = f.add_parameter(I64) if port.rank else constant(I64, 1)
            f.store_word(f.select(is_set(f, buffer), capacity, INDEX.limits[1]), capacities, number)
            lent = f.stack((1 + port.rank) * WORD, WORD)  # The address, and then the sizes.
            operands += [lent, f.offset(lent, WORD)] if port.rank else [lent]
            tensors.append((port, buffer, f.add_parameter(PTR) if port.rank else NULL, lent))
        code = f.call(body.name, I32, *operands, capacities)
        is_done = f.compare("eq", code, Code.OK)
        is_sized = f.binary("or", is_done, f.compare("eq", code, Code.BUFFER_TOO_SMALL))
        leave_if(f, f.binary("xor", is_sized, 1), code)
        for port, buffer, sizes_wanted, lent in tensors:
            sizes = [f.load_word(I64, lent, 1 + dim) for dim in range(port.rank or 0)]
            with f.when(is_set(f, sizes_wanted)):
                store_words(f, sizes, sizes_wanted)
            with f.when(f.binary("and", is_done, is_set(f, buffer))):
                size = f.mul(element_count(f, sizes), port.dtype.itemsize)
                f.call("memcpy", PTR, buffer, f.load(PTR, lent), size)
        f.leave(code)


def element_count(f: Function, sizes: Sequence[Value]) -> Value:
    count = constant(I64, 1)
    for size in sizes:
        count = f.mul(count, size)
    return count
