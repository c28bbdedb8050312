"""The passes from a specialised program to one that `codegen/` can emit, in order."""

from __future__ import annotations

from functools import partial

from lampwork.loops.cpu.byte_products import convert_byte_operands
from lampwork.loops.cpu.chunking import chunk_chains
from lampwork.loops.cpu.compounds import join_functions
from lampwork.loops.cpu.half_products import convert_half_operands
from lampwork.loops.cpu.invariants import hoist_packing
from lampwork.loops.cpu.long_reductions import split_long_reductions
from lampwork.loops.cpu.machine import Machine
from lampwork.loops.cpu.overwriting import overwrite_operands
from lampwork.loops.cpu.recurrences import batch_steps
from lampwork.loops.cpu.row_caches import bound_rows
from lampwork.loops.cpu.schedule import schedule
from lampwork.loops.cpu.signed_dots import sign_dots
from lampwork.loops.cpu.simplify import simplify
from lampwork.loops.cpu.streaming import stream_weights
from lampwork.loops.cpu.tables import tabulate
from lampwork.loops.cpu.triangles import skip_masked_terms
from lampwork.loops.cpu.winograd import filter_minimally
from lampwork.loops.memory import plan_memory
from lampwork.loops.pipeline import COMMON_PASSES, Pass, Stage
from lampwork.loops.weights import take_constants


def cpu_passes(machine: Machine) -> tuple[Pass, ...]:
    return (
        *COMMON_PASSES,
        Pass("batch_steps", Stage.FUSED, batch_steps),
        Pass("winograd", Stage.FUSED, partial(filter_minimally, machine=machine)),
        Pass("chunk_chains", Stage.FUSED, chunk_chains),
        Pass("half_products", Stage.FUSED, partial(convert_half_operands, machine=machine)),
        Pass("byte_products", Stage.FUSED, partial(convert_byte_operands, machine=machine)),
        Pass("signed_dots", Stage.FUSED, partial(sign_dots, machine=machine)),
        Pass("overwrite_operands", Stage.FUSED, overwrite_operands),
        Pass("skip_masked_terms", Stage.FUSED, skip_masked_terms),
        Pass("simplify", Stage.FUSED, simplify, is_local=True),
        Pass("join_functions", Stage.FUSED, join_functions, is_local=True),
        Pass("bound_rows", Stage.FUSED, bound_rows, is_local=True),
        Pass("tabulate", Stage.FUSED, tabulate, is_local=True),
        Pass("split_long_reductions", Stage.FUSED, split_long_reductions, is_local=True),
        Pass("schedule", Stage.FUSED, partial(schedule, machine=machine), is_local=True),
        Pass("hoist_packing", Stage.SCHEDULED, hoist_packing),
        Pass("stream_weights", Stage.SCHEDULED, stream_weights),
        Pass("take_constants", Stage.SCHEDULED, take_constants),
        Pass("plan_memory", Stage.SCHEDULED, plan_memory),
    )
