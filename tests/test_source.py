"""Rules for the source as a whole, which ruff and import-linter cannot hold."""

import ast
import inspect
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import pytest

import pytest_dlbench
from pytest_dlbench import Dlbench, check
from pytest_dlbench.benchmark.calls.call import Call

PACKAGE = Path(pytest_dlbench.__file__).parent
MODULES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
}


def keywords_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def test_no_public_class_name_has_two_meanings():
    homes = defaultdict(list)
    for path, module in MODULES.items():
        if path == "frameworks/onnxruntime/operators.py":
            continue  # ONNX's evaluator finds an operator by the name of its class.
        for node in module.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(path)
    assert homes["Result"] == ["results/records/results.py"]
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_one_place_builds_the_result_of_our_own_runs():
    builders = {
        path
        for path, module in MODULES.items()
        for node in ast.walk(module)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Result"
    }
    # The other two record what pytest-benchmark's fixture or an external tool has timed.
    assert builders == {"benchmark/run.py", "plugin/worker/plain_benchmark.py", "legacy/tools.py"}


def test_every_exported_name_loads_and_has_a_docstring():
    for name in pytest_dlbench.__all__:
        assert inspect.getdoc(getattr(pytest_dlbench, name))


@pytest.mark.parametrize(
    "function", [check, Dlbench.__call__, Dlbench.fit, Dlbench.optimizer, Dlbench.collective]
)
def test_a_public_signature_documents_each_keyword(function):
    keywords = keywords_of(function)
    assert keywords
    assert {name for name in keywords if f" {name}: " not in inspect.getdoc(function)} == set()


def test_the_fixture_spells_out_every_field_of_a_call():
    assert keywords_of(Dlbench.__call__) == {one.name for one in fields(Call)} - {"fn", "args"}
