"""The thread pool.

A job is cut into chunks, and each thread's slot is dealt an equal run of them, the same run on each
call. A thread takes chunks from the front of its own run, then from the back of the others'. So the
caller, which has slot 0, only ever waits for chunks that are already running.

A thread reads the job only while it holds a chunk that is not yet counted as done. The job cannot
end before then, so a worker that arrives late finds either nothing or the next job.

torch's OpenMP threads may take the workers' slots; `team.py` says when.
"""

from __future__ import annotations

from enum import IntEnum

from lampwork.codegen.builder import (
    I1,
    I32,
    I64,
    PTR,
    VOID,
    WORD,
    Function,
    Module,
    Operand,
    Value,
    constant,
)
from lampwork.codegen.support import team
from lampwork.codegen.support.interface import MAX_THREADS, Binding, Threads
from lampwork.codegen.support.records import binding_word, is_set, leave_if
from lampwork.codegen.systems import System
from lampwork.codegen.target import Target

CHUNKS_PER_THREAD = 16
# Long enough to span the Python between two calls, since a sleeper takes about 50 us to wake.
SPIN_NANOSECONDS = 250_000
# A waiting thread offers its core this often (some 3 us), in case the thread that it waits for, or
# one of torch's, wants that core.
SPINS_PER_YIELD = 128


class Pool(IntEnum):
    """Words that different threads write lie 128 bytes apart."""

    BUSY = 0
    WORKERS = 1
    JOBS = 2
    TASK = 16
    DATA = 17
    COUNT = 18
    GRAIN = 19
    CHUNKS = 20
    CHUNK_GRAINS = 21
    LONGER_CHUNKS = 22  # This many, at the start, have one grain more.
    THREADS = 23
    FLOAT_MODE = 24  # The caller's.
    DONE = 32


class Slot(IntEnum):
    RUN = 0  # The chunks not yet taken: the first in the low half, the end in the high half.
    JOB = 1
    SLEEPING = 2
    MUTEX = 16
    CONDITION = 24


POOL_WORDS, SLOT_WORDS = 48, 32
_HALF = 32


def define(module: Module, target: Target) -> None:
    _define_work(module)
    _define_sleep(module, target.system)
    _define_worker(module, target)
    _define_start(module, target.system)
    _define_team(module)
    _define_parallel(module, target)


def _pool(f: Function, field: Pool) -> Value:
    return f.offset(f.module.words("pool", POOL_WORDS), field, I64)


def _slot(f: Function, thread: Operand, field: Slot) -> Value:
    slots = f.module.words("slots", MAX_THREADS * SLOT_WORDS)
    return f.offset(slots, f.add(f.mul(thread, SLOT_WORDS), field), I64)


def _run(f: Function, first: Value, end: Value) -> Value:
    return f.binary("or", first, f.binary("shl", end, _HALF))


def _spin(f: Function, target: Target, word: Value, predicate: str, value: Value, end: str) -> None:
    """Jump to `end` if the word soon compares so with the value. Otherwise yield the core."""
    with f.loop(0, SPINS_PER_YIELD):
        with f.when(f.compare(predicate, f.load_atomic(word), value)):
            f.jump(end)
        if target.is_x86:
            f.call("llvm.x86.sse2.pause", VOID)
        else:
            f.call("llvm.aarch64.isb", VOID, constant(I32, 15))
    target.system.yield_core(f)


def _define_work(module: Module) -> None:
    with module.define("chunk_start", I64, I64) as f:
        (chunk,) = f.parameters
        last = f.compare("eq", chunk, f.load(I64, _pool(f, Pool.CHUNKS)))
        extra = f.intrinsic("umin", chunk, f.load(I64, _pool(f, Pool.LONGER_CHUNKS)))
        grains = f.add(f.mul(chunk, f.load(I64, _pool(f, Pool.CHUNK_GRAINS))), extra)
        start = f.mul(grains, f.load(I64, _pool(f, Pool.GRAIN)))
        f.leave(f.select(last, f.load(I64, _pool(f, Pool.COUNT)), start))

    # Empty one slot, taking half of what is left each time.
    with module.define("drain", VOID, I64, I1) as f:
        thread, own = f.parameters
        word, done = _slot(f, thread, Slot.RUN), f.variable(0)
        with f.forever() as empty:
            run = f.load_atomic(word)
            first, end = f.binary("and", run, (1 << _HALF) - 1), f.binary("lshr", run, _HALF)
            f.jump_unless(f.compare("ult", first, end), empty)
            taken = f.binary("lshr", f.add(f.sub(end, first), 1), 1)
            cut = f.select(own, f.add(first, taken), f.sub(end, taken))
            rest = f.select(own, _run(f, cut, end), _run(f, first, cut))
            with f.when(f.replace_atomic(word, run, rest)):
                chunk = f.select(own, first, cut)
                bounds = [f.call("chunk_start", I64, at) for at in (chunk, f.add(chunk, taken))]
                task, data = f.load(PTR, _pool(f, Pool.TASK)), f.load(PTR, _pool(f, Pool.DATA))
                mode = f.load(I64, _pool(f, Pool.FLOAT_MODE))
                with f.when(f.compare("ne", f.call("float_mode", I64), mode), rare=True):
                    f.call("set_float_mode", VOID, mode)
                f.call(task, VOID, data, *bounds)
                done.set(f.add(done.get(), taken))
        with f.when(is_set(f, done.get())):
            f.update_atomic("add", _pool(f, Pool.DONE), done.get())
        f.leave()

    with module.define("drain_all", VOID, I64, I64) as f:
        thread, threads = f.parameters
        with f.loop(0, threads) as step:
            other = f.add(thread, step)
            other = f.intrinsic("umin", other, f.sub(other, threads))
            f.call("drain", VOID, other, f.compare("eq", step, 0))
        f.leave()

    with module.define("work", VOID, I64) as f:
        (thread,) = f.parameters
        threads = f.load_atomic(_pool(f, Pool.THREADS))
        leave_if(f, f.compare("uge", thread, threads))
        # Waking costs a system call, so it spreads down a tree.
        with f.loop(1, 3) as branch:
            child = f.add(f.mul(thread, 2), branch)
            with f.when(f.compare("ult", child, threads)):
                f.call("wake", VOID, child)
        f.call("drain_all", VOID, thread, threads)
        f.leave()


def _define_team(module: Module) -> None:
    team.define(module)
    with module.define("team_member", VOID, PTR) as f:
        number = f.call(f.load_word(PTR, f.parameters[0], Threads.TEAM_MEMBER), I32)
        thread, threads = f.convert("zext", number, I64), f.load(I64, _pool(f, Pool.THREADS))
        leave_if(f, f.compare("uge", thread, threads))
        mode = f.call("float_mode", I64)
        f.call("drain_all", VOID, thread, threads)
        with f.when(f.compare("ne", f.call("float_mode", I64), mode), rare=True):
            f.call("set_float_mode", VOID, mode)
        f.leave()


def _define_sleep(module: Module, system: System) -> None:
    with module.define("sleep_until_job", VOID, I64, I64) as f:
        thread, seen = f.parameters
        mutex, sleeping = _slot(f, thread, Slot.MUTEX), _slot(f, thread, Slot.SLEEPING)
        system.lock(f, mutex)
        with f.forever() as woken:
            f.store_atomic(1, sleeping)
            f.jump_unless(f.compare("eq", f.load_atomic(_slot(f, thread, Slot.JOB)), seen), woken)
            system.wait(f, _slot(f, thread, Slot.CONDITION), mutex)
        f.store_atomic(0, sleeping)
        system.unlock(f, mutex)
        f.leave()

    with module.define("wake", VOID, I64) as f:
        (thread,) = f.parameters
        with f.when(is_set(f, f.update_atomic("xchg", _slot(f, thread, Slot.SLEEPING), 0))):
            # Once the mutex has been free, the sleeper is really waiting on the condition.
            system.lock(f, _slot(f, thread, Slot.MUTEX))
            system.unlock(f, _slot(f, thread, Slot.MUTEX))
            system.signal(f, _slot(f, thread, Slot.CONDITION))
        f.leave()


def _define_worker(module: Module, target: Target) -> None:
    with module.define("worker", PTR, PTR) as f:
        thread = f.convert("ptrtoint", f.parameters[0], I64)
        job = _slot(f, thread, Slot.JOB)
        with f.forever():
            seen = f.load_atomic(job)
            f.call("work", VOID, thread)
            deadline = f.add(f.call("now", I64), SPIN_NANOSECONDS)
            with f.forever() as arrived:
                _spin(f, target, job, "ne", seen, arrived)
                with f.when(f.compare("sgt", f.call("now", I64), deadline)):
                    f.call("sleep_until_job", VOID, thread, seen)


def _define_start(module: Module, system: System) -> None:
    # Start workers until there are this many threads, and say how many the system allowed.
    with module.define("start_workers", I64, I64, PTR) as f:
        threads, cpus = f.parameters
        with f.loop(f.add(f.load(I64, _pool(f, Pool.WORKERS)), 1), threads) as thread:
            # In a forked child the slot still holds the parent's state.
            f.call("memset", PTR, _slot(f, thread, Slot.RUN), constant(I32, 0), SLOT_WORDS * WORD)
            system.start_mutex(f, _slot(f, thread, Slot.MUTEX))
            system.start_condition(f, _slot(f, thread, Slot.CONDITION))
            entry, argument = Value(PTR, "@worker"), f.convert("inttoptr", thread, PTR)
            leave_if(f, f.binary("xor", system.start_thread(f, entry, argument, cpus), 1), thread)
            f.store(thread, _pool(f, Pool.WORKERS))
        f.leave(threads)

    with module.define("forget_workers", VOID, exported=True) as f:
        f.call("memset", PTR, _pool(f, Pool.BUSY), constant(I32, 0), POOL_WORDS * WORD)
        f.store(0, _slot(f, 0, Slot.RUN))
        f.leave()


def _define_parallel(module: Module, target: Target) -> None:
    with module.define("parallel", VOID, PTR, PTR, PTR, I64, I64) as f:
        context, task, data, count, grain = f.parameters
        leave_if(f, f.compare("sle", count, 0))
        grain = f.intrinsic("smax", grain, 1)
        grains = f.binary("udiv", count, grain)
        settings, alone = binding_word(f, context, Binding.THREADS, PTR), f.label()
        wanted = f.variable(f.intrinsic("umin", f.load_word(I64, settings, Threads.MOST), grains))
        ask = f.load_word(PTR, settings, Threads.ASK)
        with f.when(f.binary("and", f.compare("ugt", wanted.get(), 1), is_set(f, ask))):
            wanted.set(f.intrinsic("umin", wanted.get(), f.convert("zext", f.call(ask, I32), I64)))
        f.jump_unless(f.compare("ugt", wanted.get(), 1), alone)
        f.jump_unless(f.compare("eq", f.update_atomic("xchg", _pool(f, Pool.BUSY), 1), 0), alone)

        uses_team = f.call("begin_job", I1, context, settings, wanted.get())
        uses_workers = f.binary("xor", uses_team, 1)
        with f.when(uses_workers):
            cpus = f.load_word(PTR, settings, Threads.CPUS)
            wanted.set(f.call("start_workers", I64, wanted.get(), cpus))
        threads = wanted.get()
        chunks = f.intrinsic("umin", grains, f.mul(threads, CHUNKS_PER_THREAD))
        job = f.add(f.load(I64, _pool(f, Pool.JOBS)), 1)
        fields: dict[Pool, Operand] = {
            Pool.JOBS: job,
            Pool.TASK: task,
            Pool.DATA: data,
            Pool.COUNT: count,
            Pool.GRAIN: grain,
            Pool.CHUNKS: chunks,
            Pool.CHUNK_GRAINS: f.binary("udiv", grains, chunks),
            Pool.LONGER_CHUNKS: f.binary("urem", grains, chunks),
            Pool.FLOAT_MODE: f.call("float_mode", I64),
            Pool.DONE: 0,
        }
        for field, value in fields.items():
            f.store(value, _pool(f, field))
        f.store_atomic(threads, _pool(f, Pool.THREADS), "release")
        # Last to first, so that a thread's children have their job by the time it wakes them.
        with f.loop(0, threads) as step:
            following = f.sub(threads, step)
            thread = f.sub(following, 1)
            first, end = (f.binary("udiv", f.mul(chunks, n), threads) for n in (thread, following))
            f.store_atomic(_run(f, first, end), _slot(f, thread, Slot.RUN), "release")
            with f.when(uses_workers):
                f.store_atomic(job, _slot(f, thread, Slot.JOB), "release")

        with f.when(uses_team):
            # The whole team, since OpenMP would end the threads that a smaller one left out.
            run_team, default = f.load_word(PTR, settings, Threads.RUN_TEAM), constant(I32, 0)
            f.call(run_team, VOID, Value(PTR, "@team_member"), settings, default, default)
        with f.when(uses_workers):
            f.call("work", VOID, 0)
        with f.forever() as finished:
            _spin(f, target, _pool(f, Pool.DONE), "eq", chunks, finished)
        f.call("end_job", VOID, settings)
        f.store_atomic(0, _pool(f, Pool.BUSY), "release")
        f.leave()

        f.place(alone)
        f.call(task, VOID, data, 0, count)
        f.leave()
