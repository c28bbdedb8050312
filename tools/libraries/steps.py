"""What is asked of one case, step by step."""

import copy
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from conformance.without_torch.client import load_without_torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import lampwork as lw
from libraries.case import Case

STEPS = ("whole", "fast", "ships", "archive")  # Each may be skipped. `right` is always checked.
TOLERANCE = 1e-3  # Of a result's largest element.
Calls = list[tuple[Any, ...]]
Report = Callable[[str, Any], None]  # Takes a step and why it failed, or a figure and its value.


def leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [leaf for key in sorted(value) for leaf in leaves(value[key])]
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [] if value is None else [value]


def fresh(args: Any) -> Any:
    return tree_map_only(Tensor, lambda t: t.detach().clone(), args)


def as_step(run: Any, module: nn.Module) -> Callable[..., Any]:
    parameters = [p for p in module.parameters() if p.requires_grad]

    def step(*args: Any) -> Any:
        loss = sum(y.square().mean() for y in leaves(run(*args)))
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
        return loss.detach(), torch.cat([g.flatten() for g in gradients])

    return step


def results(run: Any, calls: Calls) -> list[list[Any]]:
    torch.manual_seed(7)
    return [leaves(run(*fresh(args))) for args in calls]


def compare(got: list[list[Any]], want: list[list[Any]], values: bool = True) -> None:
    for ours, theirs in zip(got, want, strict=True):
        for a, b in zip(map(torch.as_tensor, ours), map(torch.as_tensor, theirs), strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype), f"{a.shape}, not {b.shape} {b.dtype}"
            if values and b.numel():
                scale = b.abs().nan_to_num(posinf=0).max().item() if b.dtype != torch.bool else 0
                torch.testing.assert_close(a, b, rtol=0, atol=TOLERANCE * scale, equal_nan=True)


def seconds_a_round(runs: list[Any], calls: Calls) -> list[float]:
    best = [float("inf")] * len(runs)
    for _ in range(4):
        for n, run in enumerate(runs):
            rounds, start = 0, time.process_time()
            while (spent := time.process_time() - start) < 0.1:
                for args in calls:
                    run(*(dict(a) if isinstance(a, dict) else a for a in args))
                rounds += 1
            best[n] = min(best[n], spent / rounds)
    return best


def with_torchscript(case: Case, program: Any, calls: Calls, path: Path) -> Any:
    """None where TorchScript refuses the program, or gets it wrong."""
    try:
        twin = copy.deepcopy(program)
        if case.way == "trace":
            compiled = torch.jit.trace(twin, fresh(calls[0]), check_trace=False, strict=False)
        else:
            compiled = (case.torchscript or torch.jit.script)(twin)
        torch.jit.save(compiled, path)
        compiled = torch.jit.load(path)
        compiled = as_step(compiled, compiled) if case.trains else compiled
        got = results(compiled, calls)
        if not case.as_scripted and not case.trains:
            compare(got, results(program, calls))
        return compiled
    except Exception:
        return None


def passes(step: Callable[[], None], report: Report) -> bool:
    try:
        step()
    except Exception as error:
        report(step.__name__, f"{type(error).__name__}: {' '.join(str(error).split())}")
        return False
    return True


class Trial:
    """A case that has been built, with eager's results. Each public method is a step."""

    def __init__(self, case: Case, folder: Path, report: Report, needs_peer: bool) -> None:
        self.case, self.folder, self.report = case, folder, report
        torch.manual_seed(0)
        self.program, self.calls = case.build()
        if isinstance(self.program, nn.Module):
            self.program.train(case.trains).requires_grad_(case.trains)
        torch.set_grad_enabled(case.forces or case.trains)
        self.peer = None
        if needs_peer or case.as_scripted:
            self.peer = with_torchscript(case, self.program, self.calls, folder / "model.pt")
        self.eager = self._as_called(self.program)
        self.want = results(self.peer if case.as_scripted else self.eager, self.calls)

    def right(self) -> None:
        start = time.process_time()
        if self.case.way == "script":
            self.compiled = lw.script(self.program)
        else:
            self.compiled = lw.trace(self.program, fresh(self.calls[0]))
        compare(results(self._as_called(self.compiled), self.calls), self.want)
        self.report("compile", time.process_time() - start)

    def whole(self) -> None:
        fallbacks = lw.explain(self.compiled, *fresh(self.calls[-1])).fallbacks
        assert not fallbacks, f"{len(fallbacks)} fallbacks: {fallbacks[0]}"

    def fast(self) -> None:
        runs = [self.eager, *([self.peer] if self.peer else []), self._as_called(self.compiled)]
        *peers, own = seconds_a_round(runs, fresh(self.calls))
        self.report("speed", min(peers) / own)
        assert own <= min(peers), "slower than its peer"

    def ships(self) -> None:
        if not self.case.trains:
            lw.save(self.compiled, self.folder / "model.lamp")
            self._compare_without_torch(self.folder / "model.lamp")

    def archive(self) -> None:
        if self.peer and not self.case.trains:
            self._compare_without_torch(self.folder / "model.pt")

    def _as_called(self, run: Any) -> Any:
        return as_step(run, self.program) if self.case.trains else run

    def _compare_without_torch(self, file: Path) -> None:
        got = results(load_without_torch(file.read_bytes()), self.calls)
        compare(got, self.want, values=not self.case.random)


def judge(case: Case, folder: Path, steps: Collection[str], report: Report) -> None:
    def set_up() -> None:
        trial = Trial(case, folder, report, needs_peer="fast" in steps or "archive" in steps)
        is_right = passes(trial.right, report)
        for step in steps:
            if is_right or step == "archive":
                passes(getattr(trial, step), report)

    lw.set_num_threads(1)
    passes(set_up, report)
