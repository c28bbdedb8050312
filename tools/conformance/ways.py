"""The ways into lampwork, each with the reference that says what the right answer is."""

import copy
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import lampwork as lw
from conformance.verdicts import NotApplicable, stop_if_refusal, summary, torch_alone
from conformance.without_torch.client import load_without_torch

Make = Callable[[], Any]  # Gives a function, or a fresh module that is like every other it gives.
Example = Callable[[], tuple[tuple[Any, ...], dict[str, Any]]]  # Fresh arguments and keywords.


class Runner(NamedTuple):
    call: Callable[..., Any]
    state: nn.Module | None = None  # Whose parameters and attributes it uses, if they are in reach.


class Prepared(NamedTuple):
    ours: Runner
    new_reference: Callable[[], Runner]


class Follows(Enum):
    """Which later changes to the original program the compiled one sees."""

    ALL = auto()
    GLOBALS = auto()  # And classes, but it has a private copy of the instance.
    NOTHING = auto()


@dataclass(frozen=True)
class Way:
    meaning: str
    prepare: Callable[[Make, Example], Prepared]
    follows: Follows = Follows.NOTHING
    has_torch: bool = True  # And so gradients, and the classes of its errors.
    trains: bool = True  # Whether parameters get gradients too.
    keeps_error_types: bool = True
    # The same front end with torch's own backend. What fails there too is no fault of lampwork's.
    control: "Way | None" = None

    def error_type(self, error: object) -> type:
        """The class that this way has to raise for the reference's error."""
        if not self.keeps_error_types:
            return Exception
        bases = type(error).__mro__
        return next(cls for cls in bases if self.has_torch or cls.__module__ == "builtins")

    def check_errors(self, ours: object, theirs: object) -> None:
        """Given two results of which one at least is an error."""
        expected = self.error_type(theirs)
        if not self.keeps_error_types and re.match(r"derivative .* not implemented", str(theirs)):
            raise NotApplicable("torch cannot differentiate what its own front end made")
        if self.keeps_error_types or not isinstance(theirs, Exception):
            stop_if_refusal(ours)
        if not (isinstance(theirs, Exception) and isinstance(ours, expected)):
            raise AssertionError(f"gave {ours!r:.400}; the reference gave {theirs!r:.400}")


class Calling(nn.Module):
    """A function, for the ways that take only modules."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


class OnTensors(nn.Module):
    """A program of tensors alone, as `torch.jit.trace` needs. The rest is the example's."""

    def __init__(self, program: Any, example: Any) -> None:
        super().__init__()
        self.program, self.example = program, example

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        args, kwargs = pytree.tree_map_only(Tensor, lambda _: next(given), self.example)
        return tuple(tensors_in(self.program(*args, **kwargs)))


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def _runner(program: Any) -> Runner:
    return Runner(program, program if isinstance(program, nn.Module) else None)


def _module(program: Any) -> nn.Module:
    return program if isinstance(program, nn.Module) else Calling(program)


@contextmanager
def _torchs_front_end() -> Iterator[None]:
    try:
        with torch_alone(), redirect_stderr(io.StringIO()):
            yield
    except Exception as error:
        raise NotApplicable(summary(error)) from None


# Each of these compiles a program whose reference is eager.


def _script(make: Make, example: Example) -> Runner:
    return _runner(lw.script(make()))


def _trace(make: Make, example: Example) -> Runner:
    args, kwargs = example()
    try:
        return _runner(lw.trace(make(), args, example_kwarg_inputs=kwargs or None))
    except Exception:
        with _torchs_front_end():  # An example has to be a call that eager takes.
            args, kwargs = example()
            make()(*args, **kwargs)
        raise


def _freeze(make: Make, example: Example) -> Runner:
    return _runner(lw.freeze(_module(make())))


def _saved(compiled: Runner) -> io.BytesIO:
    lw.save(compiled.call, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def _lamp(make: Make, example: Example) -> Runner:
    return _runner(lw.load(_saved(_script(make, example))))


def _traced_lamp(make: Make, example: Example) -> Runner:
    return _runner(lw.load(_saved(_trace(make, example))))


def _lamp_without_torch(make: Make, example: Example) -> Runner:
    return Runner(load_without_torch(_saved(_script(make, example)).getvalue()))


def _dynamo(make: Make, example: Example, **options: Any) -> Runner:
    torch.compiler.reset()
    program = make()
    return _runner(program)._replace(call=torch.compile(program, **options))


def _against_eager(compiler: Callable[[Make, Example], Runner], make: Make, example: Example):
    return Prepared(compiler(make, example), lambda: _runner(make()))


def _eagers(meaning: str, compiler: Callable[[Make, Example], Runner], **facts: Any) -> Way:
    return Way(meaning, partial(_against_eager, compiler), **facts)


def _backend(meaning: str, dynamic: bool | None) -> Way:
    ours, torchs = (
        _eagers(meaning, partial(_dynamo, backend=name, dynamic=dynamic), follows=Follows.ALL)
        for name in ("lampwork", "eager")
    )
    return replace(ours, control=torchs)


# The reference of each of these is torch's own run of what its front end made.


def _archive(make: Make, example: Example, is_traced: bool, load: Callable[..., Any]) -> Prepared:
    def runner(module: Any, is_optimised: bool = False) -> Runner:
        def call(*args: Any, **kwargs: Any) -> Any:
            with torch.jit.optimized_execution(is_optimised):
                return module(*tensors_in((args, kwargs))) if is_traced else module(*args, **kwargs)

        return Runner(call, getattr(module, "program", None) if is_traced else module)

    with _torchs_front_end():
        if is_traced:
            program = OnTensors(make(), example())
            made = torch.jit.trace(program, tuple(tensors_in(program.example)), check_trace=False)
        else:
            made = torch.jit.script(make())
        torch.jit.save(made, file := io.BytesIO())
        torch.jit.load(io.BytesIO(data := file.getvalue()))
    ours = runner(load(io.BytesIO(data)), is_optimised=True)
    return Prepared(ours, lambda: runner(torch.jit.load(io.BytesIO(data))))


def _export(
    make: Make, example: Example, is_core: bool, load: Callable[[bytes], Any] | None = None
) -> Prepared:
    """With `load`, the program goes through a file."""
    with _torchs_front_end():
        args, kwargs = example()
        sizes = torch.export.ShapesCollection()
        for x in tensors_in((args, kwargs)):
            sizes[x] = dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO)
        dynamic_shapes = None if is_core else sizes
        program = torch.export.export(_module(make()), args, kwargs, dynamic_shapes=dynamic_shapes)
        program = program.run_decompositions() if is_core else program
        if load:
            torch.export.save(program, file := io.BytesIO())
        module = program.module()  # It shares its tensors with `program`.
        untouched = copy.deepcopy(module)

    def new_reference() -> Runner:
        reference = copy.deepcopy(untouched)
        reference.train = module.train  # It raises, and a copy loses that.
        return _runner(reference)

    ours = _runner(load(file.getvalue())) if load else Runner(lw.compile(program), module)
    return Prepared(ours, new_reference)


def _load(content: bytes) -> Any:
    return lw.load(io.BytesIO(content))


def _torchs(meaning: str, prepare: Callable[..., Prepared], **options: Any) -> Way:
    """TorchScript gives every error one type, and an exported program has checks of its own."""
    return Way(meaning, partial(prepare, **options), keeps_error_types=False)


def _archived(meaning: str, is_traced: bool) -> Way:
    """The reference runs the code as written. TorchScript's optimiser may change the answer."""
    ours, torchs = (
        _torchs(meaning, _archive, is_traced=is_traced, load=load)
        for load in (lw.load, torch.jit.load)
    )
    return replace(ours, control=torchs)


WAYS = {
    "script": _eagers("`lw.script`", _script, follows=Follows.ALL),
    "trace": _eagers("`lw.trace`", _trace, follows=Follows.ALL),
    "freeze": _eagers("`lw.freeze`", _freeze, follows=Follows.GLOBALS, trains=False),
    "lamp": _eagers("A script, saved and loaded", _lamp),
    "traced-lamp": _eagers("A trace, saved and loaded", _traced_lamp),
    "no-torch": _eagers(
        "A script, saved, and loaded by a process without torch",
        _lamp_without_torch,
        has_torch=False,
    ),
    "archive": _archived("The archive of `torch.jit.script`", is_traced=False),
    "traced-archive": _archived("The archive of `torch.jit.trace`", is_traced=True),
    "backend": _backend("`torch.compile`", dynamic=None),
    "dynamic-backend": _backend("`torch.compile` with `dynamic=True`", dynamic=True),
    "export": _torchs("`torch.export`, with dynamic sizes", _export, is_core=False),
    "core-aten": _torchs("`torch.export`, decomposed, with fixed sizes", _export, is_core=True),
    "pt2": _torchs("The file of `torch.export`", _export, is_core=False, load=_load),
    "core-pt2": replace(
        _torchs(
            "The file of a decomposed program, loaded by a process without torch",
            _export,
            is_core=True,
            load=load_without_torch,
        ),
        has_torch=False,
    ),
}
