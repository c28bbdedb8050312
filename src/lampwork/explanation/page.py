"""A report as a web page, on which a source line, its nodes and its kernels light up together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import jinja2

from lampwork.errors import Source
from lampwork.explanation.report import users_line
from lampwork.ir.graph import Block, Node
from lampwork.ir.printer import print_nodes

if TYPE_CHECKING:
    from lampwork.explanation.report import Report


def render(report: Report, title: str) -> str:
    lines: dict[tuple[str, int], tuple[str, Source]] = {}

    def tag(source: Source | None) -> str:
        if source is None:
            return ""
        source = users_line(source)
        return lines.setdefault((source.file, source.line), (f"line{len(lines)}", source))[0]

    graphs = []
    for graph in report.graphs:
        nodes = list(_indented(graph))
        texts = print_nodes(graph, [node for _, node in nodes])
        graphs.append(
            [
                (depth, text, tag(node.source))
                for (depth, node), text in zip(nodes, texts, strict=True)
            ]
        )
    kernels = [(kernel, " ".join(map(tag, kernel.sources))) for kernel in report.kernels]
    fallbacks = [(fallback, tag(fallback.source)) for fallback in report.fallbacks]
    files: dict[str, list[tuple[str, Source]]] = {file: [] for file, _ in lines}
    for key in sorted(lines):
        files[key[0]].append(lines[key])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lampwork.explanation", ""), autoescape=True
    )
    slowest = max((kernel.seconds for kernel in report.kernels), default=0) or 1
    return environment.get_template("page.html").render(
        title=title,
        report=report,
        files=files,
        graphs=graphs,
        kernels=kernels,
        fallbacks=fallbacks,
        slowest=slowest,
    )


def _indented(block: Block, depth: int = 0) -> Iterator[tuple[int, Node]]:
    for node in block.nodes():
        yield depth, node
        for nested in node.blocks:
            yield from _indented(nested, depth + 1)
