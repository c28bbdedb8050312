"""A kernel while fusion is still adding to it."""

from __future__ import annotations

from collections import defaultdict

from lampwork.ir.expr import Binder, Const, Expr, Polynomial, Var, post_order, rebuild
from lampwork.ir.expr.buffers import Buffer, Load
from lampwork.ir.loops.program import Kernel
from lampwork.loops.analysis.cost import Trips

# Past this many operations a kernel spills registers, and compiles slower than two would.
MOST_OPERATIONS = 600


class Nest:
    """A kernel that is still taking in producers. They are substituted once, by `settle`."""

    def __init__(self, kernel: Kernel, position: int, writes: set[object]) -> None:
        self.kernel, self.position, self.writes = kernel, position, writes
        # Reductions that do not need each other share these axes, and so a loop and its loads.
        self.loops: dict[object, tuple[Var, ...]] = {}
        self.allocates: list[Buffer] = []
        self.parts = [self]  # What it has been cut into.
        self.restart()

    def restart(self) -> None:
        self.inlined: dict[Expr, Expr] = {}
        self.reads: dict[Buffer, dict[Load, None]] = defaultdict(dict)
        self.seen: set[Expr] = set()
        self.has_loops = self.contracts = False
        self.trips = Trips(self.kernel.axes)
        self.take(self.kernel.roots())

    def take(self, roots: list[Expr]) -> None:
        self.trips.note_binders(roots)
        for x in post_order(roots, lambda x: () if x in self.seen else x.args):
            if isinstance(x, Load) and x not in self.inlined:
                self.reads[x.buffer][x] = None
            elif isinstance(x, Binder):
                self.has_loops = True
                self.contracts |= x.contracts
            if not isinstance(x, (Const, Var, Polynomial)):
                self.seen.add(x)

    @property
    def operations(self) -> int:
        return len(self.seen) - len(self.inlined)

    def settle(self) -> Kernel:
        def operands(x: Expr) -> tuple[Expr, ...]:
            return (self.inlined[x],) if x in self.inlined else x.args

        if self.inlined:
            new: dict[Expr, Expr] = {}
            for x in post_order(self.kernel.roots(), operands):
                args = tuple(new[arg] for arg in operands(x))
                new[x] = args[0] if x in self.inlined else rebuild(x, args)
            self.kernel.stores = self.kernel.with_roots([new[x] for x in self.kernel.roots()])
            self.restart()
        return self.kernel

    def stores_at(self, read: Load) -> bool:
        """Whether this very point of the kernel is the one that writes what `read` reads."""
        stores = self.kernel.stores
        same = any(
            store.buffer is read.buffer and store.address is read.address for store in stores
        )
        return same and not self.kernel.ordered
