"""Run PyTorch's own operator samples through lampwork, and compare with eager.

Each sample of `op_db` becomes a one-line function that is scripted and called. Its values, dtypes,
shapes, strides, aliasing, mutation and errors must be eager's. An entry counts as native if none of
its samples fell back to torch.
"""

import argparse
import copy
import fnmatch
import inspect
import itertools
import linecache
import math
import multiprocessing
import re
import signal
import sys
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from conformance_gradients import FellBack, compare_gradients
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils._pytree import tree_leaves

import lampwork as lw
from lampwork.ops.table import operators

DTYPES = ("float32", "float64", "float16", "bfloat16", "int64", "int32", "uint8", "bool")
SECONDS_PER_SAMPLE = 60  # Of processor time, so that a busy machine fails nothing.
# Torch does not say which of several equal elements these give the index of, unless `stable`.
ANY_TIE = ("topk", "kthvalue", "median", "nanmedian", "sort", "argsort")
# A result that is not close to eager's may be this many times further from the float64 answer.
ROUNDING_RATIO = 4


def strided(x: torch.Tensor) -> torch.Tensor:
    """The same values, with gaps between them and the dims in reverse order in memory."""
    spaced = x.new_zeros((*x.shape[::-1], 2))[..., 1]
    return spaced.permute(*range(x.dim())[::-1]).copy_(x) if x.dim() else x


def expanded(x: torch.Tensor) -> torch.Tensor:
    return x[:1].expand(x.shape) if x.dim() else x


def channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x


LAYOUTS = {"strided": strided, "expanded": expanded, "channels-last": channels_last}
VARIANTS = ("plain", "errors", "in-place", *LAYOUTS)


@dataclass
class Case:
    """A function of the sample's tensors, in which every other argument is written out."""

    text: str
    function: Callable[..., Any]
    tensors: list[torch.Tensor]

    def __str__(self) -> str:
        shapes = (f"{x.dtype}{list(x.shape)}".removeprefix("torch.") for x in self.tensors)
        return f"{self.text} on {', '.join(shapes)}"


@dataclass
class Outcome:
    native: int = 0
    reasons: Counter[str] = field(default_factory=Counter)  # Why the others were not.
    failures: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        if self.failures:
            return "WRONG"
        if self.native:
            return "partly native" if self.reasons else "native"
        return "falls back" if self.reasons else "no samples"


_serials = itertools.count()


def as_users(function: Any) -> Any:
    """The database wraps methods in small functions. Being torch's, they would not be compiled."""
    if not isinstance(function, FunctionType) or not function.__module__.startswith(
        "torch.testing"
    ):
        return function
    code, names = function.__code__, {**function.__globals__, "__name__": "sample"}
    names |= {name: as_users(names[name]) for name in code.co_names if name in names}
    adopted = FunctionType(code, names, None, function.__defaults__, function.__closure__)
    adopted.__kwdefaults__ = function.__kwdefaults__
    return adopted


def call_directly(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **kwargs)


def write_case(operator: Callable[..., Any], sample: SampleInput) -> Case:
    tensors: list[torch.Tensor] = []
    names: dict[str, Any] = {"operator": operator, "__name__": "sample"}

    def spell(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return f"x{len(tensors) - 1}"
        if isinstance(value, list | tuple):
            items = "".join(f"{spell(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, slice):
            return f"slice{spell((value.start, value.stop, value.step))}"
        is_finite = type(value) is float and math.isfinite(value)
        if is_finite or type(value) in (type(None), bool, int, str):
            return repr(value)
        names[name := f"constant{len(names)}"] = value
        return name

    arguments = [spell(value) for value in (sample.input, *sample.args)]
    arguments += [f"{keyword}={spell(value)}" for keyword, value in sample.kwargs.items()]
    text = f"operator({', '.join(arguments)})"
    if operator is torch.Tensor.__getitem__:
        text = "{}[{}]".format(*arguments)
    source = f"def sample({', '.join(f'x{n}' for n in range(len(tensors)))}):\n    return {text}\n"
    file = f"<sample {next(_serials)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    inspect.modulesbyfile[file] = __name__  # Or each look at the source searches every module.
    exec(compile(source, file, "exec"), names)
    return Case(text, names["sample"], tensors)


def cases_of(entry: OpInfo, dtype: torch.dtype, variant: str, cap: int | None) -> Iterator[Case]:
    operator = as_users(entry.inplace_variant if variant == "in-place" else entry.op)
    if variant == "errors":
        has_errors = entry.error_inputs_func is not None and dtype is torch.float32
        samples = [error.sample_input for error in entry.error_inputs("cpu")] if has_errors else []
    else:
        samples = list(entry.sample_inputs("cpu", dtype)) if operator else []
    if cap is not None and len(samples) > cap:
        samples = [samples[(2 * n + 1) * len(samples) // (2 * cap)] for n in range(cap)]
    for sample in samples:
        case = write_case(operator, sample)
        if variant in LAYOUTS:
            before = case.tensors
            case.tensors = [LAYOUTS[variant](x) if is_plain(x) else x for x in before]
            if all(
                a is b or a.stride() == b.stride()
                for a, b in zip(before, case.tensors, strict=True)
            ):
                continue
        yield case


def is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def attempt(function: Callable[..., Any], tensors: list[torch.Tensor]) -> tuple[list[Any], Any]:
    """Call on copies that alias as the originals do. Gives those, and the result or the error."""
    dense = iter(copy.deepcopy([x.detach() for x in tensors if is_plain(x)]))
    arguments = [next(dense) if is_plain(x) else x.clone() for x in tensors]
    torch.manual_seed(0)
    try:
        return arguments, function(*arguments)
    except Exception as error:
        return arguments, error


def sharing(values: list[Any]) -> list[tuple[int, int]]:
    """For each tensor, the first that is the same object, and the first that shares its memory."""
    tensors = [x for x in values if is_plain(x) and x.numel()]
    objects, memory = [id(x) for x in tensors], [x.untyped_storage().data_ptr() for x in tensors]
    return [(objects.index(a), memory.index(b)) for a, b in zip(objects, memory, strict=True)]


def steps(x: torch.Tensor) -> list[int]:
    """The strides that are ever taken."""
    return [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def as_accurate(actual: Any, expected: Any, exact: Any) -> bool:
    """Whether a result is about as near to the float64 answer as eager's own is."""
    if not all(is_plain(x) and x.is_floating_point() for x in (actual, expected, exact)):
        return False
    finite = expected.isfinite() & exact.isfinite()
    specials = [x.masked_fill(finite, 0) for x in (actual, expected)]
    if not finite.any() or not torch.allclose(*specials, equal_nan=True):
        return False
    ours, theirs = ((x.double() - exact)[finite].abs().max() for x in (actual, expected))
    last_place = torch.finfo(expected.dtype).eps * exact[finite].abs().max()
    return bool(ours <= ROUNDING_RATIO * max(theirs, last_place))


def pick_alike(x: torch.Tensor, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Whether two tensors of indices pick equal elements of `x` along some dim."""
    for dim in range(x.dim()):
        indices = [i if i.dim() == x.dim() else i.unsqueeze(dim) for i in (ours, theirs)]
        with suppress(RuntimeError):
            if torch.equal(*(x.gather(dim, index) for index in indices)):
                return True
    return False


def compare(entry: OpInfo, case: Case, ours: Any, theirs: Any) -> None:
    """Raise AssertionError unless two attempts did the same."""
    if isinstance(ours[1], Exception) or isinstance(theirs[1], Exception):
        assert isinstance(ours[1], type(theirs[1])), f"gave {ours[1]!r}; eager gave {theirs[1]!r}"
        return
    actuals, expecteds = tree_leaves(ours), tree_leaves(theirs)
    assert len(actuals) == len(expecteds), "gave another number of results"
    for position, (actual, expected) in enumerate(zip(actuals, expecteds, strict=True)):
        if not isinstance(expected, torch.Tensor):
            assert type(actual) is type(expected), f"gave {actual!r}; eager gave {expected!r}"
            assert actual == expected or expected != expected, f"gave {actual}, not {expected}"
            continue
        assert isinstance(actual, torch.Tensor), f"gave {actual!r} for a tensor"
        kinds = [(x.dtype, x.shape, is_plain(x) and steps(x)) for x in (actual, expected)]
        assert kinds[0] == kinds[1], f"dtype, shape and strides are {kinds[0]}, not {kinds[1]}"
        if entry.has_nondeterministic_output or expected.is_meta:
            continue
        is_index = entry.name in ANY_TIE and position == len(expecteds) - 1
        may_tie = is_index and expected.dtype is torch.int64 and "stable=True" not in case.text
        if may_tie and pick_alike(case.tensors[0], actual, expected):
            continue
        try:
            torch.testing.assert_close(actual, expected, equal_nan=True)
        except AssertionError:
            wide = [x.double() if x.is_floating_point() else x for x in case.tensors]
            exact = tree_leaves(attempt(case.function, wide))
            if len(exact) != len(expecteds) or not as_accurate(actual, expected, exact[position]):
                raise
    assert sharing(actuals) == sharing(expecteds), "its tensors alias otherwise than eager's"


def run_case(entry: OpInfo, case: Case, outcome: Outcome) -> None:
    theirs = attempt(case.function, case.tensors)
    try:
        compiled = lw.script(case.function)
    except lw.CompileError as refusal:
        outcome.reasons[f"refused: {str(refusal).splitlines()[0]}"] += 1
        return
    try:
        compare(entry, case, attempt(compiled, case.tensors), theirs)
    except AssertionError as difference:
        outcome.failures.append(f"{case}: {textwrap.shorten(str(difference), 400)}")
        return
    if not isinstance(theirs[1], Exception):
        _, report = attempt(lambda *tensors: lw.explain(compiled, *tensors), case.tensors)
        if isinstance(report, Exception):
            outcome.failures.append(f"{case}: explain raised {report!r}")
        elif report.fallbacks:
            outcome.reasons[re.sub(r" at <sample \d+>:2", "", str(report.fallbacks[0]))] += 1
        else:
            outcome.native += 1


def run_gradient_case(entry: OpInfo, case: Case, outcome: Outcome, order: int) -> None:
    if entry.supports_autograd and all(map(is_plain, case.tensors)):
        # A second derivative at a kink is a matter of how the first was spelled.
        ties = order == 1 and entry.name not in ("topk", "kthvalue", "sort", "msort")
        try:
            outcome.native += compare_gradients(case.function, case.tensors, order, ties)
        except (FellBack, lw.CompileError) as reason:
            outcome.reasons[re.sub(r" at <sample \d+>:2", "", str(reason).splitlines()[0])] += 1
        except Exception as difference:
            outcome.failures.append(f"{case}: {textwrap.shorten(repr(difference), 400)}")


def run_entries(entries: list[OpInfo], dtype: torch.dtype, options: Any, pipe: Connection) -> None:
    """Runs in a process of its own, and names each case first so that a crash can be placed."""
    for entry in entries:
        outcome = Outcome()
        for variant in options.variants:
            torch.manual_seed(0)
            for case in cases_of(entry, dtype, variant, options.samples):
                case.text = f"[{variant}] {case.text}"
                pipe.send(str(case))
                signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_SAMPLE)  # It ends the process.
                if options.gradients:
                    run_gradient_case(entry, case, outcome, options.gradients)
                else:
                    run_case(entry, case, outcome)
        pipe.send(outcome)


def next_outcome(pipe: Connection) -> Outcome | str:
    """What the worker finds of its next entry, or else what became of the worker."""
    message: Any = "making its samples"
    try:
        while not isinstance(message, Outcome):
            message = pipe.recv()
    except EOFError:
        return f"{message}: crashed or hung"
    return message


def outcomes_of(entries: list[OpInfo], dtype: torch.dtype, options: Any) -> Iterator[Outcome]:
    """One for each entry. After a crash, a new worker goes on from the following entry."""
    context = multiprocessing.get_context("fork")
    done = 0
    while done < len(entries):
        reader, writer = context.Pipe(duplex=False)
        work = (entries[done:], dtype, options, writer)
        worker = context.Process(target=run_entries, args=work, daemon=True)
        worker.start()
        writer.close()
        outcome: Outcome | str = Outcome()
        while done < len(entries) and isinstance(outcome, Outcome):
            outcome, done = next_outcome(reader), done + 1
            yield outcome if isinstance(outcome, Outcome) else Outcome(failures=[outcome])
        worker.kill()
        worker.join()


def operator_page(outcomes: dict[str, Outcome], cap: int | None) -> str:
    def listed(names: Any) -> str:
        return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100)

    sections = {
        "native": "Every sample that was taken ran as native code.",
        "partly native": "Some forms of the call run on torch. `lw.explain` names the reason.",
        "falls back": "These run on torch, which must then be installed.",
        "no samples": "Eager accepts none of their samples on the CPU.",
        "WRONG": "At least one sample differs from eager.",
    }
    lines = [
        "# Operators",
        f"`make conformance` writes this page. It runs the samples of the {len(outcomes)} entries"
        f" in `op_db`, the\noperator tests of PyTorch {torch.__version__}, that take float32 on the"
        " CPU, and compares values, dtypes,\nshapes, strides, aliasing, mutation and errors with"
        " eager.",
    ]
    if cap:
        lines.append(
            f"This run had `--samples {cap}`: of each entry it took at most {cap} samples, evenly"
            f" spread, and at most {cap}\ncalls that must raise. With every sample, some native"
            " entries may prove only partly native."
        )
    for status, meaning in sections.items():
        if names := [name for name, outcome in outcomes.items() if outcome.status == status]:
            lines += [f"## {status.capitalize()}: {len(names)}", meaning, listed(names)]
    lines += [
        f"## Operators with a native definition: {len(operators())}",
        "These are the names that appear in graphs. Those without a namespace are in `aten`.",
        listed(name.removeprefix("aten::") for name in operators()),
    ]
    return "\n\n".join(lines) + "\n"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="entries, as shell patterns")
    parser.add_argument("--dtypes", nargs="+", choices=(*DTYPES, "all"), default=["float32"])
    parser.add_argument("--variants", nargs="+", choices=(*VARIANTS, "all"), default=VARIANTS[:2])
    parser.add_argument("--samples", type=int, help="at most this many of each, evenly spread")
    parser.add_argument("--write", type=Path, help="write the operator table to this file")
    parser.add_argument("--gradients", type=int, choices=(1, 2), help="compare those of this order")
    parser.add_argument("--verbose", action="store_true", help="list every failure and fallback")
    options = parser.parse_args()
    options.dtypes = DTYPES if "all" in options.dtypes else options.dtypes
    options.variants = VARIANTS if "all" in options.variants else options.variants
    if options.write and "float32" not in options.dtypes:
        parser.error("the operator table is of float32")
    return options


def main() -> int:
    options = parse_options()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # Its thread pool does not survive a fork.
    # Many entries go through this to be seeded, which `attempt` does for all.
    database.wrapper_set_seed = call_directly
    wrong = 0
    for name in options.dtypes:
        dtype, outcomes = getattr(torch, name), {}
        entries = [
            entry
            for entry in database.op_db
            if any(fnmatch.fnmatchcase(entry.full_name, pattern) for pattern in options.names)
            and dtype in entry.supported_dtypes("cpu")
        ]
        for entry, outcome in zip(entries, outcomes_of(entries, dtype, options), strict=True):
            outcomes[entry.full_name] = outcome
            if outcome.failures or (options.verbose and outcome.reasons):
                print(f"{entry.full_name} ({name}): {outcome.status}, {outcome.native} native")
                details = [
                    *outcome.failures,
                    *(f"{n} x {why}" for why, n in outcome.reasons.items()),
                ]
                shown = details if options.verbose else outcome.failures[:2]
                print(textwrap.indent("\n".join(shown), "    "), flush=True)
        counts = Counter(outcome.status for outcome in outcomes.values())
        print(f"{name}: {len(outcomes)} entries;", ", ".join(f"{n} {s}" for s, n in counts.items()))
        wrong += counts["WRONG"]
        if options.write and dtype is torch.float32:
            options.write.write_text(operator_page(outcomes, options.samples))
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
