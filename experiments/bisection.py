"""A 15% slowdown among 16 commits: `python -m experiments.bisection [COMMIT]`."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TEST = """
import pytest
from kernel import product
from pytest_dlbench import Dim, Input

@pytest.mark.dlbench(phases="forward")
def test_product(dlbench):
    dlbench(product, Input(Dim("rows", 128), 128), Input(128, 128))
"""
KERNEL = """# commit {number}
def product(a, b):
    for _ in range({products}):
        c = a @ b
    return c
"""


def main(folder: Path, planted: int) -> None:
    def git(*arguments: str) -> None:
        author = "-c", "user.name=dlbench", "-c", "user.email=dlbench@localhost"
        subprocess.run(["git", *author, *arguments], cwd=folder, check=True, capture_output=True)

    git("init")
    (folder / "test_kernel.py").write_text(TEST)
    for number in range(17):
        (folder / "kernel.py").write_text(
            KERNEL.format(number=number, products=23 if number >= planted else 20)
        )
        git("add", ".")
        git("commit", "-m", f"Commit {number}")
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "pytest_dlbench", "bisect", "HEAD~16", "HEAD", "-k", "product"],
        cwd=folder,
        check=False,
    )
    print(f"It was planted in commit {planted}. That took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else random.randint(1, 16))
