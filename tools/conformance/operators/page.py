"""Writes docs/operators.md from the results of `op_db` through `lw.script`."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch

from conformance.jobs import FORWARD
from conformance.operators.cases import DTYPES, VARIANTS
from conformance.results import Results, markdown_table
from conformance.verdicts import Kind
from lampwork.ops.symbolic.table import operators

MEANINGS = {
    "wrong": "Some sample gave another answer than eager's.",
    "native": "Every float32 sample that was run was native code.",
    "partly native": "Some forms of the call run on torch. `lw.explain` names the reason.",
    "falls back": "These run on torch, which must then be installed.",
    "no samples": "Eager accepts none of their samples on the CPU.",
}


def _status(counts: Counter[str]) -> str:
    needs_torch = counts[Kind.FELL_BACK] or counts[Kind.REFUSED]
    if counts[Kind.WRONG]:
        return "wrong"
    if counts[Kind.NATIVE]:
        return "partly native" if needs_torch else "native"
    return "falls back" if needs_torch else "no samples"


def _listed(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100)


def _coverage(results: Results) -> str:
    """A table of the calls made in each variant and dtype."""

    def cell(dtype: str, variant: str) -> str:
        found = [o for job, o in results.items() if (job.dtype, job.variant) == (dtype, variant)]
        calls = sum(outcome.counts.total() for outcome in found)
        is_whole = all(outcome.is_whole for outcome in found)
        return f"{calls:,}{' (all)' * is_whole}" if calls else ""

    rows = (
        [f"`{variant}`", meaning, *(cell(dtype, variant) for dtype in DTYPES)]
        for variant, meaning in VARIANTS.items()
    )
    return markdown_table(["Variant", "What it is", *DTYPES], rows)


def operator_page(results: Results) -> str:
    results = {
        job: outcome
        for job, outcome in results.items()
        if (job.corpus, job.way, job.direction) == ("op_db", "script", FORWARD)
    }
    entries = defaultdict(list)
    for job, outcome in results.items():
        if (job.dtype, job.variant) == ("float32", "plain"):
            entries[_status(outcome.counts)].append(job.entry)
    paragraphs = [
        f"These lists are of the {sum(map(len, entries.values()))} entries of `op_db`, the operator"
        f" tests of PyTorch {torch.__version__}, that take float32 on the CPU."
        " [Testing](testing.md) says how they are compared with eager, and how to write this page.",
        "## What was run",
        'The table counts calls through `lw.script`. A cell without "all" is a random choice from'
        " each entry's samples, a different one for each cell. A blank one was not run.",
    ]
    lines = ["# Operators", *(textwrap.fill(text, 100) for text in paragraphs), _coverage(results)]
    for status, meaning in MEANINGS.items():
        if names := entries[status]:
            lines += [f"## {status.capitalize()}: {len(names)}", meaning, _listed(names)]
    lines += [
        f"## Operators with a native definition: {len(operators())}",
        "These are the names that appear in graphs. Those without a namespace are in `aten`.",
        _listed(name.removeprefix("aten::") for name in operators()),
    ]
    return "\n\n".join(lines) + "\n"
