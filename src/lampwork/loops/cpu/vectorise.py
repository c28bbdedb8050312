"""Chooses which axes of a kernel get the vectors, by estimating the cost of each choice."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import ceil

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, INDEX, Binder, Expr, Op, Var, post_order
from lampwork.ir.expr.buffers import Load, loads_among
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import TINY, Kernel
from lampwork.loops.analysis.affine import clamped_run, constant_step, typical_step
from lampwork.loops.analysis.cost import FAR_BYTES, binders, operation_cost, points, straight_cost
from lampwork.loops.cpu.machine import Machine
from lampwork.loops.cpu.packing import can_pack, is_fixed, reuse

# Cycles, roughly: for an element loaded or stored alone, and for combining a vector's lanes.
_GATHER = 1.0
_HORIZONTAL = 8.0
_CONFLICT = 4.0  # For an element stored alone, where the lanes fall on one set of the cache.
_LATENCY = 3.0  # Of a float addition that waits for the one before it.
# A reduction this cheap may be run on each lane of the kernel's vectors at once.
_MOST_ACROSS = 6
_TILE_ROWS = 6
# Rows that lie a power of two apart share a set of the cache, which has eight ways for them all.
_MOST_STREAMS = 4


@dataclass(eq=False)
class Group:
    """Reductions that share their loops."""

    axes: tuple[Var, ...]
    members: list[Binder]

    @property
    def contracts(self) -> bool:
        return any(x.contracts for x in self.members)

    @property
    def cost(self) -> int:
        return sum(map(operation_cost, self.inside))

    @cached_property
    def terms(self) -> int:
        """The multiplications in a step of one sum: several, if a group of channels is one step."""
        count = sum(x.op in (Op.MUL, Op.WIDENING_DOT) for x in self.inside) // len(self.members)
        return count if self.contracts and count > TINY else 1

    @cached_property
    def free(self) -> frozenset[Var]:
        return frozenset().union(*(x.free for x in self.members))

    @cached_property
    def inside(self) -> list[Expr]:
        """What is evaluated inside the loops."""
        own = frozenset(self.axes)
        bodies = (x.body for x in self.members)
        parts = post_order(bodies, lambda x: () if x.free.isdisjoint(own) else x.args)
        return [x for x in parts if not x.free.isdisjoint(own)]

    @cached_property
    def loads(self) -> list[Load]:
        return loads_among(self.inside)


def grouped(reductions: list[Binder]) -> list[Group]:
    members: dict[tuple[Var, ...], list[Binder]] = {}
    for x in reductions:
        members.setdefault(x.axes, []).append(x)
    return [Group(axes, group) for axes, group in members.items()]


class Vectoriser:
    def __init__(self, kernel: Kernel, machine: Machine, packs: bool) -> None:
        self.kernel, self.machine, self.packs = kernel, machine, packs
        found = binders(kernel.roots())
        self.groups = grouped(found)
        self.parts = list(post_order(kernel.roots()))
        self.loads = loads_among(self.parts)
        # Axes that cannot have lanes: another loop's length or a cached row depends on them.
        self.serial = {v for x in found for extent in x.extents for v in extent.free}
        self.serial |= {v for x in found if x.op is Op.ROW for v in x.free} | set(kernel.ordered)
        self.shortened = {
            variable
            for x in found
            for variable, extent in zip(x.axes, x.extents, strict=True)
            if extent is not variable.extent
        }
        sizes = Counter(
            max(x.dtype.itemsize, 4) for x in self.parts if x.args and x.dtype not in (INDEX, BOOL)
        )
        self.width = machine.vector_bytes // (8 if sizes[8] > sizes[4] else 4)

    def can_pack(self, read: Load) -> bool:
        return self.packs and can_pack(read, self.kernel, self.shortened)

    def lanes(self, registers: int, variable: Var) -> int:
        """So many registers' worth, but no more than the extent needs or the cache can serve."""
        lanes = self.width * registers
        if self._crosses_rows(variable):
            lanes = min(lanes, _MOST_STREAMS)
        while lanes // 2 >= variable.extent.high and lanes > 1:
            lanes //= 2
        return lanes

    def _crosses_rows(self, variable: Var) -> bool:
        """Whether each lane walks along a row of its own, as those of a scan do."""
        steps = (typical_step(x.address, variable) for x in self.loads)
        is_outer = variable in self.kernel.axes and self.kernel.axes[-1] in self.kernel.ordered
        return is_outer and any(step > TINY for step in steps)

    def choose(self) -> tuple[Var | None, list[Group]]:
        """The kernel's vector axis, and the groups that are vectorised along their own last."""
        candidates = [a for a in reversed(self.kernel.axes) if a not in self.serial]
        options = [self._estimate(variable) for variable in (*candidates, None)]
        return min(options, key=lambda option: option[0])[1:]

    def _estimate(self, vector: Var | None) -> tuple[float, Var | None, list[Group]]:
        inner = frozenset(variable for group in self.groups for variable in group.axes)
        outside = [x for x in self.parts if x.free.isdisjoint(inner) and self._is_innermost(x)]
        stores = sum(
            self._access(store.address, store.value.dtype, vector, is_load=False)
            for store in self.kernel.stores
        )
        total = points(self.kernel.axes) * (self._pointwise(outside, vector) + stores)
        if any(x.op is Op.RUNNING and x.dtype.is_floating for x in outside):
            total = max(total, points(self.kernel.axes) * self._share(vector) * _LATENCY)
        own = []
        for group in self.groups:
            inside, free = group.inside, group.free
            depth = max((n + 1 for n, a in enumerate(self.kernel.axes) if a in free), default=0)
            runs, steps = points(self.kernel.axes[:depth]), points(group.axes)
            combine = len(group.members) * _HORIZONTAL
            alone = steps * self._pointwise(inside, group.axes[-1]) + combine
            nested = not free.isdisjoint(inner)
            if nested or vector in free:
                along = steps * self._pointwise(inside, vector if vector in free else None)
                if group.contracts and vector in free:
                    along = steps * self._tiled(group, vector)
                light = straight_cost(group.members) <= _MOST_ACROSS * len(group.members)
                crosses = (
                    light
                    and not nested
                    and len(binders(group.members)) == len(group.members) <= TINY
                )
                if not crosses or along <= alone - combine * 0.75:
                    total += runs * along
                    continue
                alone -= combine * 0.75
            total += runs * alone
            own.append(group)
        return total, vector, own

    def _tiled(self, group: Group, vector: Var) -> float:
        """A step of a product, whose vector loads serve several rows of a register tile."""
        # A tile one vector wide waits for its loads: it has one for each multiply-add.
        rate = 2 if hint(vector.extent) > self.width else 1
        cost = len(group.members) * self._share(vector) / rate
        for read in (x for x in group.loads if vector in x.free):
            uses, packable = max(reuse(read, self.kernel), 1), self.can_pack(read)
            cost += (
                self._access(read.address, read.dtype, vector, packable) / min(uses, _TILE_ROWS) / 2
            )
            if packable and not is_fixed(read) and constant_step(read.address, vector) != 1:
                cost += _GATHER / uses
        return cost

    def _is_innermost(self, x: Expr) -> bool:
        return not self.kernel.axes or self.kernel.axes[-1] in x.free

    def _share(self, vector: Var | None) -> float:
        """Vector operations for each element."""
        extent = 1 if vector is None else max(hint(vector.extent), 1)
        return ceil(extent / self.width) / extent

    def _access(
        self,
        address: Expr,
        dtype: DType,
        vector: Var | None,
        packable: bool = False,
        is_load: bool = True,
    ) -> float:
        step = 0 if vector is None else constant_step(address, vector)
        if step in (0, 1) or packable:
            return self._share(vector) * (0.5 if step in (0, 1) else 0.55)
        if step is not None and -1 <= step <= TINY:
            return self._share(vector) * max(step, 1)
        has_masks = is_load and self.machine.has_masked_loads(dtype)
        if has_masks and vector is not None and clamped_run(address, vector):
            return self._share(vector)
        if not is_load and step is not None and step * 4 % FAR_BYTES == 0:
            return _CONFLICT * self._share(vector) * self.width
        # Next along another axis are its neighbours, so it can be loaded by rows and transposed.
        by_rows = (
            is_load
            and not self.groups
            and any(constant_step(address, a) == 1 for a in self.kernel.axes)
        )
        return _GATHER * self._share(vector) * self.width * (0.6 if by_rows else 1)

    def _pointwise(self, parts: list[Expr], vector: Var | None) -> float:
        loads = [x for x in parts if x.op in (Op.LOAD, Op.ELEMENT)]
        memory = sum(
            self._access(x.address, x.dtype, vector, self.can_pack(x))
            if isinstance(x, Load)
            else self._access(x.args[1], x.dtype, vector)
            for x in loads
        )
        arithmetic = sum(map(operation_cost, parts)) - len(loads)
        return memory + arithmetic * self._share(vector) / 2
