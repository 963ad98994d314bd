"""How many planted causes a gate names first, in one whole run of the real command.

    python -m experiments.causes --framework torch

The cases are in `causes_FRAMEWORK.py`, which says what each first cause has to be.
"""

import argparse
import ast
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_dlbench.report import causes
from pytest_dlbench.results.records import Verdict, from_json

HERE = Path(__file__).parent


def expected_in(source: str) -> dict[str, tuple[list[str], str]]:
    """Read without running the file, which would import its framework."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "EXPECTED":
            return dict(ast.literal_eval(node.value))
    raise SystemExit("The file of cases has no EXPECTED.")


def run_gate(source: str, folder: Path, options: list[str]) -> dict[str, Verdict]:
    file, out = folder / "test_causes.py", folder / "out.json"
    file.write_text(source)
    git = ["git", "-c", "user.name=experiment", "-c", "user.email=experiment@localhost"]
    for step in (["init", "-q"], ["add", file.name], ["commit", "-qm", "Baseline"]):
        subprocess.run([*git, *step], cwd=folder, check=True)
    file.write_text(source.replace("\nCHANGED = False", "\nCHANGED = True"))
    command = [sys.executable, "-m", "pytest", "-q", "--dl-against=HEAD", f"--benchmark-json={out}"]
    done = subprocess.run([*command, *options], cwd=folder, capture_output=True, text=True)
    if done.returncode != 1:
        raise SystemExit(done.stdout + done.stderr)
    verdicts = {}
    for entry in json.loads(out.read_text())["benchmarks"]:
        name = entry["name"].partition("[")[0].removeprefix("test_")
        verdicts[name] = from_json(Verdict, entry["extra_info"]["dlbench"]["verdict"])
    return verdicts


def is_named_first(verdict: Verdict | None, kinds: list[str], words: str) -> bool:
    if verdict is None or verdict.explanation is None or not verdict.explanation.causes:
        return False
    first = verdict.explanation.causes[0]
    return first.kind in kinds and words in first.text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = sorted(file.stem.removeprefix("causes_") for file in HERE.glob("causes_*.py"))
    parser.add_argument("--framework", choices=known, default="torch")
    parser.add_argument("--only", nargs="+", help="the cases to run")
    options = parser.parse_args()
    source = (HERE / f"causes_{options.framework}.py").read_text()
    expected = expected_in(source)
    names = options.only or list(expected)
    if unknown := set(names) - set(expected):
        parser.error(f"there is no case {min(unknown)}. Choose from {', '.join(expected)}")
    with tempfile.TemporaryDirectory() as folder:
        selection = " or ".join(f"test_{name}" for name in names)
        verdicts = run_gate(source, Path(folder), ["-k", selection])
    named = 0
    for name in names:
        verdict = verdicts.get(name)
        is_right = is_named_first(verdict, *expected[name])
        named += is_right
        outcome = verdict.outcome if verdict else "not timed"
        print(f"\n{name}: {outcome}, {'named first' if is_right else 'MISSED'}")
        if verdict and verdict.explanation:
            print("\n".join(causes.for_failure(verdict.explanation)))
    print(f"\n{named} of {len(names)} causes were named first.")


if __name__ == "__main__":
    main()
