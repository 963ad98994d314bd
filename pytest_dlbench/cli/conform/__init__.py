"""Tests an external tool against dlbench's tool protocol.

It runs the four networks for two short epochs. Other arguments go to pytest.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_dlbench.cli import sweep
from pytest_dlbench.cli.run import run_pytest

if TYPE_CHECKING:
    import pytest


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", help="the tool's <name>bm.py")
    parser.add_argument("--gpus", type=int, default=0, help="how many it may use; default: 0")
    sweep.add_tool_options(parser)


def run(options: argparse.Namespace) -> int:
    from pytest_dlbench.legacy.tools import Tool

    script = sweep.tool_script(options.script)
    tool = Tool(script, sweep.tool_interpreter(options), options.time_limit)

    class ToolUnderTest:
        """A plugin that hands the tool, and how many GPUs it may use, to the tests."""

        def pytest_configure(self, config: "pytest.Config") -> None:
            config.option.dl_conform_tool = tool
            config.option.dl_conform_gpus = options.gpus

    tests = Path(__file__).with_name("conformance_tests.py")
    arguments = ["--noconftest", "--tb=short", str(tests), *options.rest]
    return run_pytest(tests.parent, arguments, [ToolUnderTest()])
