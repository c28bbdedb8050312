"""When a job should run on torch's OpenMP threads, and not on the pool's workers.

Those threads spin for milliseconds after each of torch's operators, so a worker would fight them
for its core, and both would lose. But a job costs about 3 us more on them. So they are used only by
short calls with pauses between them, in which torch may have run.

The choice is made at a call's first job, and again after each call to the host.
"""

from __future__ import annotations

from enum import IntEnum

from lampwork.codegen.builder import I1, I32, I64, PTR, VOID, Function, Module, Value
from lampwork.codegen.support.interface import Binding, Host, Threads
from lampwork.codegen.support.records import Call, binding_word, is_set, leave_if

# Python takes less than this between two calls, and an operator that torch shares out takes more.
# After a long job the caches are cold, so a part of its length is allowed as well.
_PAUSE_NANOSECONDS, _PAUSE_PART = 4000, 8
_MOST_JOBS = 8
# A pause adds two to a score and its absence takes one off, so a stray one changes nothing.
_ENOUGH_SCORE, _MOST_SCORE = 6, 16


class History(IntEnum):
    """Only the thread that holds the pool touches it."""

    STARTED = 0  # The last job.
    ENDED = 1
    JOBS = 2  # Since the last choice.
    SCORE = 3


class Choice(IntEnum):
    NONE = 0
    WORKERS = 1
    TEAM = 2


def _history(f: Function, field: History) -> Value:
    return f.offset(f.module.words("team_history", len(History)), field, I64)


def define(module: Module) -> None:
    with module.define("prefers_team", I1, I64) as f:
        (now,) = f.parameters
        started, ended, jobs, score = (f.load(I64, _history(f, field)) for field in History)
        least = f.add(f.binary("udiv", f.sub(ended, started), _PAUSE_PART), _PAUSE_NANOSECONDS)
        paused = f.compare("sgt", f.sub(now, ended), least)
        score = f.add(score, f.select(paused, 2, -1))
        score = f.intrinsic("smin", f.intrinsic("smax", score, 0), _MOST_SCORE)
        score = f.select(f.compare("sgt", jobs, _MOST_JOBS), 0, score)
        f.store(score, _history(f, History.SCORE))
        f.store(0, _history(f, History.JOBS))
        f.leave(f.compare("sge", score, _ENOUGH_SCORE))

    # Whether this job, of so many threads, runs on the team.
    with module.define("begin_job", I1, PTR, PTR, I64) as f:
        context, settings, threads = f.parameters
        leave_if(f, f.compare("eq", f.load_word(I64, settings, Threads.RUN_TEAM), 0), 0)
        # A caller without tensors may be in a forked child where torch's operators would hang.
        leave_if(f, f.compare("ne", binding_word(f, context, Binding.HOST), Host.TORCH), 0)
        now = f.call("now", I64)
        with f.when(f.compare("eq", f.load_word(I64, context, Call.CHOICE), Choice.NONE)):
            choice = f.select(f.call("prefers_team", I1, now), Choice.TEAM, Choice.WORKERS)
            f.store_word(choice, context, Call.CHOICE)
        f.store(now, _history(f, History.STARTED))
        f.store(f.add(f.load(I64, _history(f, History.JOBS)), 1), _history(f, History.JOBS))
        leave_if(f, f.compare("ne", f.load_word(I64, context, Call.CHOICE), Choice.TEAM), 0)
        size = f.call(f.load_word(PTR, settings, Threads.TEAM_SIZE), I32)
        f.leave(f.compare("ule", threads, f.convert("zext", size, I64)))

    with module.define("end_job", VOID, PTR) as f:
        with f.when(is_set(f, f.load_word(I64, f.parameters[0], Threads.RUN_TEAM))):
            f.store(f.call("now", I64), _history(f, History.ENDED))
        f.leave()
