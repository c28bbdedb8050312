"""One object with code for several processors, which picks among them where it runs.

Each level is a whole exported model with private names. The public functions pass their arguments
to those of the best level that fits. The choice is the same throughout a process, so an instance
only ever meets the code that made it.
"""

from __future__ import annotations

from collections.abc import Mapping

from lampwork.codegen.builder import I1, I64, VOID, Function
from lampwork.codegen.support.records import is_set, leave_if
from lampwork.codegen.target import Target
from lampwork.export.library import Library
from lampwork.export.processor import IS_FIT


def combine(levels: Mapping[Target, Library]) -> Library:
    """From the least processor to the best. If none fits, the least is there to refuse."""
    if len(levels) == 1:
        return next(iter(levels.values()))
    whole = Library()
    for level, (target, library) in enumerate(levels.items(), 1):
        features = ",".join(f"+{name}" for name in sorted(target.features))
        library.annotate(f'"target-cpu"="{target.cpu}" "target-features"="{features}"')
        whole.absorb(library, _suffix(level))
    _define_choice(whole, len(levels))
    for name, (result, *parameters) in library.prototypes.items():
        f = Function(whole, name, result, parameters)
        chosen = f.call("chosen_level", I64)
        for level in range(1, len(levels) + 1):
            with f.when(f.compare("eq", chosen, level)):
                value = f.call(name + _suffix(level), result, *f.parameters)
                f.leave(None if result == VOID else value)
        whole.publish(f)
    return whole


def _suffix(level: int) -> str:
    return f".level{level}"


def _define_choice(whole: Library, count: int) -> None:
    with whole.define("best_level", I64) as f:
        for level in range(count, 1, -1):
            leave_if(f, f.call(IS_FIT + _suffix(level), I1), level)
        f.leave(1)

    # Asking the processor is slow: in a virtual machine, each question goes to the hypervisor.
    with whole.define("chosen_level", I64) as f:
        known = f.load_atomic(word := whole.words("level", 1))
        leave_if(f, is_set(f, known), known)
        f.store_atomic(best := f.call("best_level", I64), word)
        f.leave(best)
