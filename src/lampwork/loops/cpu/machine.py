"""What the passes and the code generator both need to know about a processor."""

from __future__ import annotations

from dataclasses import dataclass

from lampwork.ir.dtypes import DType

# A multiply-add takes four cycles, and two can start in each.
LATENCY = 4


@dataclass(frozen=True, slots=True)
class Machine:
    vector_bytes: int
    vector_registers: int
    multiplies_bfloat16: bool = False
    # The type of the bytes that its dot multiplies by signed ones, if it has such an instruction.
    byte_dot: DType | None = None
    is_neon: bool = False

    def step_cycles(self, products: int, vectors: int, scalars: int) -> float:
        """For one step of a loop that loads so many vectors and scalars, and multiplies them."""
        if self.is_neon:
            # Its vectors are so short that dispatch is the limit, so a larger tile is always
            # better. These are the micro-operations that llvm-mca counts, at Cortex-A76's rate.
            return max(products / 2, (products + 1.5 * vectors + 2 * scalars + 7) / 4, LATENCY)
        return max(products / 2, (vectors + scalars) / 1.5, LATENCY)

    def has_masked_loads(self, dtype: DType) -> bool:
        """AVX2 has them for elements of four bytes or more, and AVX-512 for any."""
        return self.vector_bytes >= (32 if dtype.itemsize >= 4 else 64)
