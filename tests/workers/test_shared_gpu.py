"""Frameworks, and sides of a gate, that cannot share one card."""

import sys

import pytest


def test_frameworks_on_a_gpu_each_get_a_process(project):
    pytest.importorskip("onnxruntime")
    project.pytester.makeconftest("""
        from pytest_dlbench import frameworks

        for name in "torch", "onnxruntime":
            frameworks.load(name).devices = lambda: ["cpu", "cuda0"]
            frameworks.load(name).lacks = lambda *_: None
        """)
    source = """
        import os

        @pytest.mark.dlbench(frameworks=["torch", "onnxruntime"], phases="forward")
        def test_it(dlbench, dl_device):
            print(dl_device, os.getpid(), file=open("seen", "a"))
        """
    project.run(source, subprocess=True).assert_outcomes(passed=4)
    seen = set((project.path / "seen").read_text().splitlines())
    assert sorted(line.split()[0] for line in seen) == ["cpu", "cuda0", "cuda0"]


def test_sides_that_do_not_fit_together_run_one_after_the_other(project):
    source = """
        import fcntl
        card = open("card", "w")

        def greedy(x):
            try:
                fcntl.flock(card, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                raise MemoryError from None
            return x.sin()

        @pytest.mark.dlbench(phases="forward")
        def test_it(dlbench):
            dlbench(greedy, X, check=False)
        """
    options = f"--dl-against={sys.executable}", "--dl-max-slowdown=100000%"
    project.run(source, *options).assert_outcomes(passed=1)
    [verdict] = (result["verdict"] for result in project.results.values())
    assert (verdict["outcome"], len(verdict["ratios"]) >= 3) == ("same", True)
