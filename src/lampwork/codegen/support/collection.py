"""Gives back the memory that is kept for reuse whenever Python collects all of its garbage.

CPython empties its own free lists then too. The callback is native because one written in Python
would run at every collection, and swallow any Ctrl-C that came meanwhile.
"""

from __future__ import annotations

from lampwork.codegen.builder import I64, PTR, VOID, Module
from lampwork.codegen.support.interface import Import
from lampwork.codegen.support.records import imported, is_set

_OLDEST_GENERATION = 2


def define(module: Module) -> None:
    with module.define("release_blocks", VOID, exported=True) as f:
        f.call("empty_cache", VOID)
        f.leave()

    # For `gc.callbacks`. Its `self` holds the name "generation", and the function to call.
    with module.define("at_full_collection", PTR, PTR, PTR, I64, exported=True) as f:
        held, arguments, count = f.parameters
        key, release = (f.call("PyTuple_GetItem", PTR, held, index) for index in (0, 1))
        with f.when(f.compare("eq", count, 2)):
            generation = f.call("PyDict_GetItem", PTR, f.load_word(PTR, arguments, 1), key)
            with f.when(is_set(f, generation)):
                number = f.call("PyLong_AsLongLong", I64, generation)
                with f.when(f.compare("eq", number, _OLDEST_GENERATION)):
                    f.leave(f.call("PyObject_CallNoArgs", PTR, release))
        f.leave(f.call("Py_NewRef", PTR, imported(f, Import.NONE)))
