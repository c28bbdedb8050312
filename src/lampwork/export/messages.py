"""The text of an error, as plain pieces between the numbers that are only known at run time."""

from __future__ import annotations

from collections.abc import Iterator

from lampwork.errors import GuardFailed, located
from lampwork.ir.hints import hint
from lampwork.ops.symbolic.emission import Text
from lampwork.ops.symbolic.host_objects import HostObject
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Outcome, leaves


def is_untraced(outcome: Outcome) -> bool:
    """Whether a traced program has found that the call is not one that it knows."""
    return outcome.failure is not None and outcome.failure.error is GuardFailed


def failure_pieces(outcome: Outcome) -> list[str | Sym]:
    assert outcome.failure is not None
    place = f"\n{located('', outcome.source)}" if outcome.source else ""
    text = _pieces(outcome.failure.text) if outcome.failure.maker is None else ()
    return [f"{outcome.failure.error.__name__}: ", *text, place]


def describe_failure(outcome: Outcome) -> str:
    """Its text for the call that was compiled."""
    return "".join(x if isinstance(x, str) else str(hint(x.expr)) for x in failure_pieces(outcome))


def _pieces(value: object) -> Iterator[str | Sym]:
    if isinstance(value, Text):
        first, *rest = value.template.split("{}")
        yield first
        for argument, text in zip(value.arguments, rest, strict=False):
            yield from (*_pieces(argument), text)
    elif isinstance(value, Sym):
        yield value
    elif isinstance(value, (Tensor, NativeList)):
        yield f"<{value.kind}>"
    elif isinstance(value, (list, tuple)) and leaves(value):
        yield "["
        for position, item in enumerate(value):
            yield from (", " * bool(position), *_pieces(item))
        yield "]"
    else:
        yield format(value.value if isinstance(value, HostObject) else value)
