"""The only module that uses pytest's private names. Look here first when a new pytest breaks us."""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any

import pytest
from _pytest.config import default_plugins


class InMemoryModule(pytest.Module):
    """A file that is not Python, collected as the module of tests that `build_module` returns."""

    def build_module(self) -> ModuleType:
        raise NotImplementedError

    def _getobj(self) -> ModuleType:
        return self.build_module()


def marks_of_parameter_sets(metafunc: pytest.Metafunc) -> list[Sequence[pytest.Mark]]:
    """The marks of each parameter set made so far. It is empty if the test has no parameters."""
    return [call.marks for call in metafunc._calls]


def parameter_marks(item: pytest.Item | pytest.Collector) -> Sequence[pytest.Mark]:
    """The marks that came with the test's parameters, from `pytest.param(..., marks=)`."""
    callspec = getattr(item, "callspec", None)
    return callspec.marks if callspec else ()


def parameters(item: pytest.Item | pytest.Collector) -> dict[str, Any]:
    """The values that the test was parametrised with, by name."""
    callspec = getattr(item, "callspec", None)
    return callspec.params if callspec else {}


def parameter_indices(item: pytest.Item) -> dict[str, int]:
    """The place of each of those values in its list."""
    callspec = getattr(item, "callspec", None)
    return callspec.indices if callspec else {}


def parameter_ids(item: pytest.Item) -> Sequence[str]:
    """The part of the test's id that each `parametrize` gave, in the order of `parameters`."""
    callspec = getattr(item, "callspec", None)
    return callspec._idlist if callspec else ()


def direct_arguments(item: pytest.Function) -> Sequence[str]:
    """The fixtures that the test function itself asks for."""
    return item._fixtureinfo.argnames


def fixtures_using(item: pytest.Function, name: str) -> list[str]:
    """Those of the test's fixtures that ask for the fixture `name`."""
    return [
        fixture
        for fixture, definitions in item._fixtureinfo.name2fixturedefs.items()
        if name in definitions[-1].argnames
    ]


def tear_down_fixtures(session: pytest.Session, next_item: pytest.Item | None) -> None:
    """Tear down every fixture that `next_item` does not share. With None, tear down all."""
    session._setupstate.teardown_exact(next_item)


def skip_exception(reason: str) -> BaseException:
    """A skip that is reported at the test's line, and not at the line that raises it."""
    return pytest.skip.Exception(reason, _use_item_location=True)


def crash_message(report: pytest.TestReport | pytest.CollectReport) -> str:
    """The message of the exception that failed a test, or else the report's whole text."""
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longreprtext)


def collection_errors(config: pytest.Config) -> list[pytest.CollectReport]:
    """The files that could not be collected so far, even before our plugins were registered."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    return list(reporter.stats.get("error", ())) if reporter else []


def capture_suspended(config: pytest.Config) -> AbstractContextManager[None]:
    """Let output through to the terminal while a test runs."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    return capture.global_and_fixture_disabled() if capture else nullcontext()


def silence_terminal(config: pytest.Config) -> None:
    if reporter := config.pluginmanager.get_plugin("terminalreporter"):
        reporter._tw = type(reporter._tw)(io.StringIO())


def discard_junit_xml(config: pytest.Config) -> None:
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "LogXML":
            vars(plugin)["logfile"] = os.devnull


def leave_last_failed_cache_alone(config: pytest.Config) -> None:
    """Keep this run out of what --last-failed and --new-first remember."""
    config.pluginmanager.set_blocked("lfplugin")
    config.pluginmanager.set_blocked("nfplugin")


def import_built_in_plugins() -> None:
    """Those that pytest imports only once it starts."""
    for name in default_plugins:
        import_module(f"_pytest.{name}")


def import_before_pytest_starts(name: str) -> None:
    """Import a package that has a plugin. pytest would warn that it is too late to rewrite it."""
    before = set(sys.modules)
    import_module(name)
    for new in sys.modules.keys() - before:
        if name in new and "." not in new:
            sys.modules[new].__doc__ = f"{sys.modules[new].__doc__}\nPYTEST_DONT_REWRITE"


def finish_line(config: pytest.Config, text: str) -> None:
    """Write this after a test's letter or outcome, and have the next test start a line."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None:
        return
    if config.option.verbose > 0:  # The line is full.
        reporter.ensure_newline()
    reporter.write(f" {text}\n", flush=True)
    reporter.currentfspath = None
