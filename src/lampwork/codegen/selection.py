"""Finds the few least keys of each row without sorting the rest."""

from __future__ import annotations

from lampwork.codegen.builder import I64, PTR, VOID, Function, Module, Value

_NAME = "least_keys"


def selection_task(module: Module) -> Value:
    """A task over rows, whose record is (order, keys, length, count), with count <= length.

    A row of `order` is kept sorted, and a key enters it only by beating the last, which after the
    start few do. A row in falling order would make every key do so, and is scanned backwards.
    """
    if _NAME not in module.functions:
        with module.define(_NAME, VOID, PTR, I64, I64) as f:
            record, begin, end = f.parameters
            orders, rows = (f.load_word(PTR, record, n) for n in (0, 1))
            length, count = (f.load_word(I64, record, n) for n in (2, 3))
            with f.when(f.compare("sgt", count, 0)), f.loop(begin, end) as row:
                order = f.offset(orders, f.mul(row, count), I64)
                _select(f, order, f.offset(rows, f.mul(row, length), I64), length, count)
            f.leave()
    return Value(PTR, f"@{_NAME}")


def _select(f: Function, order: Value, keys: Value, length: Value, count: Value) -> None:
    last, end = f.sub(count, 1), f.sub(length, 1)
    falls = f.compare("slt", f.load_word(I64, keys, end), f.load_word(I64, keys, 0))
    start, direction = f.select(falls, end, 0), f.select(falls, -1, 1)
    worst = f.variable(2**63 - 1)
    with f.loop(0, length) as seen:
        index = f.add(start, f.mul(seen, direction))
        key = f.load_word(I64, keys, index)
        with f.when(f.compare("sle", key, worst.get()), rare=True):
            place = f.variable(f.intrinsic("smin", seen, count))
            with f.forever() as placed:
                f.jump_unless(f.compare("sgt", place.get(), 0), placed)
                before = f.load_word(I64, order, f.sub(place.get(), 1))
                theirs = f.load_word(I64, keys, before)
                wins_tie = f.binary("and", falls, f.compare("eq", key, theirs))
                f.jump_unless(f.binary("or", f.compare("slt", key, theirs), wins_tie), placed)
                f.store_word(before, order, f.intrinsic("smin", place.get(), last))
                place.set(f.sub(place.get(), 1))
            with f.when(f.compare("slt", place.get(), count)):
                f.store_word(index, order, place.get())
            with f.when(f.compare("sge", seen, last)):
                worst.set(f.load_word(I64, keys, f.load_word(I64, order, last)))
