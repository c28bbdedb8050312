import pytest

import lampwork as lw
from lampwork.signatures.notation import read_calls


@lw.script
def scaled(x, y, k: int = 1):
    return (x + y) * k


def read(text):
    (signature,) = read_calls(scaled, text)
    return signature


@pytest.mark.parametrize(
    "text",
    [
        "forward(float32[batch=1..32,512], float32[batch,1], int(0..9))",
        " float32[ batch = 1 .. 32 , 512 ] , float32[batch,1], k=int( 0..9 ) ",
        "float32[batch=1..32@17,512], y=float32[batch,1], int(0..9@5)",
    ],
)
def test_spellings_of_one_call(text):
    signature = read(text)
    assert str(signature) == "forward(float32[batch=1..32, 512], float32[batch, 1], int(0..9))"
    assert [*signature.typical().values()] == [17, 5]


def test_probes_stay_in_their_ranges_and_reach_both_ends():
    signature = read("float32[n], float32[n=3..1000], int(-4..-2)")
    sizes, numbers = zip(*(choice.values() for _, choice in signature.probes(True)), strict=True)
    assert (min(sizes), max(sizes), min(numbers), max(numbers)) == (3, 1000, -4, -2)


def test_ranges_without_names_are_separate_sizes():
    assert len(read("float32[1..4], float32[1..4]").ranges()) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("float32[n=9..2]", "least value"),
        ("float32[n=-1..2]", "no size has"),
        ("float32[n=1..4@9]", "outside its range"),
        ("float32[n=1..]", "is not a size"),
        ("float32[n=1-32]", "is not a size"),
        ("float32[n=1..4], float32[n=1..5]", "two ranges"),
        ("float32[2], float(1..2)", "only a size or an int"),
        ("forward(float32[2]", "write a call as"),
    ],
)
def test_mistakes_are_named(text, cause):
    with pytest.raises(lw.CompileError, match=cause):
        read(text).typical()
