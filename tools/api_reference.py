"""Write the API reference from the docstrings: python tools/api_reference.py > docs/api.md"""

import inspect
from collections.abc import Iterator

import lampwork as lw
from lampwork.api.callables import ScriptFunction
from lampwork.explanation.report import Report

HEADING = """\
# API reference

`import lampwork as lw`. This page is made from the docstrings, by `make docs`.
"""
# Objects that are returned to users, with the members that are theirs to use.
RESULTS = {
    "A compiled function or module": ("f", ScriptFunction, ["graph", "graph_for", "save"]),
    "A report": ("report", Report, ["summary", "loops", "llvm", "assembly", "html"]),
}


def entry(name: str, value: object) -> str:
    call = ""
    if inspect.isfunction(value):
        parameters = inspect.signature(value).parameters.values()
        plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        call = str(inspect.Signature(plain))
    text = inspect.getdoc(value)
    if not text:
        raise ValueError(f"{name} has no docstring")
    return f"### `{name}{call}`\n\n{text}\n"


def sections() -> Iterator[str]:
    yield HEADING
    names = {name: getattr(lw, name) for name in lw.__all__}
    for title, is_kind in (("Functions", inspect.isfunction), ("Errors", inspect.isclass)):
        yield f"## {title}\n"
        yield from (entry(f"lw.{name}", x) for name, x in names.items() if is_kind(x))
    for title, (owner, cls, members) in RESULTS.items():
        yield f"## {title}\n"
        yield from (entry(f"{owner}.{name}", getattr(cls, name)) for name in members)
    yield "## Passes\n\n[Passes](passes.md) has an example of each.\n"
    for name in lw.passes.__all__:
        if callable(value := getattr(lw.passes, name)) and name not in names:
            yield entry(f"lw.passes.{name}", value)
    yield "## Testing\n"
    yield entry("lw.testing.FileCheck", lw.testing.FileCheck)
    for name, method in vars(lw.testing.FileCheck).items():
        if not name.startswith("_"):
            yield entry(f"check.{name}", method)


if __name__ == "__main__":
    print("\n".join(sections()), end="")
