"""What stops a trace that is to stand in for a script, since the script would do something else."""

from __future__ import annotations

import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import FrameType, FunctionType

import torch

from lampwork.frontend.python.calls import is_marked_by_user
from lampwork.frontend.python.objects import is_for_eager_only
from lampwork.tracer.purity import Author
from lampwork.tracer.tape import Tape

# A 32-layer language model makes about 4,000 calls. More are a loop, which a script keeps.
_MOST_OPERATORS = 10_000
_MESSAGE = "it writes a message, which a script does at each call"


def check_call(
    tape: Tape,
    frame: FrameType,
    functions: Iterable[FunctionType],
    unpatched: Callable[[], AbstractContextManager[object]],
) -> None:
    """`functions` are those known to have the code that is about to run."""
    code, module = frame.f_code, frame.f_globals.get("__name__", "")
    if code is logging.Logger.handle.__code__ or module == "pprint":
        tape.give_up(_MESSAGE)
    if code is torch.jit.is_scripting.__code__:
        with unpatched():  # It may compile a function.
            is_alike = _may_take_eagers_way(frame)
        if not is_alike:
            tape.give_up("it asks whether it is scripted")
    if any(map(is_marked_by_user, functions)):
        tape.give_up("it calls a function that is marked to stay in Python")


def _may_take_eagers_way(question: FrameType) -> bool:
    """Both ways through torch's own code are alike, and a script too runs some modules as eager."""
    callers = [frame for frame, _ in traceback.walk_stack(question.f_back)]
    if callers[0].f_globals.get("__name__", "").startswith("torch."):
        return True
    modules = (x.f_locals.get("self") for x in callers if x.f_code.co_name == "forward")
    return any(is_for_eager_only(type(module)) for module in modules)


def check_use(tape: Tape, value: object, author: Author) -> None:
    """The code is about to get `value` from a variable."""
    if any(value is writer for writer in (print, warnings.warn, sys.stdout, sys.stderr)):
        tape.give_up(_MESSAGE)
    if value is torch.compiler.is_compiling and author is Author.PROGRAM:
        tape.give_up("it asks whether it is being compiled, which is so only in a trace")


def count_operator(tape: Tape) -> None:
    tape.operator_count += 1
    if tape.memory.is_for_script and tape.operator_count > _MOST_OPERATORS:
        tape.give_up("its loops are too long to unroll")
