"""Finds an external tool, runs it, and takes its word where that can be true."""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from pytest_dlbench.devices.cpu import cpu_name
from pytest_dlbench.errors import DlbenchError, NotInstalled
from pytest_dlbench.legacy import plausibility, protocol
from pytest_dlbench.legacy.rows import NATIVE_TOOLS, SweepJob
from pytest_dlbench.results import disk
from pytest_dlbench.results.records import Conditions, Identity, Reported, Result
from pytest_dlbench.settings import usable_cores
from pytest_dlbench.workers.process_tree import ProcessTree

TIME_LIMIT = 3600.0
# How much of a tool's output is searched for its line, and how much it may write at all.
_TAIL, _LARGEST_LOG = 2**20, 10**9
_PROMPT = "dlbench started: "


def find(name: str, folders: Sequence[Path]) -> Path:
    """The script <name>bm.py, in one of these folders or in a folder inside one."""
    for folder in folders:
        for script in (*folder.glob("*/*bm.py"), *folder.glob("*bm.py")):
            if script.name.lower() == f"{name}bm.py":
                return script.resolve()
    hint = ""
    if name == "torch":
        hint = " In a .config, torch is Torch7, and PyTorch is pytorch."
    elif close := get_close_matches(name, NATIVE_TOOLS, n=1, cutoff=0.8):
        hint = f" Did you mean {close[0]}?"
    raise NotInstalled(
        f"{name} is not installed: there is no {name}bm.py in {folders[0]}. "
        f"Give its folder with --tools.{hint}"
    )


@dataclass(frozen=True)
class Tool:
    """An external tool: a script that trains, and prints how long that took."""

    script: Path
    python: str = sys.executable
    time_limit: float = TIME_LIMIT

    @property
    def name(self) -> str:
        return self.script.stem.removesuffix("bm").lower()

    def run(self, job: SweepJob, log: Path) -> Result:
        """Its output goes to `log`, and a log of its own is moved beside that."""
        with disk.writing(log, "-log_dir"):
            status, elapsed = self.start(job, log)
        try:
            line = self._result_line(status, log)
            plausibility.require(line, job, elapsed)
        except ValueError as error:
            raise DlbenchError(f"{self.name} gave no time: {error}. Its log is {log}") from None
        device = "cpu" if job.on_cpu else "+".join(f"cuda{index}" for index in job.devices)
        inputs = {"batch": str(job.batch)}
        identity = Identity(self.name, device, "unknown", "train", inputs, {}, model=job.network)
        conditions = Conditions(cpu_name(), job.threads or usable_cores(), "the tool's", "system")
        reported = Reported(
            line.seconds, line.seconds_per_batch, line.epochs, elapsed, conditions, str(log)
        )
        return Result(identity, {}, check=None, timing=None, reported=reported)

    def _result_line(self, status: int | None, log: Path) -> protocol.ResultLine:
        """Raises `ValueError` if the tool failed, or printed none."""
        if status is None:
            raise ValueError(f"it did not end in {self.time_limit:g} s (--time-limit)")
        output = self.output(log)
        if status:
            last = protocol.last_line(output)
            raise ValueError(f"it exited with status {status}. {last[:200]}".strip(". "))
        return protocol.find(output)

    def start(self, job: SweepJob, log: Path) -> tuple[int | None, float]:
        """Runs it. Returns its exit status, or None if it was stopped, and its seconds."""
        processes = ProcessTree()
        # Tools put their own folder before this name, so it cannot be a path.
        own_log = f"{self.name}-{job.network}-{secrets.token_hex(4)}.log"
        command = [self.python, self.script.name, *protocol.flags(job, own_log, usable_cores())]
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("xb", buffering=0) as out:
            out.write(f"{_PROMPT}{shlex.join(command)}\n".encode())
            start = time.monotonic()
            try:
                process = subprocess.Popen(
                    command,
                    cwd=self.script.parent,
                    env={**os.environ, **processes.environment, "PYTHONUNBUFFERED": "1"},
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=out,
                )
            except OSError as error:
                raise DlbenchError(f"{self.python} cannot be started: {error.strerror}.") from None
        try:
            while process.returncode is None and time.monotonic() - start < self.time_limit:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(min(0.5, self.time_limit))
                if log.stat().st_size > _LARGEST_LOG:
                    raise DlbenchError(f"{self.name} was stopped: it wrote over 1 GB to {log}")
            return process.returncode, time.monotonic() - start
        finally:
            processes.kill()
            process.kill()
            process.wait()
            if (left := self.script.parent / own_log).is_file():
                shutil.move(left, log.with_suffix(".own.log"))

    @staticmethod
    def output(log: Path) -> list[str]:
        """The last lines that the tool printed."""
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - _TAIL, 0))
            lines = file.read().decode(errors="replace").splitlines()
        return [line for line in lines if not line.startswith(_PROMPT)]
