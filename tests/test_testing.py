import pytest

from lampwork.testing import CheckFailed, FileCheck

TEXT = "one two[]\nthree two[]\nfour\n"


@pytest.mark.parametrize(
    ("passing", "failing"),
    [
        ("# CHECK: one\n# CHECK: two[]", "# CHECK: three\n# CHECK: one"),
        ("# CHECK: one\n# CHECK-NOT: four\n# CHECK: three", "# CHECK: one\n# CHECK-NOT: four"),
        ("# CHECK: three\n# CHECK-NOT: one", "# CHECK-NOT: one\n# CHECK: three"),
        ("# CHECK: one\n# CHECK-NEXT: two", "# CHECK: one\n# CHECK-NEXT: four"),
        ("# CHECK: one\n# CHECK-SAME: two", "# CHECK: one\n# CHECK-SAME: three"),
        ("# CHECK-COUNT-1: two", "# CHECK-COUNT-3: two"),
        ("# CHECK-COUNT-EXACTLY-2: two", "# CHECK-COUNT-EXACTLY-1: two"),
        ("# CHECK-DAG: three\n# CHECK-DAG: one\n# CHECK: four", "# CHECK-DAG: four\n# CHECK: one"),
        (r"# CHECK-REGEX: t\w+e", "# CHECK: t.*e"),
    ],
)
def test_directives(passing, failing):
    FileCheck().run(passing, TEXT)
    with pytest.raises(CheckFailed):
        FileCheck().run(failing, TEXT)


def test_methods_chain_and_a_failure_marks_the_line():
    checks = FileCheck().check("one").check_same("two").check_next("three").check_dag("four")
    checks.check_count("five", 0, exactly=True).run(TEXT)
    with pytest.raises(AssertionError, match=r'(?s)not to find "three".*> three two'):
        FileCheck().check_not("three").run(TEXT)


def test_a_directive_does_not_match_itself():
    with pytest.raises(CheckFailed):
        FileCheck().run("# CHECK: five\n" + TEXT)


def test_checks_that_check_nothing_are_refused():
    with pytest.raises(CheckFailed, match="no checks"):
        FileCheck().run(TEXT)
    with pytest.raises(ValueError, match="CHECK-NXET"):
        FileCheck().run("# CHECK-NXET: one", TEXT)
    with pytest.raises(ValueError, match="exactly"):
        FileCheck().check_count("one", 0)
