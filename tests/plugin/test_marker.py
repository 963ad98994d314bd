"""How the `dlbench` marker is read."""

from dataclasses import fields

import pytest

from pytest_dlbench.plugin import marker
from tests.plugin.test_matrix import PLAIN, marked


def test_every_keyword_has_a_parser_and_is_in_the_markers_help(pytestconfig):
    keywords = [field.name for field in fields(marker.Marker)]
    [line] = [line for line in pytestconfig.getini("markers") if line.startswith("dlbench(")]
    assert keywords == list(marker._PARSERS)
    assert [keyword for keyword in keywords if f"{keyword}=" not in line] == []


def test_markers_on_module_function_and_param_merge_by_keyword(project):
    source = """
        pytestmark = pytest.mark.dlbench(precisions=["fp16"], phases=["forward"])

        @pytest.mark.dlbench(precisions=["bf16"])
        @pytest.mark.parametrize(
            "n", [1, pytest.param(2, marks=pytest.mark.dlbench(precisions=["fp32", "fp16"]))]
        )
        def test_op(dlbench, n): ...

        def test_other(dlbench): ...
    """
    assert project.ids(source) == [
        "test_op[1-torch-cpu-bf16-forward]",
        "test_op[2-torch-cpu-fp32-forward]",
        "test_op[2-torch-cpu-fp16-forward]",
        "test_other[torch-cpu-fp16-forward]",
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (marked("precision=['bf16']"), "Did you mean 'precisions'?"),
        (marked("precisions=['float16']"), "Unknown precision 'float16'"),
        (marked("phases=[]"), "phases= is empty"),
        (marked("'bf16'"), "takes keywords only"),
        (marked("min_speedup='2x'"), "takes a positive number"),
        (marked("forward_only={'half': 'why'}"), "Unknown word in forward_only= 'half'"),
        (
            f"@pytest.mark.dlbnech(precisions=['bf16'])\n{PLAIN}",
            "Did you mean pytest.mark.dlbench?",
        ),
    ],
)
def test_a_mistyped_marker_is_an_error(project, source, message):
    result = project.run(source)
    result.assert_outcomes(errors=1)
    assert message in result.stdout.str()
