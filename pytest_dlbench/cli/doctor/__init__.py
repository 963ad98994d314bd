"""Says what this machine can run and measure, and what to do about what it cannot.

It exits with 1 if something is broken, such as a framework that cannot see a GPU.
"""

import argparse
import textwrap
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_dlbench.cli.doctor.diagnoses import Diagnosis

_WIDTH = 100
_INDENT = " " * 14


def describe(parser: argparse.ArgumentParser) -> None:
    """It has no options."""


def run(options: argparse.Namespace) -> int:
    from pytest_dlbench.cli.doctor import diagnoses

    problems = 0
    for diagnosis in diagnoses.everything():
        problems += diagnosis.is_problem
        print(_paragraphs(diagnosis), flush=True)
    if problems:
        print(f"\nProblems, marked with !: {problems}.")
        return 1
    print("\nNothing is broken.")
    return 0


def _paragraphs(diagnosis: "Diagnosis") -> str:
    mark = "!" if diagnosis.is_problem else " "
    head = f"{mark} {diagnosis.subject:<12}"
    text = f"{diagnosis.text.rstrip('.')}."
    lines = textwrap.wrap(text, _WIDTH, initial_indent=head, subsequent_indent=_INDENT)
    lines += textwrap.wrap(
        diagnosis.advice, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT
    )
    return "\n".join(lines)
