"""What a sweep file asks for, whichever format it has."""

from dataclasses import dataclass, field
from pathlib import Path

from pytest_dlbench import zoo
from pytest_dlbench.errors import unknown

# The device id that stands for the CPU.
CPU = -1
# The tools that one of dlbench's own frameworks stands in for.
NATIVE_TOOLS = {"pytorch": "torch", "tensorflow": "tensorflow", "jax": "jax"}
_ZOO_NAMES = {"alexnet": "alexnet_cifar", "resnet": "resnet56"}


@dataclass(frozen=True)
class SweepJob:
    """The training that a row asks for, as the tool protocol's flags describe it.

    Attributes:
        kind: "fc", "cnn" or "rnn".
        devices: The ids on one host.
        threads: 0 for all the cores.
        batch: The samples for each device.
        epoch_size: The samples in an epoch, or -1 for the whole data set.
        devices_on_all_hosts: Their number, where the file gives it.
    """

    kind: str
    network: str
    devices: tuple[int, ...]
    threads: int
    batch: int
    epochs: int
    epoch_size: int
    learning_rate: float
    host_file: Path | None = None
    devices_on_all_hosts: int | None = None

    @property
    def device_count(self) -> int:
        return self.devices_on_all_hosts or len(self.devices)

    @property
    def on_cpu(self) -> bool:
        return self.devices[0] == CPU

    @property
    def model(self) -> str:
        """Its name in the zoo."""
        self.require_known_network()
        return _ZOO_NAMES.get(self.network.lower(), self.network.lower())

    def require_known_network(self) -> None:
        """An external tool may know others, so this is only for dlbench's own frameworks."""
        known = [*_ZOO_NAMES, *zoo.MODELS]
        if self.network.lower() not in known:
            raise unknown("network", self.network, known)


@dataclass(frozen=True)
class Row:
    """One job for one tool.

    Attributes:
        line: Where it stands in the file.
        framework: The adapter that runs it, or None for an external tool.
        synthetic: Whether it trains on synthetic data. None where the file does not say.
    """

    line: int
    tool: str
    framework: str | None
    job: SweepJob
    synthetic: bool | None


@dataclass(frozen=True)
class Sweep:
    """The contents of a sweep file.

    Attributes:
        disabled: How many rows were switched off.
        labels: What the file says of its machine. That is recorded, and not believed.
    """

    rows: list[Row]
    disabled: int = 0
    labels: dict[str, str] = field(default_factory=dict)
