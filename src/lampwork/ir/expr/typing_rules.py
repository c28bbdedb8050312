"""Which operands each operation takes. The verifier and the parser both ask here."""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.ir.dtypes import DType
from lampwork.ir.expr.nodes import BOOL, INDEX, Expr
from lampwork.ir.expr.operations import SIGNATURES, Domain, Op


def name_of(dtype: DType) -> str:
    return dtype.name.lower()


def operand_fault(op: Op, args: Sequence[Expr]) -> str | None:
    """What is wrong with these operands, if anything. A reduction's are its body and extents."""
    dtypes = [arg.dtype for arg in args]
    if any((arg.op is Op.ROW) != (op is Op.ELEMENT and n == 0) for n, arg in enumerate(args)):
        return "a row is read by `element(row, position)`, and by nothing else"
    wanted = _wanted(op, dtypes)
    if wanted is None:
        return None
    return f"`{op}` takes {wanted}, not ({', '.join(map(name_of, dtypes))})"


def _wanted(op: Op, dtypes: list[DType]) -> str | None:
    """What the operation takes, unless it has been given that."""
    if op in SIGNATURES:
        domain, arity = SIGNATURES[op]
        fits = len(dtypes) == arity and len(set(dtypes)) == 1 and _is_in(dtypes[0], domain)
        return None if fits else f"{arity} of one dtype, {domain}"
    first, rest = dtypes[:1], dtypes[1:]
    are_indices = all(dtype is INDEX for dtype in rest)
    is_number = bool(first) and _is_in(first[0], Domain.ANY)
    match op:
        case Op.SELECT if first != [BOOL] or len(rest) != 2 or rest[0] is not rest[1]:
            return "a bool and two values of one dtype"
        case Op.CAST | Op.BITCAST if len(dtypes) != 1:
            return "one value"
        case Op.BELOW if dtypes != [INDEX, INDEX]:
            return "two indices"
        case Op.POLYNOMIAL | Op.LOAD if first != [INDEX] or not are_indices:
            return "indices"
        case Op.ELEMENT | Op.ROW if rest != [INDEX]:
            return "a value and an index"
        case Op.RUNNING if not is_number or rest != [INDEX]:
            return "a number that is not of a half type, and an axis"
        case Op.REDUCE if not (is_number and rest and are_indices):
            return "a number that is not of a half type, and an extent for each axis"
        case Op.WIDENING_DOT if dtypes != [DType.INT32, DType.INT32]:
            return "two int32 words"
    return None


def _is_in(dtype: DType, domain: Domain) -> bool:
    if dtype.is_floating:
        return not dtype.is_half and domain is not Domain.INTEGERS
    return domain is not Domain.FLOATS
