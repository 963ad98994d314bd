"""dlbench's PyTorch as a tool for the original runner. The file's name chooses the framework."""

import sys
from pathlib import Path

from pytest_dlbench.cli import main

sys.exit(main(["tool", Path(__file__).stem.removesuffix("bm"), *sys.argv[1:]]))
