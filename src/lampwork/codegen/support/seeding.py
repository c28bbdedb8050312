"""Starts and seeds a generator of lampwork's own. Programs draw from it by `codegen/twister.py`."""

from __future__ import annotations

from lampwork.codegen.abi import GENERATOR_BYTES, TWISTER_WORDS, Generator
from lampwork.codegen.builder import (
    I8,
    I32,
    I64,
    PTR,
    VOID,
    WORD,
    Function,
    Module,
    Value,
    constant,
)
from lampwork.codegen.target import Target

# After the generator comes one more than the number of forks when it was seeded; at first, zero.
_AGE = GENERATOR_BYTES // WORD
OWN_GENERATOR_WORDS = _AGE + 1

_MULTIPLIER = 1812433253
_ENTROPY_BYTES = 256  # The most that a system gives at once.


def mutex_of(f: Function, generator: Value, target: Target) -> Value:
    return f.offset(generator, Generator.MUTEX_END - target.mutex_bytes)


def define(module: Module, target: Target) -> None:
    system = target.system
    forks = module.words("forks", 1)

    # The host has the child call this after each `fork`.
    with module.define("note_fork", VOID, exported=True) as f:
        f.update_atomic("add", forks, 1)
        f.leave()

    # Also for after a fork, when a thread that no longer exists may hold the mutex.
    with module.define("start_generator", VOID, PTR, exported=True) as f:
        system.start_mutex(f, mutex_of(f, f.parameters[0], target))
        f.leave()

    with module.define("seed_state", VOID, PTR, I64) as f:
        generator, seed = f.parameters
        word = f.variable(f.convert("trunc", seed, I32))
        with f.loop(0, TWISTER_WORDS) as position:
            f.store(word.get(), f.offset(f.offset(generator, Generator.STATE), position, I32))
            mixed = f.binary("xor", word.get(), f.binary("lshr", word.get(), 30))
            word.set(f.add(f.mul(mixed, _MULTIPLIER), f.convert("trunc", f.add(position, 1), I32)))
        f.store(seed, f.offset(generator, Generator.SEED))
        f.store(constant(I32, 1), f.offset(generator, Generator.LEFT))
        f.store(constant(I32, 0), f.offset(generator, Generator.NEXT))
        f.store(constant(I8, 0), f.offset(generator, Generator.HAS_SPARE))
        f.leave()

    with module.define("seed_generator", VOID, PTR, I64, exported=True) as f:
        generator, seed = f.parameters
        system.lock(f, mutex := mutex_of(f, generator, target))
        f.call("seed_state", VOID, generator, seed)
        f.store_atomic(f.add(f.load_atomic(forks), 1), f.offset(generator, _AGE, I64))
        system.unlock(f, mutex)
        f.leave()

    # The generator, which the system seeds unless this very process has done so.
    with module.define("seeded_generator", PTR, PTR, exported=True) as f:
        (generator,) = f.parameters
        age, present = f.offset(generator, _AGE, I64), f.add(f.load_atomic(forks), 1)
        with f.when(f.compare("ne", f.load_atomic(age), present), rare=True):
            system.lock(f, mutex := mutex_of(f, generator, target))
            with f.when(f.compare("ne", f.load_atomic(age), present)):
                f.call("seed_state", VOID, generator, f.call("now", I64))
                system.fill_at_random(f, f.offset(generator, Generator.STATE), _ENTROPY_BYTES)
                f.store_atomic(present, age)
            system.unlock(f, mutex)
        f.leave(generator)
