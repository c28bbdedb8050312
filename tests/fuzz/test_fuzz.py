"""Random programs against eager. `campaign.py` runs as many fresh ones as you like."""

from random import Random

from fuzz import containers, layouts
from fuzz.comparison import judge, reduced
from fuzz.programs import write_program
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st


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
        verdicts.append(judge(program))
        if verdicts[-1].difference:
            smallest = reduced(program, lambda smaller: judge(smaller).difference)
            raise AssertionError(f"{judge(smallest).difference}\n{smallest}")

    agrees()
    telling = [v for v in verdicts if not (v.fallbacks or v.unjudged or v.raised)]
    print(f"{len(telling)} of {len(verdicts)} ran natively to a result that could be judged")
    assert len(telling) > 0.7 * len(verdicts)


def test_random_uses_of_containers_agree_with_python():
    for seed in range(30):
        program = containers.write_program(Random(seed))
        assert not containers.judge(program).difference, program


def test_random_operations_have_eagers_layouts_and_errors():
    for seed in range(6):
        assert not layouts.judge(layouts.write_program(Random(seed))).difference
