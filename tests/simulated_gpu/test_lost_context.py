"""One test loses the GPU or changes it for good, and the others go on in a new process."""

import pytest

PRELUDE = """
    import os
    from tests.simulated_gpu.card import CARD
    from tests.simulated_gpu.operators import device

    pytestmark = pytest.mark.dlbench(devices="cuda", phases="forward")

    def note(name):
        print(name, os.getpid(), file=open("processes", "a"))
"""
INNOCENT = """
    def test_innocent(dlbench):
        note("innocent")
        dlbench(torch.sin, X, reference=torch.sin)

    def test_ordinary():
        assert torch.ones(2, device=device()).sum().item() == 2
"""
OUT_OF_BOUNDS = """
    def doubled(x):
        if x.shape[1] == 513:
            CARD.fault()
        return x * 2

    def test_out_of_bounds(dlbench):
        note("out_of_bounds")
        dlbench(doubled, Input(Dim("rows", 8), Dim("width", 1024)), reference=lambda x: x + x)
"""
OTHER_LOSSES = """
    def test_misaligned(dlbench):
        def doubled(x):
            if not x.is_contiguous():
                CARD.fault("misaligned address")
            return x * 2

        dlbench(doubled, X)

    def test_reference_asserts(dlbench):
        def rows(table, chosen):
            return table[chosen.clamp(max=len(table) - 1)]

        dlbench(rows, X, Input(4, integers=8), reference=lambda table, chosen: table[chosen])

    def test_library_has_its_own_words(dlbench):
        def product(x):
            CARD.fault()
            raise RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")

        dlbench(product, X)

    def test_while_timed(dlbench):
        calls = iter(range(10**9))

        def wears_out(x):
            if next(calls) == 30:
                CARD.fault()
            return x * 2

        dlbench(wears_out, X, check=False)

    def test_rival(dlbench):
        dlbench(torch.sin, X, rival=lambda x: CARD.fault() or x.sin())

    def test_no_benchmark_and_no_wait():
        CARD.fault()

    @pytest.fixture
    def crashes_afterwards():
        yield
        CARD.fault()

    def test_teardown(crashes_afterwards):
        pass

    @pytest.fixture
    def crashes_and_raises():
        yield
        CARD.fault()
        raise OSError

    def test_teardown_raises(crashes_and_raises):
        pass

    def test_forbids_waiting(monkeypatch):
        monkeypatch.setattr(torch.cuda, "synchronize", None)

    @pytest.mark.flaky(reruns=1)
    def test_again(dlbench):
        dlbench(lambda x: CARD.fault("misaligned address") or x.sin(), X)
"""


def processes(project):
    return dict(line.split() for line in (project.path / "processes").read_text().splitlines())


def test_each_loss_fails_its_own_test_alone(project, on_card):
    outcome = on_card(PRELUDE + OUT_OF_BOUNDS + OTHER_LOSSES + INNOCENT)
    outcome.assert_outcomes(failed=8, passed=5, errors=2)
    outcome.stdout.fnmatch_lines(
        [
            "the call lost the GPU at rows=*, width=513 (fp32*): CUDA error: an illegal memory*",
            "Not timed. Replay: pytest *test_out_of_bounds*--dl-seed 1",
            "the call lost the GPU at * (fp32, input 0 *): CUDA error: misaligned address.",
            "the reference, or the code in a wider precision, lost the GPU at *triggered.",
            "the call lost the GPU at rows=8, width=16 (fp32): CUDA error: an illegal memory*",
            "The GPU was lost at the timed shape: CUDA error: an illegal memory*",
            "In the check of the rival, the call lost the GPU at rows=8*",
            "The GPU was lost before dlbench was called: the call lost the GPU at *misaligned*",
        ]
    )
    assert list(project.results) == ["test_innocent[torch-cuda0-fp32-forward]"]
    [run] = project.history
    assert run["dlbench"]["failures"][0]["sizes"]["width"] == 513


@pytest.mark.parametrize("option", ["--dl-processes=1", "-n1"])
def test_the_same_in_a_worker(project, on_card, option):
    outcome = on_card(PRELUDE + OUT_OF_BOUNDS + INNOCENT, option)
    outcome.assert_outcomes(failed=1, passed=2)
    assert len(set(processes(project).values())) == 2
    if option == "-n1":
        outcome.stdout.fnmatch_lines(["*Nothing was timed*"])


def test_code_that_cannot_be_captured_is_skipped_and_leaves_no_test_on_its_stream(project, on_card):
    source = """
    def test_waits(dlbench):
        note("waits")
        dlbench(lambda x: x / x.abs().sum().item(), X, check=False)
    """
    outcome = on_card(PRELUDE + source + INNOCENT, "--dl-cache=graph")
    outcome.assert_outcomes(skipped=1, passed=2)
    outcome.stdout.fnmatch_lines(["*cannot be captured as a CUDA graph (*not permitted*"])
    assert len(set(processes(project).values())) == 2


def test_no_test_is_timed_in_a_process_that_has_been_profiled(project, on_card):
    source = """
    def test_first(dlbench):
        note("first")
        dlbench(torch.cos, X, check=False)
    """
    on_card(PRELUDE + source + INNOCENT, "--dl-trace=traces").assert_outcomes(passed=3)
    assert len(set(processes(project).values())) == 2
    assert len(list(project.path.glob("traces/*"))) == 2
