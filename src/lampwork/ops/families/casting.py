"""Whether a result may be written into a tensor of another dtype."""

from __future__ import annotations

from lampwork.ir.dtypes import DType
from lampwork.ops.promotion import category
from lampwork.ops.table import op


@op("aten::can_cast(ScalarType from_, ScalarType to) -> bool")
def can_cast(source: DType, target: DType) -> bool:
    return category(source) <= category(target)
