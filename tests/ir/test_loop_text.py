"""The loop program's text, and the verifier, which the parser runs."""

import pytest
import torch
from torch import nn

import lampwork as lw
from lampwork.ir.loops.parser import parse_program
from lampwork.ir.loops.printer import print_program
from lampwork.ir.loops.program import Exit
from lampwork.ir.loops.verify import InvalidProgram
from lampwork.ir.scanner import ParseError
from lampwork.loops import pipeline

EVERY_FORM = """\
program
var done: bool
var handle: index entry
var n: index in [2, 1000] hint 9 entry
var scale: float64 hint -0.5 entry
var size: index
var stopped: bool
list items width 4
reference last: float32[size] shared
constant w: bfloat16[2, 3] strides [1, 2]
argument x: float32[n] strides [-1]
argument far: int64[n] on cuda:1
scalar scale
scalar handle
overlap (x, far)
guard (n <= 500) & (n % 2 == 1)
disjoint address(far) to 8*n + address(far) written
define t: float32[n + 1] shared
  for (i < n) { select(x[-i] < -0.0, nan, -(x[-i] - (x[0] - 1e-45)) / -inf) }
  for (j < 1) { float32(w[5]) * float32(scale) }
define keys: int64[n]
  for (i < n) { int64((bitcast(int32, t[below(i*i, n)]) >> 1) & -2) }
define order: int64[n]
sort keys into order rows 1 length n count 1
define mask: bool[n]
  for (i < n) { keys[i] == 0 }
define places: int64[n + 4]
compress mask into places length n
edit new items[0] ()
edit insert items[0] (&t[1], 1, n)
set (done = order[0] == 0)
while ~done interruptible stops stopped {
  read items length into (size)
  read items[size - 1] into (last, size)
  call 3 of handle with (tensor(&last[0], 0, [size]), float64(0.1)) into (done) writes opaque
}
if stopped {
  exit 1 ()
} else {
  exit 0 (list(items, float32, 1), -n*size + 1)
}
"""


def test_every_form_is_printed_as_it_is_read():
    assert print_program(parse_program(EVERY_FORM)) == EVERY_FORM


def search(scores, limit: int):
    kept = []
    order = scores.argsort()
    while order.numel() > limit:
        kept.append(order[0])
        order = order[scores[order] > scores[order[0]] + 0.1]
    scores[:3] *= scores.softmax(0).cumsum(0)[2:5]
    return torch.stack(kept), scores.argmax()


def test_real_programs_are_read_back_after_every_pass(monkeypatch):
    texts = []
    monkeypatch.setenv("LAMPWORK_DUMP", "none")  # So that the disk cache is not used.
    monkeypatch.setattr(pipeline, "verify", lambda program: texts.append(print_program(program)))
    torch.manual_seed(0)
    network = lw.freeze(nn.Sequential(nn.Conv1d(3, 8, 3), nn.GELU()).eval())
    compiled = lw.script(search)
    for size in (9, 12):
        network(torch.randn(1, 3, size))
        compiled(torch.randn(size), size // 4)
    assert len(set(texts)) > 20
    for text in set(texts):
        assert print_program(parse_program(text)) == text


START = "program\nvar n: index\nargument x: float32[8]\nconstant w: float32[8]\n"
MISTAKES = [
    ("update (i < 8) { x[i] = y[i] }", "`y` has not been declared"),
    ("update (i < 8) { x[i] = x[i] + i }", "takes 2 of one dtype"),
    ("update (i < 8) { x[i] = exp(x[i], x[i]) }", "takes 1 of one dtype"),
    ("update (i < 8) { x[i] = frob(x[i]) }", "no operation `frob`"),
    ("update (i < 8) { x[i] = x[1.5] }", "needs a dtype"),
    ("update (i < 8) { x[i] = float64(x[i]) }", "stores float64 in float32"),
    ("update (i < 8) { x[i] = x[i + 1] }", "reads elements 1 to 8"),
    ("update (i < 9) { x[i] = 0.0 }", "writes elements 0 to 8"),
    ("update (i < 8) { x[0] = w[i] }", "write the same element"),
    ("update (i < 8) { w[i] = 0.0 }", "constants, and only they"),
    ("update (i < 8) { x[i] = running(add, w[i], i) }", "needs an ordered axis"),
    ("update (i < 8) { x[i] = sum(i: w[i]) }", "reuses an axis"),
    ("update (i < 8) { x[i] = row(i: w[i], 8) }", "only by `element`"),
    ("update (i < n) { x[i] = 0.0 }", "`n` is used before it is set"),
    ("axis k < 8 update () { x[k] = 0.0 }", "`k` is used outside its loop"),
    ("axis k < 8 update (k < 7) { x[k] = 0.0 }", "another extent"),
    ("if x[0] < 1.0 { }", "only `set` may read memory"),
    ("if 1 { }", "a condition is a bool"),
    ("set (n = x[0])", "differ in type"),
    ("define t: float32[9] for (i < 8) { x[i] }", "do not fill dim 0"),
    ("define t: float32[8] on cuda for (i < 8) { x[i] }", "different devices"),
    ("if true { define t: float32[8] } update () { x[0] = t[0] }", "`t` is used before"),
    ("define t: float32[8] release t update () { x[0] = t[0] }", "after its end"),
    ("arena 64 define t: float32[8] at 0 define u: float32[8] at 16", "still in use"),
    ("define t: float32[8] at 0", "past the end of the arena"),
    ("kernel (i < 8) { x[i] = 0.0 schedule cpu lanes (i: 3) work 8 }", "power of two"),
    ("kernel (i < 8) ordered (i) { x[i] = 0.0 schedule cpu parallel 1 work 8 }", "ordered axis"),
    ("define x: float32[8]", "the name `x` is taken"),
    ("kernel (i < 0) { x[i] = 0.0 }", "an empty axis"),
    ("update (i < -1) { x[i] = 0.0 }", "cannot be negative"),
    ("frobnicate", "expected a statement"),
    ("set (n = " + "(" * 10_000, "nested at most"),
    ("set (n = " + "-" * 10_000, "nested at most"),
    ("set (n = " + "min(1, " * 10_000, "nested at most"),
    ("if true { " * 10_000, "nested at most"),
    ("set (n = " + "1 + " * 10_000, "operators in a row"),
    ("let $1 = 3 " + "let $1 = $1 * $1 " * 100, "at most 4096 bits"),
]


@pytest.mark.parametrize(("line", "cause"), MISTAKES, ids=[cause for _, cause in MISTAKES])
def test_a_mistake_names_its_line(line, cause):
    with pytest.raises(ParseError, match=cause) as caught:
        parse_program(f"{START}{line}\nexit 0 ()\n")
    assert caught.value.line == 5


def test_text_that_is_cut_short_is_refused():
    for end in range(0, len(EVERY_FORM) - 2, 7):
        with pytest.raises(ParseError):
            parse_program(EVERY_FORM[:end])


def test_a_pass_that_breaks_a_rule_is_named():
    def drop_exits(program):
        program.body = [s for s in program.body if not isinstance(s, Exit)]

    faulty = pipeline.Pass("faulty", pipeline.Stage.WRITTEN, drop_exits)
    with pytest.raises(InvalidProgram, match="after faulty, the program can reach its end"):
        pipeline.run_passes(parse_program(f"{START}exit 0 ()"), [faulty])


def test_passes_are_dumped_and_timed(monkeypatch, capsys):
    monkeypatch.setenv("LAMPWORK_DUMP", "fuse,times")
    lw.script(lambda x: x.exp() + 1)(torch.ones(5))
    checks = lw.testing.FileCheck().check("# Before fuse").check("# After fuse").check("kernel (")
    checks.check_not("# After").check("ms  plan_memory").run(capsys.readouterr().err)
