"""Turns the samples of `op_db` into calls to try."""

import copy
import inspect
import itertools
import linecache
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from types import FunctionType
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, OpInfo, SampleInput, UnaryUfuncInfo

ENTRIES = {entry.full_name: entry for entry in op_db}
DTYPES = ("float32", "float64", "float16", "bfloat16", "int64", "int32", "uint8", "bool")
VARIANTS = {
    "plain": "The samples as they are",
    "errors": "The calls that `op_db` says must raise",
    "in-place": "The form whose name ends in `_`",
    "strided": "Gaps between the elements, and the dims reversed in memory",
    "expanded": "A first dim of stride 0",
    "channels-last": "The second dim innermost",
    "empty": "Every dim of one size cut to 0",
    "0-dim": "One tensor, or all, cut to a single element with no dims",
    "mixed": "One tensor given another dtype",
    "refused": "The float32 samples, in a dtype that `op_db` says the entry does not take",
    "resized": "Called first with larger tensors, so that sizes are symbols",
    "cut": "The dims of one size cut to lengths read from a tensor: whole, 2, 1 and 0",
    "weights": "All tensors but the first held by a module, so that they may be constants",
    "reference": "What `reference_inputs` adds to the samples",
    "edges": "Every pair of extreme values, and extreme Python numbers, for elementwise entries",
}
# Eager's compute modes disagree about infinite points. The mean that its norms also return is NaN
# or infinite, depending on where in a vector the infinity falls.
NO_INFINITIES = ("cdist", "native_layer_norm", "native_group_norm")
LARGEST_REFERENCE = 20_000  # Elements. Larger samples test only torch's own threading.
Tensors = list[torch.Tensor]


@dataclass
class Case:
    """A function of the sample's tensors, in which every other argument is written out."""

    text: str
    function: Callable[..., Any]
    tensors: Tensors
    earlier: Tensors | None = None  # What to call it with first.
    later: tuple[Tensors, ...] = ()  # What else to call it with.
    is_special: bool = False
    lines: tuple[str, ...] = ()  # The function's body.

    def make(self) -> Callable[..., Any]:
        is_module = isinstance(self.function, torch.nn.Module)
        return copy.deepcopy(self.function) if is_module else self.function

    def on_copies(self) -> Callable[..., Any]:
        """The function, for gradients. Torch differentiates a view of an argument itself, and a
        leaf cannot be changed in place."""
        if isinstance(self.function, torch.nn.Module):
            return self.make()
        copies = [f"x{n} = x{n}.clone()" for n in range(len(self.tensors))]
        return _defined([*copies, *self.lines], len(copies), self.function.__globals__)

    def __str__(self) -> str:
        shapes = (f"{x.dtype}{list(x.shape)}".removeprefix("torch.") for x in self.tensors)
        return f"{self.text} on {', '.join(shapes)}"


_serials = itertools.count()


def _as_users(function: Any) -> Any:
    """The database wraps methods in small functions. Being torch's, they would not be compiled."""
    if not isinstance(function, FunctionType) or not function.__module__.startswith(
        "torch.testing"
    ):
        return function
    code, names = function.__code__, {**function.__globals__, "__name__": "sample"}
    names |= {name: _as_users(names[name]) for name in code.co_names if name in names}
    adopted = FunctionType(code, names, None, function.__defaults__, function.__closure__)
    adopted.__kwdefaults__ = function.__kwdefaults__
    return adopted


def write_case(operator: Callable[..., Any], sample: SampleInput) -> Case:
    tensors: list[torch.Tensor] = []
    names: dict[str, Any] = {"operator": operator, "__name__": "sample"}

    def spell(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return f"x{len(tensors) - 1}"
        if isinstance(value, list | tuple):
            items = "".join(f"{spell(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, slice):
            return f"slice{spell((value.start, value.stop, value.step))}"
        is_finite = type(value) is float and math.isfinite(value)
        if is_finite or type(value) in (type(None), bool, int, str):
            return repr(value)
        names[name := f"constant{len(names)}"] = value
        return name

    arguments = [spell(value) for value in (sample.input, *sample.args)]
    arguments += [f"{keyword}={spell(value)}" for keyword, value in sample.kwargs.items()]
    text = f"operator({', '.join(arguments)})"
    if operator is torch.Tensor.__getitem__:
        text = "{}[{}]".format(*arguments)
    lines = (f"return {text}",)
    return Case(text, _defined(lines, len(tensors), names), tensors, lines=lines)


def _defined(
    lines: Sequence[str], count: int, names: dict[str, Any], is_method: bool = False
) -> Callable[..., Any]:
    parameters = ["self"] * is_method + [f"x{n}" for n in range(count)]
    header = f"def sample({', '.join(parameters)}):"
    source = "\n    ".join([header, *lines]) + "\n"
    file = f"<sample {next(_serials)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    inspect.modulesbyfile[file] = __name__  # Or each look at the source searches every module.
    exec(compile(source, file, "exec"), names)
    return names["sample"]


def is_inexact(x: torch.Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def copies_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """They alias as the originals do."""
    dense = iter(copy.deepcopy([x.detach() for x in tensors if is_plain(x)]))
    return [next(dense) if is_plain(x) else x.clone() for x in tensors]


def attempt(function: Callable[..., Any], tensors: list[torch.Tensor]) -> tuple[list[Any], Any]:
    """Call on copies of the tensors. Gives those, and the result or the error."""
    arguments = copies_of(tensors)
    torch.default_generator.manual_seed(0)
    try:
        return arguments, function(*arguments)
    except Exception as error:
        return arguments, error


def is_elementwise(entry: OpInfo) -> bool:
    return isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo)


def strided(x: torch.Tensor) -> torch.Tensor:
    """The same values, with gaps between them and the dims in reverse order in memory."""
    spaced = x.new_zeros((*x.shape[::-1], 2))[..., 1]
    return spaced.permute(*range(x.dim())[::-1]).copy_(x) if x.dim() else x


def expanded(x: torch.Tensor) -> torch.Tensor:
    return x[:1].expand(x.shape) if x.dim() else x


def channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x


LAYOUTS = {"strided": strided, "expanded": expanded, "channels-last": channels_last}


def extremes(dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        sizes = [0, limits.tiny / 4, limits.tiny, 1e-3, 0.5, 1, 2, 2.5, 3, 30, 200, 6e4, limits.max]
        positive = torch.tensor([*sizes, math.inf], dtype=dtype)
        return torch.cat([positive, -positive, positive.new_tensor([math.nan])])
    if dtype.is_complex:
        parts = torch.tensor([0, 1e-3, 1, -2.5, math.inf, math.nan], dtype=dtype.to_real())
        return torch.view_as_complex(torch.cartesian_prod(parts, parts))
    if dtype is torch.bool:
        return torch.tensor([False, True])
    limits = torch.iinfo(dtype)
    # The least integer is left out, since dividing it by -1 kills eager's process.
    values = [0, 1, 2, 3, 7, 31, 64, limits.max // 2 + 1, limits.max - 1, limits.max]
    return torch.tensor(values + [-n for n in values[1:] if limits.min], dtype=dtype)


def edge_samples(entry: OpInfo, dtype: torch.dtype) -> Iterator[SampleInput]:
    # A polynomial of an extreme degree keeps eager busy for hours.
    if not is_elementwise(entry) or "polynomial" in entry.name:
        return
    x, first = extremes(dtype), samples_of(entry, dtype)[0]
    if isinstance(entry, UnaryUfuncInfo):
        least = [torch.iinfo(dtype).min] if dtype in (torch.int32, torch.int64) else []
        yield SampleInput(torch.cat([x, x.new_tensor(least)]), args=first.args, kwargs=first.kwargs)
        return
    # Eager raises if any integer is divided by zero.
    for y in (x, x[x > 0], x[x != 0])[: 1 if dtype.is_floating_point else 3]:
        pairs = [side.contiguous() for side in torch.meshgrid(x, y, indexing="ij")]
        yield SampleInput(pairs[0], args=(pairs[1],), kwargs=first.kwargs)
    for number in (0, -0.0, -1, 2, 0.5, -0.5, 300, 1e30, 2**40, math.inf, math.nan, True):
        yield SampleInput(x, args=(number,), kwargs=first.kwargs)
        yield SampleInput(x, args=(torch.tensor(number),), kwargs=first.kwargs)
        if entry.supports_one_python_scalar:
            yield SampleInput(number, args=(x,), kwargs=first.kwargs)


def samples_of(entry: OpInfo, dtype: torch.dtype) -> list[SampleInput]:
    return _samples_named(entry.full_name, dtype)


@lru_cache(2)
def _samples_named(name: str, dtype: torch.dtype) -> list[SampleInput]:
    torch.default_generator.manual_seed(0)
    return list(ENTRIES[name].sample_inputs("cpu", dtype, set_seed=False))


def _samples(entry: OpInfo, dtype: torch.dtype, variant: str) -> list[SampleInput]:
    is_taken = dtype in entry.supported_dtypes("cpu")
    if variant == "refused":
        has_floats = torch.float32 in entry.supported_dtypes("cpu")
        return samples_of(entry, torch.float32) if has_floats and not is_taken else []
    if not is_taken:
        return []
    if variant == "errors":
        has_errors = entry.error_inputs_func is not None and dtype is torch.float32
        return [error.sample_input for error in entry.error_inputs("cpu")] if has_errors else []
    if variant == "reference":
        further = (
            entry.reference_inputs_func(entry, "cpu", dtype, False)
            if entry.reference_inputs_func
            else ()
        )
        added = itertools.islice(further, len(samples_of(entry, dtype)), None)
        return [s for s in added if not is_plain(s.input) or s.input.numel() <= LARGEST_REFERENCE]
    return list(edge_samples(entry, dtype)) if variant == "edges" else samples_of(entry, dtype)


def _resized(tensors: Tensors, old: set[int], new: Callable[[int], int]) -> Tensors:
    def resize(x: torch.Tensor) -> torch.Tensor:
        for dim, size in enumerate(x.shape):
            x = x.index_select(dim, torch.arange(new(size)) % size) if size in old else x
        return x

    return list(map(resize, tensors))


def _cut_by_data(case: Case, size: int, dice: random.Random) -> Case:
    """Only the running program can tell whether its tensors are empty, broadcast or agree."""
    count, copy = len(case.tensors), dice.choice(["", ".clone()", ".clone()"])
    cuts = {
        n: [dim for dim, own in enumerate(x.shape) if own == size]
        for n, x in enumerate(case.tensors)
        if size in x.shape
    }
    apart = dice.choice([None, *cuts]) if len(cuts) > 1 else None  # It has a length of its own.
    lines = [f"a, b = int(x{count}[0]), int(x{count}[1])"]
    for n, dims in cuts.items():
        narrowings = "".join(f".narrow({dim}, 0, {'ab'[n == apart]})" for dim in dims)
        lines.append(f"x{n} = x{n}{narrowings}{copy}")
    body = (*lines, *case.lines)
    function = _defined(body, count + 1, case.function.__globals__)
    lengths = sorted({min(size, n) for n in (0, 1, 2, size)}, reverse=True)
    pairs = [(a, b) for a in lengths for b in lengths if a == b or apart is not None]
    first, *later = ([*case.tensors, torch.tensor(pair)] for pair in pairs)
    return Case("; ".join([*lines[1:], case.text]), function, first, later=(*later,), lines=body)


def _with_weights(case: Case) -> Case:
    held = {f"x{n}": x for n, x in enumerate(case.tensors) if n}
    lines = [*(f"{name} = self.{name}" for name in held), *case.lines]
    forward = _defined(lines, 1, case.function.__globals__, is_method=True)
    forward.__name__ = "forward"
    module = type("Sample", (torch.nn.Module,), {"forward": forward, "__module__": "sample"})()
    for name, x in held.items():
        module.register_buffer(name, x)
    return replace(case, function=module, tensors=case.tensors[:1])


def _varied(case: Case, dtype: torch.dtype, variant: str, dice: random.Random) -> Case | None:
    """The case as this variant has it, unless that changes nothing."""
    given = case.tensors
    if variant in ("plain", "errors", "in-place", "reference", "edges"):
        return replace(case, is_special=variant in ("reference", "edges"))
    if not given or not all(map(is_plain, given)):
        return None
    sizes = sorted({size for x in given for size in x.shape if size})
    chosen, tensors = dice.randrange(len(given)), list(given)
    match variant:
        case "empty" if sizes:
            tensors = _resized(given, {dice.choice(sizes)}, lambda size: 0)
        case "0-dim":
            for n in dice.choice([[chosen], range(len(given))]):
                tensors[n] = given[n].flatten()[0].clone() if given[n].numel() else given[n]
        case "mixed" if len(given) > 1:
            tensors[chosen] = given[chosen].to(getattr(torch, dice.choice(DTYPES)))
        case "refused":
            tensors = [x.to(dtype) if x.dtype is torch.float32 else x for x in given]
        case "resized" if sizes[-1:] > [1]:
            return replace(case, earlier=_resized(given, set(sizes) - {1}, lambda size: 2 * size))
        case "cut" if sizes:
            return _cut_by_data(case, dice.choice(sizes), dice)
        case "weights" if len(given) > 1:
            return _with_weights(case)
        case _ if variant in LAYOUTS:
            tensors = list(map(LAYOUTS[variant], given))
    before, after = ([(x.dtype, x.shape, x.stride()) for x in xs] for xs in (given, tensors))
    return None if before == after else replace(case, tensors=tensors)


def cases_of(entry: OpInfo, dtype: torch.dtype, variant: str, seed: str) -> Iterator[Case]:
    """In a random order of their own, so that capped runs of two variants take other samples."""
    operator = _as_users(entry.inplace_variant if variant == "in-place" else entry.op)
    dice = random.Random(seed)
    samples = _samples(entry, dtype, variant) if operator else []
    for sample in dice.sample(samples, len(samples)):
        if case := _varied(write_case(operator, sample), dtype, variant, dice):
            yield case


def with_special_values(entry: OpInfo, case: Case, dtype: torch.dtype) -> Iterator[Case]:
    """The same call with other data, which needs no compiling: a few NaNs, infinities, zeros or
    extreme integers in one tensor, and then ties in all."""
    data = [n for n, x in enumerate(case.tensors) if is_plain(x) and x.dtype is dtype and x.numel()]
    if dtype.is_floating_point or dtype.is_complex:
        kinds = [[math.nan], [math.inf], [-math.inf], [math.inf, -math.inf, math.nan], [0.0, -0.0]]
        if entry.name in NO_INFINITIES:
            kinds = [kinds[0], kinds[-1]]
    else:  # Later tensors of integers tend to be indices.
        data, kinds = (
            [n for n in data if not n or is_elementwise(entry)],
            [extremes(dtype).tolist()],
        )
    dice = random.Random(case.text)
    plans = [([dice.choice(data)], values, len(values)) for values in kinds if data]
    for positions, values, count in [*plans, (data, [0, 1], None)] if data else []:
        tensors = list(case.tensors)
        with suppress(RuntimeError):  # An expanded tensor cannot be written.
            for n in positions:
                x = tensors[n].detach()
                places = torch.tensor(dice.sample(range(x.numel()), min(count or 999, x.numel())))
                filling = x.new_tensor(
                    (dice.sample if count else dice.choices)(values, k=len(places))
                )
                copy = torch.empty_strided(x.shape, x.stride(), dtype=dtype).copy_(x)
                tensors[n] = copy.put_(places, filling)
            text = f"{case.text} with {values[:3]} in {positions}"
            yield replace(case, text=text, tensors=tensors, is_special=True)
