"""`dlbench bisect`. Workloads sleep, and differ tenfold, so no verdict hangs on noise."""

import pytest
from test_gate import KERNELS, Repository

from pytest_dlbench import cli
from pytest_dlbench.regression import bisection

SUITE = """
    import pytest
    import kernels

    @pytest.mark.dlbench(phases="forward")
    def test_work(dlbench):
        dlbench(lambda: kernels.work(kernels.MILLISECONDS), check=False)
"""
COMMITS = [f"c{number}" for number in range(17)]


@pytest.mark.parametrize("slow", range(1, 17))
def test_sixteen_commits_take_four_comparisons(slow):
    asked = []

    def ratio_at(commit):
        asked.append(commit)
        return 1.13 if COMMITS.index(commit) >= slow else 1.02

    assert bisection.search(COMMITS, 1.15, ratio_at) == [COMMITS[slow]]
    assert len(asked) == 4


@pytest.mark.parametrize(("broken", "suspects"), [("c8", ["c5"]), ("c4", ["c4", "c5"])])
def test_a_commit_with_no_time_is_stepped_around_or_stays_a_suspect(broken, suspects):
    def ratio_at(commit):
        return None if commit == broken else 1 + 0.2 * (COMMITS.index(commit) >= 5)

    assert bisection.search(COMMITS, 1.2, ratio_at) == suspects


@pytest.fixture
def repository(project):
    made = Repository(project)
    made.write("test_it.py", SUITE)
    for number, milliseconds in enumerate([1, 1, 10, 10]):
        made.write("kernels.py", f"{KERNELS.format(milliseconds)}# {number}\n")
        made.commit()
    return made


def test_it_names_the_commit_and_leaves_the_working_tree_alone(repository, capsys):
    repository.write("kernels.py", KERNELS.format(1))
    options = "-k", "work", "--dl-max-time=0.05", "--dl-max-slowdown=100%"
    assert cli.main(["bisect", "HEAD~3", "HEAD", *options]) == 0
    slow = repository.git("rev-parse", "--short=7", "HEAD~1").strip()
    assert f"The first slow commit:\n  {slow}" in capsys.readouterr().out
    assert repository.git("status", "--porcelain") == " M kernels.py\n"


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        (["HEAD", "HEAD~2"], "is not before"),
        (["nothing", "HEAD"], "nothing"),
        (["HEAD~1", "HEAD", "-k", "absent"], "No benchmark could be timed"),
    ],
)
def test_what_cannot_be_searched_is_said(repository, capsys, ends, message):
    assert cli.main(["bisect", *ends]) == 4
    assert message in capsys.readouterr().err
