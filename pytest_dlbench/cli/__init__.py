"""The `dlbench` command. Each subcommand is the module of its name.

That module's docstring is its help, `describe` adds its options, and `run` returns its exit status.
`run` imports what is slow to load, so that no command pays for another's.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from pytest_dlbench.cli import bisect, compare, conform, doctor, qualify, report, run, sweep, tool
from pytest_dlbench.errors import DlbenchError

_COMMANDS = {
    "run": run,
    "compare": compare,
    "report": report,
    "bisect": bisect,
    "qualify": qualify,
    "doctor": doctor,
    "sweep": sweep,
    "tool": tool,
    "conform": conform,
}
# These hand what they do not know on to pytest.
_RUN_PYTEST = (run, bisect, sweep, conform)
_USAGE_ERROR, _INTERRUPTED = 4, 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="dlbench", description="Checked deep-learning benchmarks."
    )
    parser.add_argument("--version", action="version", version=version("pytest-dlbench"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = str(module.__doc__).partition("\n")[0]
        module.describe(
            commands.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False)
        )
    options, rest = parser.parse_known_args(argv)
    options.rest = rest
    command = _COMMANDS[options.command]
    if options.rest and command not in _RUN_PYTEST:
        parser.error(f"unrecognized arguments: {' '.join(options.rest)}")
    try:
        return int(command.run(options))
    except DlbenchError as error:
        print(f"dlbench: {error}", file=sys.stderr)
        return _USAGE_ERROR
    except KeyboardInterrupt:
        return _INTERRUPTED
