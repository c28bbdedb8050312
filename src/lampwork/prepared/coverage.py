"""Compiles every variant that the declared calls can need, in each state that they lead to.

A call that no variant's guards accept is compiled. Only a variant that changes the model's state is
ever run, to see the state that follows.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lampwork.dispatch.regions import Region, Watchers
from lampwork.errors import CompileError
from lampwork.export.gaps import Gaps, refuse_if_always_raising
from lampwork.ir.containers import map_leaves, parts
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.fragment import Fragment
from lampwork.ir.loops.printer import print_program
from lampwork.ir.loops.program import Exit, Place, Program, walk, words_of
from lampwork.ops.symbolic import values as abstract
from lampwork.ops.symbolic.host_objects import HostObject
from lampwork.ops.symbolic.scalars import MAX_SIZE
from lampwork.prepared.methods import with_usual_strides
from lampwork.prepared.storage import Form, Group, Prepared
from lampwork.runtime.guards.symbols import ENDLESS_PATIENCE, Range
from lampwork.runtime.snapshot import undoer
from lampwork.runtime.variants import Variant
from lampwork.runtime.weights.ownership import PrivateWeights, reachable
from lampwork.signatures.declared import AnyNumber, AnyTensor, Choice, Signature, Symbol
from lampwork.signatures.methods import by_position, find_method

MOST_VARIANTS, MOST_STATES = 128, 2048
# How many states are tried that differ only in sizes and numbers, as a counter's do.
_MOST_ALIKE = 12

Progress = Callable[[str, float], None]  # A message, and the part of the work that is done.


@dataclass(eq=False)
class _Declared:
    """Each declared call has a history of its own, so what it fixes stays constant."""

    signature: Signature
    form: Form
    region: Region
    receiver: object
    typical: set[Variant] = field(default_factory=set)  # Those that take its typical call.


@dataclass
class _State:
    restorers: list[Callable[[], None]]
    is_new_kind: bool = True
    has_run: set[tuple[Variant, float]] = field(default_factory=set)

    def restore(self) -> None:
        for restore in self.restorers:
            restore()


class _Outdated(Exception):
    """Something that earlier variants took for a constant is none."""


class Coverage:
    def __init__(
        self, model: Any, values: Sequence[object], calls: Sequence[Signature], progress: Progress
    ) -> None:
        """`values` are all those of the model's file."""
        self._weights: PrivateWeights | None = model._lampwork_weights
        self._values, self._progress = values, progress
        self._objects = [*reachable(list(values))][1:]
        self._is_outdated = False
        watchers = Watchers(lambda: None, lambda: setattr(self, "_is_outdated", True), lambda: None)
        self._calls = [self._declare(model, call, watchers) for call in calls]
        self._expected = sum(len(call.corners()) for call in calls)
        private = [x for x in self._objects if self._weights and self._weights.holds(x)]
        initial = self._state()
        while True:
            self._groups: dict[Form, Group] = {c.form: Group([], False, False) for c in self._calls}
            self.gaps, self._is_outdated = Gaps(), False
            with suppress(_Outdated):
                self._explore(_State(initial.restorers))
                break
        initial.restore()
        for call in self._calls:
            outcomes = [outcome for variant in call.typical for outcome in variant.outcomes]
            refuse_if_always_raising(call.signature, outcomes)
        shared = [x for x in private if self._weights and not self._weights.holds(x)]
        assigned = self._weights.assigned_of(self._objects) if self._weights else []
        self.prepared = Prepared(self._groups, assigned, shared, _only_calls_forward(model))

    @property
    def count(self) -> int:
        return sum(len(group.variants) for group in self._groups.values())

    def _declare(self, model: Any, signature: Signature, watchers: Watchers) -> _Declared:
        method = find_method(model, signature.method)
        signature = Signature(
            signature.method, *by_position(method, signature.args, signature.kwargs)
        )
        executor, (receiver, *_) = method.executor_for(signature.args, signature.kwargs)
        fragment = Fragment.of(executor.graph)
        region = Region(fragment, self._weights, watchers, True, ENDLESS_PATIENCE)
        ranges = signature.ranges()
        for position, argument in enumerate(signature.arguments, 1):
            for key, name in _open_parts(argument, position):
                unbounded = Range(name, 0, MAX_SIZE) if isinstance(name, str) else None
                region.declare_varying(key, ranges.get(name, unbounded))
        form = signature.method, len(signature.args), tuple(signature.kwargs)
        return _Declared(signature, form, region, receiver)

    def _state(self) -> _State:
        """The contents of tensors are not part of it, since no guard looks at them."""
        containers = (x for x in reachable(list(self._values)) if isinstance(x, list | dict))
        return _State([restore for x in containers if (restore := undoer(x))])

    def _key(self, exact: bool) -> Hashable:
        def outline(value: object) -> object:
            if isinstance(value, np.ndarray):
                sizes = (*value.shape, *value.strides) if exact else np.minimum(value.shape, 2)
                return value.dtype, *sizes
            if isinstance(value, int | float) and not isinstance(value, bool):
                return repr(value) if exact else type(value)
            return value if isinstance(value, str | bool) else type(value)

        containers = (x for x in reachable(list(self._values)) if isinstance(x, list | dict))
        return hash(tuple(tuple(map(outline, parts(container))) for container in containers))

    def _explore(self, initial: _State) -> None:
        initial.restore()
        pending, seen, alike = deque([initial]), {self._key(True)}, Counter([self._key(False)])
        while pending:
            state = pending.popleft()
            for call in self._calls:
                for _ in self._cover(call, state, is_initial=state is initial):
                    key, kind = self._key(True), self._key(False)
                    if key not in seen and alike[kind] < _MOST_ALIKE:
                        pending.append(following := self._state())
                        following.is_new_kind = not alike[kind]
                        seen.add(key)
                        alike[kind] += 1
            if len(seen) > MOST_STATES:
                raise CompileError(f"the model's attributes take more than {MOST_STATES} forms")

    def _probes(self, call: _Declared, state: _State) -> Iterator[tuple[Hashable, Choice]]:
        yield from call.signature.probes(thorough=state.is_new_kind)
        # A guard on sizes may fail for any one value, so then all of them are tried.
        programs = [v.native.lowered for v in self._groups[call.form].variants if v.native]
        if state.is_new_kind and any(program.guards for program in programs):
            yield from call.signature.sweep()

    def _cover(self, call: _Declared, state: _State, is_initial: bool) -> Iterator[None]:
        """Pauses whenever the model is in a state that one of the calls has led to."""
        state.restore()
        for series, choice in self._probes(call, state):
            try:
                args = [call.receiver, *_arguments(call.signature, choice, np.empty)]
            except (MemoryError, ValueError):
                continue  # No caller could have such an array either.
            variants = self._groups[call.form].variants
            variant = next((v for v in variants if v.guards and v.guards.accept(args)), None)
            if variant is None:
                args = [call.receiver, *_arguments(call.signature, choice, np.zeros)]
                variant = self._compile(call, args, choice, series, is_initial and series == 0)
            if variant is not None:
                self.gaps.note_outcomes(call.signature, choice, variant.outcomes)
                call.typical |= {variant} if series == 0 else set()
            if variant is None or not any(o.writes or o.edits for o in variant.outcomes):
                continue
            # Data may decide what is assigned, so it is run on two kinds.
            for fill in (0, 1) if call.signature.is_moderate(choice) else ():
                if (variant, fill) not in state.has_run:
                    state.has_run.add((variant, fill))
                    given = _arguments(call.signature, choice, np.ones if fill else np.zeros)
                    with suppress(Exception):  # An error too may leave a new state.
                        variant.entry(lambda *_: None)(call.receiver, *given)
                    yield
                    state.restore()

    def _compile(
        self, call: _Declared, args: list[object], choice: Choice, series: Hashable, must: bool
    ) -> Variant | None:
        signature, tally = call.signature, (call, series, self._key(False))
        if not (must or self.gaps.allows_attempt(signature, choice, tally)):
            return None
        if self.count >= MOST_VARIANTS:
            raise CompileError(
                f"these calls need more than {MOST_VARIANTS} variants of the model",
                remedy="Prepare fewer calls, or narrow their ranges.",
            )
        done = self.count / max(self._expected, self.count + 1)
        self._progress(f"variant {self.count + 1}: {signature.spell(choice)}", done)
        variant = call.region.compile(args, anew=True)
        if self._is_outdated:
            raise _Outdated
        if not (refusal := variant.refusal):
            self._add(call.form, variant, args)
            return variant
        if must:
            blamed = f"at {refusal.culprit.kind}, " if refusal.culprit else ""
            remedy = "A prepared call must be native throughout, without torch."
            raise CompileError(
                f"{signature} cannot be prepared: {blamed}{refusal}", refusal.source, remedy
            )
        self.gaps.note_refusal(signature, choice, tally, refusal)
        return None

    def _add(self, form: Form, variant: Variant, args: list[object]) -> None:
        assert variant.native and variant.guards and variant.routine
        program, group = variant.native.lowered, self._groups[form]
        guards = Program(program.parameters, program.guards, [Exit(0, [])])
        variant.guards.conditions = print_program(guards)
        given = {id(part) for part in parts(args[1:]) if isinstance(part, np.ndarray | list | dict)}
        values = variant.guards.parameters_for(args)
        passed = {s for s, x in zip(program.parameters, values, strict=True) if id(x) in given}

        def is_passed(value: object) -> bool:
            return isinstance(value, HostObject) and id(value.value) in given

        changes = any(program.parameters[n] in passed for n in variant.routine.written)
        changes |= any(is_passed(edit[0]) for o in variant.outcomes for edit in o.edits)
        results = abstract.parts(
            [(o.value, o.stored, [*o.made.values()]) for o in variant.outcomes]
        )
        exposes = any(map(is_passed, results)) or not passed.isdisjoint(_placed(program))
        changes, exposes = changes or group.changes_arguments, exposes or group.exposes_arguments
        conditional = [*group.conditional, variant] if program.guards else group.conditional
        self._groups[form] = Group([*group.variants, variant], changes, exposes, conditional)


def _only_calls_forward(model: Any) -> bool:
    cls = type(model._lampwork_receiver)
    if not (forward := getattr(cls, "__methods__", {}).get("forward")):
        return False
    call = cls.__methods__.get("__call__", forward)
    is_same = call is forward or str(call.graph) == str(forward.graph)
    return is_same and not (cls.__forward_hooks__ or cls.__forward_pre_hooks__)


def _placed(program: Program) -> Iterator[Buffer]:
    """The buffers whose addresses go into results, lists and references."""
    words = (word for statement in walk(program.body) for word in words_of(statement))
    return (word.buffer for word in words if isinstance(word, Place))


def _open_parts(value: object, path: Hashable) -> Iterator[tuple[Hashable, str | AnyNumber]]:
    """What a history calls each size and number that is open, and what a signature does."""
    if isinstance(value, AnyNumber) and value.kind is not bool:
        yield (path, value.kind is float), value
    elif isinstance(value, AnyTensor):
        for dim, size in enumerate(value.sizes):
            if isinstance(size, Symbol):
                yield (path, len(value.sizes), dim), size.name
    elif isinstance(value, list | tuple | dict):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _open_parts(item, (path, step))


def _arguments(signature: Signature, choice: Choice, make: Callable[..., np.ndarray]) -> Any:
    def convert(value: object) -> object:
        if isinstance(value, AnyTensor):
            sizes = [choice[n.name] if isinstance(n, Symbol) else n for n in value.sizes]
            return with_usual_strides(make(sizes, value.dtype.numpy))
        return choice[value] if isinstance(value, AnyNumber) else value

    return map_leaves(signature.arguments, convert)
