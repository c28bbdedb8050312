"""A `Compress` statement, which takes four elements of the mask at a time and never branches."""

from __future__ import annotations

from lampwork.codegen.builder import (
    I8,
    I64,
    PTR,
    VOID,
    Module,
    constant_vector,
    vector,
)
from lampwork.codegen.frame import Frame
from lampwork.ir.loops.program import COMPRESS_SPARE, Compress

_NAME = "compress"
_GROUP = COMPRESS_SPARE
_STEP = 16


def emit_compress(frame: Frame, s: Compress) -> None:
    if _NAME not in frame.module.functions:
        _define(frame.module)
    pointers = map(frame.pointer, (s.positions, s.mask))
    frame.f.call(_NAME, VOID, *pointers, frame.evaluator.value(s.length))


def _set_bits(bits: int) -> list[int]:
    found = [n for n in range(_GROUP) if bits >> n & 1]
    return found + [0] * (_GROUP - len(found))


def _define(module: Module) -> None:
    """Each group stores a whole vector, of which the next overwrites what was not wanted."""
    with module.define(_NAME, VOID, PTR, PTR, I64) as f:
        positions, mask, length = f.parameters
        rows = [n for bits in range(1 << _GROUP) for n in _set_bits(bits)]
        table, found = f.stack(len(rows)), f.variable(0)
        f.store(constant_vector(I8, rows), table)
        whole = f.binary("and", length, -_STEP)
        with f.loop(0, whole, _STEP) as first:
            truths = f.compare("ne", f.load(vector(I8, _STEP), f.offset(mask, first)), 0)
            word = f.convert("zext", f.convert("bitcast", truths, f"i{_STEP}"), I64)
            for start in range(0, _STEP, _GROUP):
                bits = f.binary("and", f.binary("lshr", word, start), (1 << _GROUP) - 1)
                row = f.load(vector(I8, _GROUP), f.offset(table, f.mul(bits, _GROUP)))
                places = f.convert("zext", row, vector(I64, _GROUP))
                places = f.add(places, f.splat(f.add(first, start), _GROUP))
                f.store_word(places, positions, found.get())
                found.set(f.add(found.get(), f.intrinsic("ctpop", bits)))
        with f.loop(whole, length) as place:
            f.store_word(place, positions, found.get())
            is_true = f.compare("ne", f.load(I8, f.offset(mask, place)), 0)
            found.set(f.add(found.get(), f.convert("zext", is_true, I64)))
        f.leave()
