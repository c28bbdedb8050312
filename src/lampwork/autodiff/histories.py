"""Whether each tensor requires grad, where that depends on the path that the program takes."""

from __future__ import annotations

from functools import reduce

from lampwork.autodiff.activity import flows_through
from lampwork.autodiff.recall import is_list
from lampwork.autodiff.steps import Steps
from lampwork.autodiff.writer import Writer
from lampwork.ir.graph import Block, Node, Value
from lampwork.ir.kinds import COND, Kind
from lampwork.ir.types import BOOL

Flag = bool | Value


class Histories:
    """Adds flags to a graph's branches and loops. The specialiser folds those that never vary."""

    def __init__(self, graph: Block, steps: Steps, varied: set[Value]) -> None:
        self.steps, self.varied = steps, varied
        self._flags: dict[Value, Flag] = {}
        self._follow(graph)

    def flag(self, value: Value) -> Flag:
        return value in self.varied and self._flags.get(value, True)

    def _follow(self, block: Block) -> None:
        for node in block.nodes():
            if node.blocks:
                self._control(node)
            elif node in self.steps:
                sources: dict[Value, list[Flag]] = {}
                for x, y in flows_through(node, self.steps):
                    if y in self.varied and x is not y and y not in node.inputs:
                        sources.setdefault(y, []).append(self.flag(x))
                for y, flags in sources.items():
                    self._flags.setdefault(y, _any(flags, Writer(node)))

    def _control(self, node: Node) -> None:
        is_loop, is_sure = node.kind == Kind.LOOP, node.written_as == COND
        places = [n for n, y in enumerate(node.outputs) if y in self.varied and not is_list(y)]
        if is_loop:
            (body,) = node.blocks
            first = [Writer(node).value(self.flag(node.inputs[n + 2])) for n in places]
            node.set_inputs([*node.inputs, *first])
            self._flags.update((body.inputs[n + 1], body.add_input(BOOL)) for n in places)
        for block in node.blocks:
            self._follow(block)
            flags = [is_sure or self.flag(block.outputs[n + is_loop]) for n in places]
            block.set_outputs([*block.outputs, *map(Writer(block.tail).value, flags)])
        self._flags.update((node.outputs[n], node.add_output(BOOL)) for n in places)


def _any(flags: list[Flag], writer: Writer) -> Flag:
    unknown = [flag for flag in flags if isinstance(flag, Value)]
    if any(flag is True for flag in flags) or not unknown:
        return any(flag is True for flag in flags)
    return reduce(lambda a, b: writer.emit("aten::__or__", a, b, type=BOOL), unknown)
