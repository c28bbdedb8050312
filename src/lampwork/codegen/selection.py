"""Finds the few least keys of a row without sorting the rest.

The keys are dealt into twice as many hands as are wanted. The hands' least keys are ranked, which
gives a threshold that enough keys reach, and usually few more. Only those are sorted. Nothing
branches on a key before that, and at worst, when most keys tie, it costs one whole sort.
"""

from __future__ import annotations

from lampwork.codegen import sort
from lampwork.codegen.builder import I64, PTR, VOID, WORD, Function, Module, Value, mangle, vector
from lampwork.ir.dtypes import DType

# The candidates' keys and indices, and room to scatter both into.
SCRATCH_WORDS = 4

_NAME = "least_keys"
_LEAST, _GREATEST = DType.INT64.limits
# Hands are ranked a table at a time, which keeps the time linear in their number.
_HANDS = 32


def selection_function(module: Module) -> str:
    """The name of `void (ptr order, ptr keys, ptr scratch, i64 length, i64 count)`, which gives
    the first `count` indices of the stable order, where 0 < count <= length."""
    if _NAME not in module.functions:
        with module.define(_NAME, VOID, PTR, PTR, PTR, I64, I64) as f:
            order, given, scratch, length, count = f.parameters
            keys, indices, spare_keys, sorted_indices = (
                f.offset(scratch, f.mul(length, n), I64) for n in range(SCRATCH_WORDS)
            )
            threshold, found = _threshold(f, given, length, count), f.variable(0)
            with f.loop(0, length) as i:
                f.store_word(i, indices, found.get())
                reaches = f.compare("sle", f.load_word(I64, given, i), threshold)
                found.set(f.add(found.get(), f.convert("zext", reaches, I64)))
            with f.loop(0, found.get()) as n:
                f.store_word(f.load_word(I64, given, f.load_word(I64, indices, n)), keys, n)
            arrays = sorted_indices, keys, indices, spare_keys, sorted_indices
            f.call(sort.range_function(module), VOID, *arrays, found.get())
            f.call("memcpy", PTR, order, sorted_indices, f.mul(count, WORD))
            f.leave()
    return _NAME


def _threshold(f: Function, keys: Value, length: Value, count: Value) -> Value:
    """A key that at least `count` keys are no greater than. Each table supplies its share."""
    type, minima = vector(I64, _HANDS), f.stack(_HANDS * WORD)
    tables = f.binary("udiv", f.add(count, _HANDS // 2 - 1), _HANDS // 2)
    share = f.splat(f.binary("udiv", f.add(count, f.sub(tables, 1)), tables), _HANDS)
    hands, threshold = f.mul(tables, _HANDS), f.variable(_GREATEST)
    with f.when(f.compare("sle", hands, length)):
        threshold.set(_LEAST)
        with f.loop(0, hands, _HANDS) as first:
            least = f.variable(f.load_word(type, keys, first))
            with f.loop(f.add(first, hands), f.sub(length, _HANDS - 1), hands) as dealt:
                least.set(f.intrinsic("smin", least.get(), f.load_word(type, keys, dealt)))
            f.store(least.get(), minima)
            is_early = f.compare("slt", sort.count_less(f, least.get(), minima, _HANDS), share)
            early = f.select(is_early, least.get(), _LEAST)
            last = f.call(f"llvm.vector.reduce.smax.{mangle(type)}", I64, early)
            threshold.set(f.intrinsic("smax", threshold.get(), last))
    return threshold.get()
