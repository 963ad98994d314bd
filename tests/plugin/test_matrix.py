"""Which tests the matrix makes, skips, selects and refuses."""

from types import SimpleNamespace

import pytest

from pytest_dlbench.plugin.matrix import selection

PLAIN = "def test_op(dlbench):\n    dlbench(torch.sin, X)\n"


def marked(arguments):
    return f"@pytest.mark.dlbench({arguments})\n{PLAIN}"


def test_the_default_is_torch_in_fp32_in_both_phases(project):
    assert project.ids(PLAIN) == [
        "test_op[torch-cpu-fp32-forward]",
        "test_op[torch-cpu-fp32-backward]",
    ]


@pytest.mark.parametrize(
    "options", [["-k", "bf16 and backward"], ["--dl-precision=bf16", "--dl-phase=backward"]]
)
def test_options_and_keywords_narrow(project, options):
    assert project.ids(marked("precisions='all'"), *options) == ["test_op[torch-cpu-bf16-backward]"]


def test_a_test_varies_only_over_the_fixtures_that_it_uses(project):
    source = """
        @pytest.mark.dlbench(precisions=["bf16"])
        def test_op(dl_device, dl_precision):
            assert (dl_device, dl_precision) == ("cpu", "bf16")
            x = torch.ones(1, dtype=dl_precision.native, device=dl_device.native)
            assert x.dtype == torch.bfloat16
    """
    assert project.ids(source) == ["test_op[torch-cpu-bf16]"]
    project.run().assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("precisions=['tf32']", "tf32 exists on NVIDIA GPUs only"),
        ("devices=['cuda']", "torch sees no cuda0, only cpu"),
    ],
)
def test_what_cannot_run_is_skipped_with_its_reason(project, arguments, reason):
    result = project.run(marked(arguments))
    result.assert_outcomes(skipped=2)
    result.stdout.fnmatch_lines([f"2 skipped: {reason}."])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--dl-device=cuda", "--dl-device cuda cannot run: torch sees no cuda0"),
        ("--dl-device=gpu", "Unknown device 'gpu'"),
        ("--dl-precision=tf32", "tf32 exists on NVIDIA GPUs only"),
        ("--dl-precision=fp16", "no selected test declares it"),
        ("--dl-precision=FP32", "Did you mean 'fp32'?"),
        ("--dl-framework=pytorch", "Did you mean 'torch'?"),
        ("--dl-precison=fp32", "unrecognized arguments: --dl-precison"),
        ("--dl-target=2", "a percentage such as 5%"),
        ("--dl-seed=-1", "not a whole number"),
        ("--dl-max-time=nan", "a positive number of seconds"),
    ],
)
def test_a_bad_or_absent_option_is_an_error(project, option, message):
    result = project.run(PLAIN, option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()


def test_a_gpu_that_is_missing_is_explained(project, monkeypatch):
    monkeypatch.setattr("pytest_dlbench.devices.driver.why_no_gpu", lambda: "it is unplugged")
    assert "The cause: it is unplugged" in project.run(PLAIN, "--dl-device=cuda").stderr.str()
    assert "The cause" not in project.run(PLAIN, "--dl-precision=tf32").stderr.str()


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("", []),
        ("test_op[ViT-bf16]", ["test_op", "vit", "bf16"]),
        ("vit and not jax", ["vit"]),
        ("not (jax or not bf16) and vit", ["bf16", "vit"]),
        ("not not vit", ["vit"]),
        (") vit", ["vit"]),
    ],
)
def test_only_what_k_does_not_negate_is_asked_for(expression, words):
    assert selection._wanted_words(expression) == words


def test_forward_only_skips_the_backward_pass_and_its_check(project):
    source = """
        @pytest.mark.dlbench(precisions=["fp32", "bf16"], forward_only={"cpu-bf16": "known wrong"})
        def test_op(dlbench):
            dlbench(Wrong.apply, X)
    """
    result = project.run(source)
    result.assert_outcomes(failed=2, passed=1, skipped=1)
    assert list(project.results) == ["test_op[torch-cpu-bf16-forward]"]


def test_a_kernel_that_the_framework_lacks_is_a_skip_unless_it_was_named(project):
    source = """
        @pytest.mark.dlbench(precisions=["bf16"], phases=["forward"])
        def test_op(dlbench):
            dlbench(torch.linalg.cholesky, torch.eye(3))
    """
    result = project.run(source)
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines(["1 skipped: torch lacks a bf16 kernel on cpu*"])
    project.run(None, "--dl-precision=bf16").assert_outcomes(failed=1)


def test_a_missing_framework_is_a_skip_unless_it_was_named(project):
    project.pytester.makeconftest("import sys\nsys.modules['tensorflow'] = None")
    source = marked("frameworks=['torch', 'tensorflow'], phases=['forward']")
    result = project.run(source, subprocess=True)
    result.assert_outcomes(passed=1, skipped=1)
    result.stdout.fnmatch_lines(["1 skipped: tensorflow is not installed: run `pip install*"])
    named = project.run(None, "--dl-framework=tensorflow", subprocess=True)
    assert named.ret == pytest.ExitCode.USAGE_ERROR
    assert "tensorflow is not installed" in named.stderr.str()


def test_a_broken_framework_is_an_error_not_a_skip(project):
    project.pytester.makepyfile(tensorflow="raise ImportError('libfoo.so is missing')")
    result = project.run(marked("frameworks=['tensorflow'], phases=['forward']"), subprocess=True)
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["tensorflow cannot be imported*libfoo.so is missing*"])


@pytest.mark.parametrize(
    ("marker", "option", "what"),
    [
        ("contest=True", "-q", "A contest"),
        ("threads=[1, 2]", "-q", "A thread sweep"),
        ("", "--dl-threads=1,2", "A thread sweep"),
    ],
)
def test_what_needs_workers_is_refused_off_posix(project, monkeypatch, marker, option, what):
    monkeypatch.setattr("pytest_dlbench.plugin.matrix.variants.os", SimpleNamespace(name="nt"))
    source = f"""
        @pytest.mark.dlbench(phases="forward", {marker})
        def test_a(dlbench):
            dlbench(torch.sin, X, check=False)
    """
    outcome = project.run(source, option)
    assert outcome.ret == 1
    assert "passed" not in outcome.parseoutcomes()
    outcome.stdout.fnmatch_lines([f"{what} runs in worker processes, which need a POSIX system*"])
    assert project.run(None, option, "--dl-check-only").ret == 0
