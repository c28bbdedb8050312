"""A report as a web page, on which a source line, its nodes and its kernels light up together."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jinja2

from lampwork.errors import Source
from lampwork.explanation.report import place_of, short_path
from lampwork.hosts.torch.locations import users_line
from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.literals import print_literal
from lampwork.ir.printer import print_nodes

if TYPE_CHECKING:
    from lampwork.explanation.report import Report

_LONGEST_INLINE = 40  # A longer constant or list keeps a row of its own.
_TYPE_DETAILS = re.compile(r"(, )?(strides=\[[^]]*\]|requires_grad=\d|device=cpu)")


@dataclass(frozen=True, slots=True)
class _Row:
    """A node in brief, and as the printer has it."""

    depth: int
    brief: str
    full: str = ""
    source: Source | None = None


def render(report: Report, title: str) -> str:
    lines: dict[tuple[str, int], tuple[str, Source]] = {}

    def tag(source: Source | None, caller: Source | None = None) -> str:
        if source is None:
            return ""
        source = users_line(source, caller)
        return lines.setdefault((source.file, source.line), (f"line{len(lines)}", source))[0]

    graphs = [
        [(row, tag(row.source, caller)) for row in _rows(graph)]
        for graph, caller in report.callers.items()
    ]
    kernels = [(kernel, " ".join(map(tag, kernel.sources))) for kernel in report.kernels]
    fallbacks = [(fallback, tag(fallback.source)) for fallback in report.fallbacks]
    files: dict[str, list[tuple[str, Source]]] = {file: [] for file, _ in lines}
    for key in sorted(lines):
        files[key[0]].append(lines[key])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lampwork.explanation", ""), autoescape=True
    )
    return environment.get_template("page.html").render(
        title=title,
        report=report,
        files=files,
        graphs=[rows for rows in graphs if rows],
        kernels=kernels,
        fallbacks=fallbacks,
        slowest=max((kernel.seconds for kernel in report.kernels), default=0) or 1,
        short_path=short_path,
        place_of=place_of,
    )


def _rows(graph: Graph) -> Iterator[_Row]:
    """Short constants are written where they are used, and types show only dtype and sizes."""
    nodes = list(graph.walk())
    texts = dict(zip(nodes, print_nodes(graph, nodes), strict=True))
    literals: dict[Value, str] = {}

    def rows_of(block: Block, depth: int) -> Iterator[_Row]:
        for node in block.nodes():
            if node.kind == Kind.CONSTANT and not node.output.uses:
                continue
            if 0 < len(literal := _literal(node, literals)) <= _LONGEST_INLINE:
                literals[node.output] = literal
                continue
            yield _Row(depth, _brief(node, texts[node], literals), texts[node], node.source)
            for nested in node.blocks:
                if nested is not node.blocks[0] and nested.nodes():
                    yield _Row(depth, "else")
                yield from rows_of(nested, depth + 1)

    return rows_of(graph, 0)


def _literal(node: Node, literals: dict[Value, str]) -> str:
    if node.kind == Kind.CONSTANT:
        return print_literal(node.attributes["value"])
    if node.kind == Kind.LIST_CONSTRUCT and node.inputs and literals.keys() >= set(node.inputs):
        return f"[{', '.join(literals[value] for value in node.inputs)}]"
    return ""


def _brief(node: Node, text: str, literals: dict[Value, str]) -> str:
    head, _, operands = text.rpartition("(")
    values = iter(node.inputs)
    operands = re.sub(r"%[^,)]+", lambda name: literals.get(next(values), name[0]), operands)
    results, kind, attributes = head.partition(node.kind)
    return f"{_TYPE_DETAILS.sub('', results)}{kind}{attributes}({operands}"
