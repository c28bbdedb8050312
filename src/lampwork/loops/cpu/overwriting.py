"""Has a product write its result over a large temporary that its epilogue is the last to read.

A residual stream is then one piece of memory, and each layer moves half as much through the caches.
"""

from __future__ import annotations

from collections import Counter

from lampwork.ir.expr import Expr, rewrite
from lampwork.ir.expr.buffers import Access, Buffer, loads_in
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import (
    Define,
    Kernel,
    Program,
    Statement,
    Store,
    buffers_read,
    buffers_written,
    nested_blocks,
    walk,
)
from lampwork.loops.analysis.cost import RESIDENT_BYTES, binders


def overwrite_operands(program: Program) -> None:
    """It is sound where each point reads only the element that it writes, and nothing but kernels
    can see either buffer."""
    statements = list(walk(program.body))
    free = {s.buffer for s in statements if isinstance(s, Define) and _is_large(s.buffer)}
    if not free:
        return
    last_use: dict[Buffer, Statement] = {}
    stores: Counter[Buffer] = Counter()
    for statement in (s for s in statements if not isinstance(s, Define)):
        used = [*buffers_read(statement), *buffers_written(statement)]
        last_use.update(dict.fromkeys(used, statement))
        if isinstance(statement, Kernel):
            stores.update(store.buffer for store in statement.stores)
        else:
            free.difference_update(used)
    homes: dict[Buffer, Buffer] = {}
    for block in [program.body, *(inner for s in statements for inner in nested_blocks(s))]:
        own = free & {s.buffer for s in block if isinstance(s, Define)}
        for kernel in (s for s in block if isinstance(s, Kernel)):
            for store in (x for x in kernel.stores if x.buffer in own and stores[x.buffer] == 1):
                ending = (b for b in buffers_read(kernel) if b in own and last_use[b] is kernel)
                if old := next((b for b in ending if _can_replace(kernel, store, b)), None):
                    homes[store.buffer] = homes.get(old, old)
                    own.remove(old)
        block[:] = [s for s in block if not (isinstance(s, Define) and s.buffer in homes)]
    for kernel in (s for s in statements if isinstance(s, Kernel)):
        if not homes.keys().isdisjoint([*buffers_read(kernel), *buffers_written(kernel)]):
            _move(kernel, homes)


def _is_large(buffer: Buffer) -> bool:
    return hint(buffer.size) * buffer.dtype.itemsize > RESIDENT_BYTES and not buffer.is_precomputed


def _can_replace(kernel: Kernel, store: Store, old: Buffer) -> bool:
    new = store.buffer
    if old.dtype is not new.dtype or old.size is not new.size or old in buffers_written(kernel):
        return False
    if kernel.ordered or not store.address.free.issuperset(kernel.axes):
        return False
    reads = (x for x in loads_in(*kernel.roots()) if x.buffer is old)
    is_in_step = all(x.address is store.address and not x.is_word for x in reads)
    return is_in_step and any(x.contracts for x in binders(kernel.roots()))


def _move(kernel: Kernel, homes: dict[Buffer, Buffer]) -> None:
    def moved(x: Expr) -> Expr:
        return x.of(homes[x.buffer]) if isinstance(x, Access) and x.buffer in homes else x

    stores = kernel.with_roots(rewrite(kernel.roots(), moved))
    kernel.stores = [Store(homes.get(x.buffer, x.buffer), x.address, x.value) for x in stores]
