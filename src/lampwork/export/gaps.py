"""The declared calls that compiled code will not cover, and when to stop trying to cover them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from lampwork.errors import CompileError, NotNative
from lampwork.export.messages import describe_failure, is_untraced
from lampwork.ops.symbolic.values import Outcome
from lampwork.signatures.declared import LARGEST_WITHOUT_RANGE, Choice, Signature

# Code that needs a symbol's very value would take a variant for each. So a series of calls ends
# after this many attempts, unless a range says how many there can be and none is refused.
_MOST_IN_SERIES = 6


class Gaps:
    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}  # By call.
        self._attempts = Counter[Hashable]()
        self._refusals: dict[Hashable, str] = {}  # The latest in each series.
        self._untraced: set[int] = set()

    def allows_attempt(self, signature: Signature, choice: Choice, series: Hashable) -> bool:
        """Whether to compile a call that nothing takes. If not, it is noted."""
        if signature.is_moderate(choice) and self._attempts[series] < _MOST_IN_SERIES:
            self._attempts[series] += not signature.is_bounded()
            return True
        reason = self._refusals.get(series, "each value would need code of its own")
        if not signature.is_moderate(choice):
            reason = f"a value over {LARGEST_WITHOUT_RANGE:,} is compiled only if a range has it"
        self.reasons.setdefault(signature.spell(choice), reason)
        return False

    def note_refusal(
        self, signature: Signature, choice: Choice, series: Hashable, refusal: NotNative
    ) -> None:
        self._attempts[series] += signature.is_bounded()
        place = f" ({refusal.source})" if refusal.source else ""
        self.reasons.setdefault(signature.spell(choice), f"{refusal}{place}")
        self._refusals[series] = f"others like it are refused: {refusal}{place}"

    def note_outcomes(
        self, signature: Signature, choice: Choice, outcomes: Sequence[Outcome]
    ) -> None:
        """Of the variant that takes a call."""
        if id(outcomes) not in self._untraced and all(map(is_untraced, outcomes)):
            self._untraced.add(id(outcomes))
            self.reasons.setdefault(signature.spell(choice), "it has not been traced")


def refuse_if_always_raising(signature: Signature, outcomes: Sequence[Outcome]) -> None:
    """`outcomes` are those of the typical call, in every state."""
    if outcomes and all(outcome.failure for outcome in outcomes):
        call = signature.spell(signature.typical())
        raise CompileError(f"{call} always raises {describe_failure(outcomes[0])}")
