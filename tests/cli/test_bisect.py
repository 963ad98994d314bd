"""`dlbench bisect`. Workloads sleep, and differ tenfold, so no verdict hangs on noise."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_dlbench import cli
from pytest_dlbench.compare import bisection
from tests.workers.test_gate import KERNELS, Repository

SUITE = """
    import pytest
    import kernels

    @pytest.mark.dlbench(phases="forward")
    def test_work(dlbench):
        dlbench(lambda: kernels.work(kernels.MILLISECONDS), check=False)
"""


@settings(derandomize=True, database=None, max_examples=60)
@given(first=st.integers(1, 16), broken=st.sets(st.integers(1, 15), max_size=4))
def test_it_ends_on_the_first_slow_commit_or_on_all_that_may_be(first, broken):
    asked = []

    def ratio_at(commit):
        asked.append(commit)
        return None if commit in broken else 1.12 if commit >= first else 1.03

    found = bisection.search(range(17), 1.15, ratio_at)
    assert first in found
    assert set(found[:-1]) <= broken
    assert len(set(asked)) == len(asked) <= 7 + 2 * len(broken)


@pytest.mark.parametrize(("ratios", "culprit"), [("11212", 4), ("11111122211111222", 14)])
def test_a_slowdown_that_was_undone_is_not_blamed(ratios, culprit):
    assert bisection.search(range(len(ratios)), 2, lambda at: int(ratios[at])) == [culprit]


@pytest.fixture
def repository(project):
    made = Repository(project)
    made.write("test_it.py", SUITE)
    for number, milliseconds in enumerate([1, 10, 10]):
        made.write("kernels.py", f"{KERNELS.format(milliseconds)}# {number}\n")
        made.commit()
    return made


def test_it_names_the_commit_and_leaves_the_working_tree_alone(repository, capsys):
    repository.write("kernels.py", KERNELS.format(1))
    options = "-k", "work", "--dl-max-time=0.05", "--dl-max-slowdown=100%"
    assert cli.main(["bisect", "HEAD~2", "HEAD", *options]) == 0
    slow = repository.git("rev-parse", "--short=7", "HEAD~1").strip()
    assert f":\n  {slow}" in capsys.readouterr().out
    assert repository.git("status", "--porcelain") == " M kernels.py\n"


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        (["HEAD", "HEAD~2"], "is not before"),
        (["nothing", "HEAD"], "nothing"),
        (["HEAD~1", "HEAD", "-k", "absent"], "no test matches"),
    ],
)
def test_what_cannot_be_searched_is_said(repository, capsys, ends, message):
    assert cli.main(["bisect", *ends]) == 4
    assert message in capsys.readouterr().err
