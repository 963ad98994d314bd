"""What the plugin adds to every pytest run."""

import inspect

import pytest

from pytest_dlbench import plugin


def test_a_suite_that_does_not_use_the_plugin_is_left_alone(pytester, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    pytester.makepyfile("""
        import sys

        def test_imports():
            assert not {"numpy", "scipy", "torch", "tensorflow", "rich"} & sys.modules.keys()
            assert "pytest_dlbench.plugin" in sys.modules
            assert "pytest_dlbench.plugin.matrix" not in sys.modules
    """)
    result = pytester.runpytest_subprocess("-q")
    result.assert_outcomes(passed=1)
    assert len(result.outlines) == 2
    assert not result.errlines
    assert not (pytester.path / ".benchmarks" / "dlbench").exists()


@pytest.mark.parametrize("name", plugin.__all__)
def test_a_fixture_has_a_docstring_and_a_return_type(name):
    function = inspect.unwrap(getattr(plugin, name))
    assert function.__doc__
    assert "return" in function.__annotations__
