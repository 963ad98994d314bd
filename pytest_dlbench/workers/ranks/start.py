"""Starts the processes of a crew: here, through mpiexec, or on other hosts."""

import json
import os
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from pytest_dlbench.workers.channel import SETUP_VARIABLE, Channel, Message
from pytest_dlbench.workers.process import WorkerDied, excerpt
from pytest_dlbench.workers.process_tree import ProcessTree
from pytest_dlbench.workers.ranks.layout import HERE, RankLayout, mpiexec
from pytest_dlbench.workers.ranks.network import PrivateNetwork
from pytest_dlbench.workers.revisions.sides import CodeVersion

# What another host is told of this one's environment.
_PASSED_ON = ("PYTHONPATH", "PYTHONHASHSEED", "NCCL_", "GLOO_", "TF_", "OMP_NUM", "DLBENCH_")
# Open MPI would refuse more ranks than cores, or a container's root.
_MPI_ENVIRONMENT = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


class Processes:
    """Attributes:
    channels, logs: By rank.
    """

    def __init__(
        self,
        rank_layout: RankLayout,
        side: CodeVersion,
        program: str,
        folder: Path,
        setup: Message,
        environment: Mapping[str, str],
        shell: Sequence[str],
    ) -> None:
        self._family, self._stack, self._folder = ProcessTree(), ExitStack(), folder
        self._started: list[subprocess.Popen[bytes]] = []
        self._listener: socket.socket | None = None
        self.channels: dict[int, Channel] = {}
        self.logs: dict[int, Path] = {}
        self._size = rank_layout.ranks
        # Not under the run's own folder, since a socket's path has to be short.
        self._scratch = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="dl")))
        self._environment = {**environment, **side.environment, **self._family.environment}
        try:
            self._start(rank_layout, [side.python, "-c", program], setup, shell)
        except OSError as error:
            self.end()
            raise WorkerDied(f"its ranks cannot be started: {error}.") from None

    def _start(
        self, rank_layout: RankLayout, command: list[str], setup: Message, shell: Sequence[str]
    ) -> None:
        prefix: list[str] = []
        if rank_layout.private:
            network = PrivateNetwork(self._environment)
            self._stack.callback(network.close)
            prefix = network.prefix
        setup = {**setup, "ranks": rank_layout.ranks, "scratch": str(self._scratch)}
        if rank_layout.over_mpi:
            self._listener = self._stack.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(path := str(self._scratch / "socket"))
            self._listener.listen(rank_layout.ranks)
            launcher = [str(mpiexec(command[0])), "-n", str(rank_layout.ranks)]
            own = {SETUP_VARIABLE: json.dumps({**setup, "socket": path}), **_MPI_ENVIRONMENT}
            own |= {"HYDRA_IFACE": "lo"} if rank_layout.private else {}
            log = self._spawn([*prefix, *launcher, *command], own, subprocess.DEVNULL, None)
            self.logs = dict.fromkeys(range(rank_layout.ranks), log)
            return
        for rank, host in enumerate(rank_layout.hosts or HERE[:1] * rank_layout.ranks):
            own = {SETUP_VARIABLE: json.dumps({**setup, "rank": rank, "remote": host not in HERE})}
            line = (
                [*prefix, *command] if host in HERE else [*shell, host, self._remote(command, own)]
            )
            ours, theirs = socket.socketpair()
            self.channels[rank] = Channel.of(ours)
            with theirs:
                self.logs[rank] = self._spawn(line, own, theirs.fileno(), theirs.fileno())

    def _remote(self, command: Sequence[str], own: Mapping[str, str]) -> str:
        passed = {k: v for k, v in self._environment.items() if k.startswith(_PASSED_ON)}
        variables = [f"{name}={value}" for name, value in {**passed, **own}.items()]
        started = shlex.join(["env", *variables, *command])
        return f"cd {shlex.quote(str(self._folder))} && exec {started}"

    def _spawn(
        self, command: Sequence[str], own: Mapping[str, str], stdin: int, stdout: Any
    ) -> Path:
        log = self._scratch / f"output{len(self._started)}"
        with log.open("wb") as file:
            process = subprocess.Popen(
                command,
                cwd=self._folder,
                env={**self._environment, **own},
                stdin=stdin,
                stdout=stdout or file,
                stderr=file,
                start_new_session=True,
            )
        self._started.append(process)
        return log

    def connect(self, seconds: float) -> None:
        """Ranks that mpiexec started call back, and say who they are."""
        deadline = time.monotonic() + seconds
        while self._listener and len(self.channels) < self._size:
            if self._started[0].poll() is not None or time.monotonic() > deadline:
                raise WorkerDied(f"mpiexec did not start its ranks.\n{self.output(0)}")
            self._listener.settimeout(0.25)
            with suppress(TimeoutError, EOFError):
                channel = Channel.of(self._listener.accept()[0])
                self.channels[channel.receive()["rank"]] = channel

    def status(self, rank: int, seconds: float) -> int | None:
        """None if it is running, or if it is mpiexec's child and not ours."""
        with suppress(subprocess.TimeoutExpired):
            return None if self._listener else self._started[rank].wait(seconds)
        return None

    def exited(self) -> list[int]:
        """A child of a dead rank can hold its channel open."""
        polled = () if self._listener else enumerate(p.poll() for p in self._started)
        return [rank for rank, status in polled if status is not None]

    def send_signal(self, rank: int, number: int) -> None:
        if not self._listener:
            self._started[rank].send_signal(number)

    def output(self, rank: int) -> str:
        return excerpt(self.logs[rank].read_text(errors="replace").strip().splitlines())

    def end(self, patience: float = 0.0) -> None:
        deadline = time.monotonic() + patience
        for process in self._started:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
        for channel in self.channels.values():
            channel.close()  # A rank on another host ends itself on that.
        self.channels = {}
        self._family.kill()
        for process in self._started:
            with suppress(ProcessLookupError, PermissionError):
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._stack.close()
