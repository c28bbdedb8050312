"""What the passes and the code generator both need to know about a processor."""

from __future__ import annotations

from dataclasses import dataclass

from lampwork.ir.dtypes import DType


@dataclass(frozen=True, slots=True)
class Machine:
    vector_bytes: int
    vector_registers: int
    multiplies_bfloat16: bool = False
    # The type of the bytes that its dot multiplies by signed ones, if it has such an instruction.
    byte_dot: DType | None = None

    def has_masked_loads(self, dtype: DType) -> bool:
        """AVX2 has them for elements of four bytes or more, and AVX-512 for any."""
        return self.vector_bytes >= (32 if dtype.itemsize >= 4 else 64)
