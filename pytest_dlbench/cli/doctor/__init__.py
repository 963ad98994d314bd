"""Says what this machine can run and measure, and what to do about what it cannot.

It exits with 1 if something is broken, such as a framework that cannot see a GPU.
"""

import argparse
import textwrap


def describe(parser: argparse.ArgumentParser) -> None:
    """It has no options."""


def run(options: argparse.Namespace) -> int:
    from pytest_dlbench.cli.doctor import findings

    problems = 0
    for part in (findings.system, findings.gpus, findings.each_framework, findings.noise):
        for found in part():
            problems += found.is_problem
            head = f"{'!' if found.is_problem else ' '} {found.subject:<12}"
            for text in filter(None, (f"{found.text.rstrip('.')}.", found.advice)):
                lines = textwrap.wrap(text, 100, initial_indent=head, subsequent_indent=" " * 14)
                print(*lines, sep="\n", flush=True)
                head = " " * 14
    print(f"\nProblems, marked with !: {problems}." if problems else "\nNothing is broken.")
    return int(bool(problems))
