"""Random programs against eager. `make fuzz` runs as many fresh ones as you like."""

from random import Random

from conformance.verdicts import Kind
from conformance.ways import WAYS
from fuzz import containers, layouts, state
from fuzz.corpus import FAMILIES, check_program
from fuzz.programs import write_program
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

RIGHT = (Kind.NATIVE, Kind.FELL_BACK)


def test_random_programs_agree_with_eager():
    verdicts = []

    @settings(
        max_examples=80,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # `reduced` knows the grammar, and needs far fewer compilations.
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True).map(write_program))
    def agrees(program):
        verdicts.append(
            verdict := check_program(FAMILIES["tensors"], program, False, WAYS["script"])
        )
        assert verdict.kind not in (Kind.WRONG, Kind.REFUSED), verdict.reason

    agrees()
    telling = [v for v in verdicts if v.kind is Kind.NATIVE]
    print(f"{len(telling)} of {len(verdicts)} ran natively to a result that could be judged")
    assert len(telling) > 0.7 * len(verdicts)


def test_random_uses_of_containers_agree_with_python():
    for seed in range(30):
        program = containers.write_program(Random(seed))
        assert containers.judge(program).kind in RIGHT, program


def test_random_operations_have_eagers_layouts_and_errors():
    for seed in range(6):
        assert layouts.judge(layouts.write_program(Random(seed))) == (Kind.NATIVE, "")


def test_a_trace_sees_a_subclass_hide_an_attribute_of_its_base():
    change = state.Change("Model.GAIN = -1.5", state.Reach.SHARED, is_by_handle=False)
    program = state.Program(("class",), ("x = x + type(self).GAIN",), (), (2, change, 2))
    assert state.judge(program, WAYS["trace"]).kind in RIGHT
