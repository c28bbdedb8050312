"""What `conformance.py` has found, kept in a file and written up as the operator table."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from conformance_cases import DTYPES, VARIANTS
from conformance_comparison import ROUNDING_RATIO

from lampwork.ops.symbolic.table import operators

Key = tuple[str, str, str]  # An entry, a dtype and a variant.
MEANINGS = {
    "native": "Every float32 sample that was run was native code.",
    "partly native": "Some forms of the call run on torch. `lw.explain` names the reason.",
    "falls back": "These run on torch, which must then be installed.",
    "no samples": "Eager accepts none of their samples on the CPU.",
}


@dataclass
class Outcome:
    calls: int = 0
    special_calls: int = 0  # The same calls again, with special values.
    cap: int | None = None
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


def read_results(path: Path) -> dict[Key, Outcome]:
    """A later line replaces an earlier one."""
    records = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {tuple(key): Outcome(**fields) for key, fields in records}


def add_result(path: Path, key: Key, outcome: Outcome) -> None:
    with path.open("a") as file:
        print(json.dumps([key, vars(outcome)]), file=file)


def statuses(results: dict[Key, Outcome], dtype: str, variants: Iterable[str]) -> dict[str, str]:
    merged: dict[str, Outcome] = {}
    for (name, its_dtype, variant), outcome in results.items():
        if its_dtype == dtype and variant in variants:
            total = merged.setdefault(name, Outcome())
            total.native += outcome.native
            total.reasons.update(outcome.reasons)
            total.failures += outcome.failures
    return {name: outcome.status for name, outcome in merged.items()}


def _listed(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100)


def _coverage(results: dict[Key, Outcome]) -> str:
    """A table of the calls made in each variant and dtype."""
    rows = [["Variant", "What it is", *DTYPES], ["---"] * (2 + len(DTYPES))]
    for variant, meaning in VARIANTS.items():
        cells = []
        for dtype in DTYPES:
            found = [outcome for key, outcome in results.items() if key[1:] == (dtype, variant)]
            calls = sum(outcome.calls for outcome in found)
            is_whole = all(o.cap is None or o.calls < o.cap for o in found)
            cells.append(f"{calls:,}{' (all)' * is_whole}" if calls else "")
        rows.append([f"`{variant}`", meaning, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def operator_page(results: dict[Key, Outcome]) -> str:
    known = statuses(results, "float32", ["plain", "errors"])
    wrong = [
        f"{len(outcome.failures)} of {outcome.calls} of `{name}` ({dtype}, {variant})"
        for (name, dtype, variant), outcome in results.items()
        if outcome.failures
    ]
    capped = [
        name
        for (name, *rest), outcome in results.items()
        if rest == ["float32", "plain"] and outcome.calls == outcome.cap
    ]
    special = sum(outcome.special_calls for outcome in results.values())
    paragraphs = [
        "`make conformance` runs the samples of `op_db`, the operator tests of"
        f" PyTorch {torch.__version__}, and compares values, dtypes, shapes, strides, aliasing,"
        f" mutation and errors with eager. The lists below are of the {len(known)} entries that"
        " take float32 on the CPU.",
        "To write this page, give each run the same `--results FILE`, and the last one `--write"
        " docs/operators.md`, in `ARGS`. A run skips the entries that the"
        " file has as right, unless it names them.",
        "## What was run",
        'The table counts calls. A cell without "all" is a random choice from each entry\'s'
        " samples, a different one for each cell. Native calls were made again with NaNs,"
        f" infinities, signed zeros, extreme integers or ties in their data, {special:,} times."
        " There, an element may be what eager gives for a strided tensor or in float64, since its"
        " own kernels disagree. Fourier transforms and `slogdet` got no NaNs or infinities, and"
        " `cdist`, `native_layer_norm` and `native_group_norm` no"
        " infinities: see [the differences](migrating.md#differences-from-eager).",
        f"Not every float32 sample was run for: {_listed(capped)}." if capped else "",
        "A float that is not close to eager's is a difference if it is also over"
        f" {ROUNDING_RATIO} times as far from the float64 answer as eager's is."
        f" Calls that differed: {', '.join(wrong) or 'none'}.",
    ]
    lines = [
        "# Operators",
        *(textwrap.fill(text, 100) for text in paragraphs if text),
        _coverage(results),
    ]
    for status, meaning in MEANINGS.items():
        if names := [name for name in known if known[name] == status]:
            lines += [f"## {status.capitalize()}: {len(names)}", meaning, _listed(names)]
    lines += [
        f"## Operators with a native definition: {len(operators())}",
        "These are the names that appear in graphs. Those without a namespace are in `aten`.",
        _listed(name.removeprefix("aten::") for name in operators()),
    ]
    return "\n\n".join(lines) + "\n"
