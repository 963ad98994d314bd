"""Tests an external tool against dlbench's tool protocol.

It runs the four networks for two short epochs. Other arguments go to pytest.
"""

import argparse
from pathlib import Path
from typing import Any

from pytest_dlbench.cli import sweep
from pytest_dlbench.cli.run import run_pytest


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", help="the tool's <name>bm.py")
    parser.add_argument("--gpus", type=int, default=0, help="how many it may use; default: 0")
    sweep.add_tool_options(parser)


def run(options: argparse.Namespace) -> int:
    from pytest_dlbench.legacy.tools import Tool

    tool = Tool(sweep.script(options.script), sweep.interpreter(options), options.time_limit)

    class Given:
        def pytest_configure(self, config: Any) -> None:
            config.option.dl_conform = tool, options.gpus

    tests = Path(__file__).with_name("conformance_tests.py")
    return run_pytest(
        tests.parent, ["--noconftest", "--tb=short", str(tests), *options.rest], [Given()]
    )
