import shlex
from textwrap import dedent

import pytest

FORWARD = "pytestmark = pytest.mark.dlbench(phases=['forward'])\n"
GOOD = "def test_good(dlbench):\n    dlbench(torch.sin, X)\n"


def test_a_result_has_its_figures_and_what_it_really_ran_with(project):
    source = """
        @pytest.mark.dlbench(precisions=["bf16"])
        def test_op(dlbench):
            seen = set()
            def scale(x, w):
                seen.add((x.dtype, w.dtype, torch.get_num_threads()))
                return x * w
            result = dlbench(
                scale, Input(8, 16), torch.randn(16), reference=torch.mul, items=8, flops=128
            )
            assert seen == {(torch.bfloat16, torch.bfloat16, 1)}
            assert result.timing.median.value > 0
    """
    project.run(source, "--dl-threads=1").assert_outcomes(passed=2)
    forward, backward = project.results.values()
    timing, median = forward["timing"], forward["timing"]["median"]
    assert forward["identity"]["inputs"] == {"input 0": "bf16[8, 16]", "input 1": "bf16[16]"}
    assert timing["conditions"]["threads"] == 1
    assert median["low"] <= median["value"] <= median["high"]
    assert timing["flops_per_second"] == pytest.approx(128 / median["value"])
    assert timing["items_per_second"] == pytest.approx(8 / median["value"])
    assert timing["bytes_per_second"] is None
    assert "bytes=" in timing["missing"]["bytes_per_second"]
    assert backward["timing"]["flops_per_second"] is None
    assert forward["check"] == backward["check"]
    assert forward["check"]["gradients"] == ["input 0", "input 1"]


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_a_wrong_backward_fails_every_phase_and_leaves_no_timing(project, framework):
    source = f"""
        def wrong(framework):
            if framework == "torch":
                return Wrong.apply
            import tensorflow as tf
            return tf.custom_gradient(lambda x: (tf.sin(x), lambda g: g * tf.cos(x) * 1.5))

        @pytest.mark.dlbench(frameworks=[{framework!r}])
        def test_op(dlbench, dl_framework):
            dlbench(wrong(dl_framework), X)
    """
    (project.path / "out.json").write_text('{"benchmarks": [{"name": "from an earlier run"}]}')
    result = project.run(source)
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(
        [
            "gradient of input 0 is wrong at rows=1, width=1 (fp32): off by 50%*",
            "Worst element [[]0, 0] of shape*",
            "Errors: L1 *, L2 *, max *",
            f"Not timed. Replay: pytest 'test_it.py::test_op[[]{framework}-cpu-fp32-forward]' *",
        ]
    )
    assert project.entries == {}
    [run] = project.history
    assert run["benchmarks"] == []
    assert len(run["dlbench"]["failures"][0]["error_map"]) == 1


def test_the_replay_command_gives_the_same_failure_from_another_folder(project, monkeypatch):
    project.write(GOOD + "def test_op(dlbench):\n    dlbench(Wrong.apply, X)\n")
    project.pytester.makeini("[pytest]")
    monkeypatch.chdir(project.pytester.mkdir("elsewhere"))
    first = project.pytester.runpytest("--dl-check-only", "..").outlines
    at = next(index for index, line in enumerate(first) if "Replay: " in line)
    again = project.pytester.runpytest(*shlex.split(first[at].partition("Replay: ")[2])[1:])
    again.assert_outcomes(failed=1)
    assert "\n".join(first[at - 3 : at + 1]) in again.stdout.str()


@pytest.mark.parametrize(
    "source",
    [
        "def test_late(dlbench):\n    dlbench(torch.sin, X)\n    assert False\n",
        "def test_late(dlbench):\n    dlbench(torch.sin, X)\n    pytest.skip()\n",
        "def test_late(dlbench):\n    dlbench(torch.sin, X)\n    dlbench(torch.cos, X)\n",
        "@pytest.mark.xfail(strict=True)\ndef test_late(dlbench):\n    dlbench(torch.sin, X)\n",
        "@pytest.fixture\ndef broken():\n    yield\n    assert False\n"
        "def test_late(broken, dlbench):\n    dlbench(torch.sin, X)\n",
    ],
    ids=["assertion", "skip", "twice", "strict xfail", "teardown"],
)
def test_a_test_that_fails_after_its_timing_shows_and_saves_none(project, source):
    result = project.run(FORWARD + source + GOOD)
    assert list(project.entries) == ["test_good[torch-cpu-fp32-forward]"]
    assert [entry["name"] for entry in project.history[0]["benchmarks"]] == list(project.entries)
    assert "test_late" not in result.outlines


def test_phases_share_the_check_unless_the_test_can_tell_them_apart(project):
    source = """
        shapes = []

        def counted(x):
            shapes.append(tuple(x.shape))
            return x.sin()

        def test_shared(dlbench):
            shapes.clear()
            dlbench(counted, X)
            print("drawn shapes:", len(set(shapes)) > 4)

        def test_apart(dlbench, dl_phase):
            dlbench(lambda x: x.sin() if dl_phase == "forward" or len(x) > 1 else Wrong.apply(x), X)
    """
    result = project.run(source, "-s")
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["*drawn shapes: True", "*drawn shapes: False"])


def test_each_phase_is_timed_in_its_own_mode(project):
    source = """
        class Spy(torch.nn.Linear):
            def forward(self, x):
                self.last = (self.training, torch.is_grad_enabled())
                return super().forward(x)

        def test_op(dlbench, dl_phase):
            spy = Spy(4, 4)
            dlbench(spy, Input(2, 4), check=False)
            assert spy.last == (dl_phase == "backward",) * 2
    """
    project.run(source).assert_outcomes(passed=2)


def test_an_in_place_kernel_is_timed_on_fresh_values(project):
    source = """
        def test_op(dlbench):
            largest = []
            def double(x):
                largest.append(float(x.detach().abs().max()))
                return x.mul_(2)
            dlbench(double, X, inplace=[0], check=False)
            assert len(largest) > 10 and len(set(largest)) == 1
    """
    project.run(source).assert_outcomes(passed=2)


def test_code_with_no_gradient_is_checked_on_its_outputs(project):
    result = project.run("def test_op(dlbench):\n    dlbench(torch.argmax, X, -1)")
    result.assert_outcomes(passed=1, skipped=1)
    [passed] = project.results.values()
    assert passed["check"]["power"] is None
    assert passed["check"]["notes"] == ["no power: only outputs were checked"]


def test_timing_without_a_check_takes_an_opt_out_and_is_marked(project):
    source = """
        def test_refused(dlbench):
            dlbench(lambda: None)

        def test_opted_out(dlbench):
            dlbench(lambda: None, check=False)
    """
    result = project.run(FORWARD + dedent(source))
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        ["*pass check=False.", "      UNCHECKED", "*1 timed but UNCHECKED*"]
    )
    assert [entry["check"] for entry in project.results.values()] == [None]


def test_global_state_and_the_users_module_are_left_as_found(project):
    source = """
        import gc, random
        import numpy as np

        def state(module):
            return (
                torch.get_rng_state().tolist(), random.getstate(),
                np.random.get_state()[1].tolist(),
                torch.get_num_threads(), torch.get_float32_matmul_precision(), gc.isenabled(),
                torch.backends.cudnn.allow_tf32, torch.is_grad_enabled(),
                [child.training for child in module],
                [(t.dtype, t.data_ptr(), t.tolist()) for t in module.state_dict().values()],
                [p.grad for p in module.parameters()],
            )

        @pytest.mark.dlbench(precisions=["bf16"])
        def test_op(dlbench):
            module = torch.nn.Sequential(torch.nn.BatchNorm1d(4).eval(), torch.nn.Dropout())
            torch.set_float32_matmul_precision("medium")
            try:
                before = state(module)
                dlbench(module, Input(Dim("rows", 32, min=4), 4))
                assert state(module) == before
            finally:
                torch.set_float32_matmul_precision("highest")
    """
    project.run(source, "--dl-threads=1").assert_outcomes(passed=2)


def test_a_rival_is_checked_and_raced(project):
    source = """
        def slow(x):
            return [x.sin() for _ in range(200)][0]

        pytestmark = pytest.mark.dlbench(phases=["forward"], min_speedup=2)

        def test_faster(dlbench):
            dlbench(torch.sin, X, rival=slow)

        def test_slower(dlbench):
            dlbench(slow, X, rival=torch.sin)

        def test_unlike(dlbench):
            dlbench(torch.sin, X, rival=torch.cos)

        def test_alone(dlbench):
            dlbench(torch.sin, X)
    """
    result = project.run(source, "-v")
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(
        [
            "The speed-up over sin is *× (95% interval * to *), and min_speedup asks for 2×.",
            "The rival does not compute the same thing: output is wrong*",
            "*has nothing to race*give rival=*",
            "      speed-up *× (95% interval * to *) over slow, which takes *",
        ]
    )
    [faster] = project.results.values()
    assert len(faster["timing"]["rival"]["samples"]) == len(
        faster["timing"]["measurements"][0]["samples"]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("torch.sin, Input(2**20, 2**20)", "Would run out of memory: arguments of *"),
        ("lambda x: x + torch.empty(2**50)[0], X", "Ran out of memory on cpu (*"),
    ],
)
def test_running_out_of_memory_fails_one_test(project, call, message):
    result = project.run(f"{FORWARD}def test_big(dlbench):\n    dlbench({call})\n{GOOD}")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines([message, "Use smaller sizes*", "Not timed."])
    assert list(project.entries) == ["test_good[torch-cpu-fp32-forward]"]


@pytest.mark.parametrize("calls", [3, 30, 400], ids=["first calls", "check", "timing"])
def test_ctrl_c_keeps_what_had_finished(project, calls):
    stopping = f"""
def test_stopped(dlbench):
    countdown = iter(range({calls}, -1, -1))
    def kernel(x):
        if not next(countdown):
            raise KeyboardInterrupt
        return x.sin()
    dlbench(kernel, X)
"""
    result = project.run(FORWARD + GOOD + stopping, "--dl-max-time=0.2")
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.stdout.fnmatch_lines(["test_good: *", "Interrupted, and not timed: test_stopped*"])
    assert list(project.entries) == ["test_good[torch-cpu-fp32-forward]"]


def test_a_killed_run_keeps_what_had_finished(project):
    killed = "def test_killed():\n    import os\n    os._exit(9)\n"
    assert project.run(FORWARD + GOOD + killed, subprocess=True).ret == 9
    [run] = project.history
    assert [entry["name"] for entry in run["benchmarks"]] == ["test_good[torch-cpu-fp32-forward]"]


def test_results_that_cannot_be_saved_fail_the_run_and_are_still_shown(project):
    project.pytester.makeconftest("def pytest_runtest_setup(): open('taken', 'w').close()")
    result = project.run(FORWARD + GOOD, "--dl-storage=taken")
    assert result.ret != 0
    result.stdout.fnmatch_lines(["test_good: *", "The results could not be saved*"])


def test_a_mistyped_keyword_is_named(project):
    result = project.run(FORWARD + "def test_op(dlbench):\n    dlbench(torch.sin, X, refrence=1)")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["Unknown keyword 'refrence'. Did you mean 'reference'?*"])
