"""The real pynvml against a stand-in library. It proves the logic, and no figure."""

import ctypes
import json
import math
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import pynvml
import pytest

from pytest_dlbench.cli.doctor import diagnoses, probes
from pytest_dlbench.devices import driver, nvml, own_processes
from pytest_dlbench.devices.monitor import Monitor
from pytest_dlbench.legacy import summary
from pytest_dlbench.settings import TimingSettings
from pytest_dlbench.timing.endurance import Endurance
from pytest_dlbench.timing.engine import Engine, Workload

SOURCE = Path(__file__).with_name("stand_in") / "nvidia.c"
CALLS = re.findall(r"^int (nvml\w+)", SOURCE.read_text(), re.MULTILINE)
# torch on the CPU, under the name of a GPU.
PRETEND = """
from dataclasses import replace
from pytest_dlbench import frameworks

@pytest.fixture(autouse=True)
def pretend(monkeypatch, dl_device):
    from pytest_dlbench.frameworks.host_timer import HostTimer
    from pytest_dlbench.frameworks.torch import tensors

    adapter = frameworks.load("torch")
    monkeypatch.setattr(tensors, "native_device", lambda _: torch.device("cpu"))
    for name, value in {
        "describe": lambda tensor: replace(tensors.describe(tensor), device=dl_device),
        "device_name": lambda _: "Pretend",
        "device_memory": lambda *_: 0,
        "timer": lambda _: HostTimer(),
        "kernel_timer": lambda *_: HostTimer(),
    }.items():
        monkeypatch.setattr(adapter, name, value)
    monkeypatch.setattr("pytest_dlbench.benchmark.roofline._SIZES_ON_GPU", (2**12,))
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("nvidia") / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, SOURCE], check=True)
    path.with_name("libcuda.so.1").symlink_to(path)
    return path


@pytest.fixture
def machine(library, monkeypatch):
    """Sets the stand-in's environment, as if for a new process."""

    def forget():
        driver._uuids.cache_clear()
        nvml._failure_to_start.cache_clear()

    def machine(**environment):
        forget()
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))

    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(driver, "_LIBRARY", str(library))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    forget()
    yield machine
    forget()


def test_readings_have_their_units(machine):
    machine(PROCESSES=3, REASONS=0x1 | 0x4)
    assert asdict(Monitor("cuda0").record()) == {
        "uuid": "GPU-22222222-2222-2222-2222-222222222222",
        "utilization": 0.9,
        "memory_utilization": 0.4,
        "memory_used": 5 * 2**30,
        "clock": 1.98e9,
        "memory_clock": 5e9,
        "usual_clock": 1.98e9,
        "temperature": 61,
        "power": 350,
        "power_limit": 700,
        "throttle_reasons": ["power cap"],
        "other_processes": 2,
        "missing": {},
    }


@pytest.mark.parametrize(
    ("visible", "limits"),
    [
        (None, [700, 70]),
        ("1,0", [70, 700]),
        ("1", [70, None]),
        ("GPU-11111111,GPU-2222", [70, 700]),
        ("", [None, None]),
    ],
)
def test_a_card_is_found_by_its_uuid(machine, visible, limits):
    machine(**{} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    records = [Monitor(device).record() for device in ("cuda0", "cuda1")]
    assert [record.power_limit for record in records] == limits
    assert ["power" in record.missing for record in records] == [limit is None for limit in limits]


def test_a_mig_slice_has_its_own_memory_and_its_cards_clocks(machine):
    machine(CUDA_VISIBLE_DEVICES="MIG-33333333")
    monitor = Monitor("cuda0")
    found = monitor.record()
    assert (found.memory_used, found.clock, found.utilization) == (2**28, 1.98e9, None)
    assert "Not Supported" in found.missing["utilization"]
    assert monitor.read("energy") is None


class Device:
    """A call takes 3 ms, or 6 while the card is throttled. Setting one up takes `setup` ms."""

    name = "fake"

    def __init__(self, monkeypatch, hot=lambda now: False, setup=0):
        self.now, self._set, self._hot, self._setup = 0, monkeypatch.setenv, hot, setup
        self.workload = Workload(self._batch)
        self.pauses = []

    @contextmanager
    def _batch(self, calls):
        def run():
            hot = self._hot(self.now)
            self.now += calls * (6 if hot else 3)
            self._set("NOW", str(self.now))
            self._set("CLOCK", "1000" if hot else "1700")
            self._set("REASONS", str(0x20 if hot else 0x4))

        self.now += self._setup * calls
        yield run

    def clock(self):
        return self.now / 1000

    def sleep(self, seconds):
        self.pauses.append(seconds)
        self.now += math.ceil(1000 * seconds)

    def __call__(self, run):
        start = self.now
        run()
        return (self.now - start) / 1000

    def measure(self):
        monitor = Monitor("cuda0", self.clock)
        hooks = {
            "progress": monitor.with_readings(lambda _: None),
            "is_throttled": monitor.is_throttled,
        }
        clocks = {"clock": self.clock, "sleep": self.sleep}
        engine = Engine(self, TimingSettings(), watch=lambda: None, **clocks, **hooks)
        return engine.measure([self.workload])[0], monitor.record()

    def endurance(self):
        return Endurance(self.workload, self, 0.003, lambda _: None, self.clock)


@pytest.mark.parametrize("call", CALLS)
def test_a_call_that_fails_costs_only_its_own_readings(machine, monkeypatch, call):
    machine(FAILS=call)
    measurement, found = Device(monkeypatch).measure()
    assert set(measurement.samples) == {0.003}
    nulls = {name for name, value in asdict(found).items() if value is None}
    assert nulls == set(found.missing)
    assert len(nulls) == 12 if call.endswith(("Flags", "ByUUID")) else len(nulls - {"power"}) <= 2
    assert list(diagnoses.gpus())


def test_throttled_samples_are_dropped_and_a_trimmed_boost_is_not(machine, monkeypatch):
    measurement, found = Device(monkeypatch, hot=lambda now: now % 100 > 30).measure()
    assert (set(measurement.samples), measurement.slowed) == ({0.003}, False)
    assert measurement.throttled > 5
    assert "power cap" in found.throttle_reasons or "thermal" in found.throttle_reasons


def test_a_throttled_card_is_given_longer_and_longer_pauses(machine, monkeypatch):
    device = Device(monkeypatch, hot=lambda now: now < 1400)
    measurement, _ = device.measure()
    assert device.pauses[:5] == [0.05, 0.1, 0.2, 0.4, 0.5]
    assert (set(measurement.samples), measurement.throttled) == ({0.003}, len(device.pauses))


@pytest.mark.parametrize(("seconds", "power"), [(0.9, None), (1.1, 350)])
def test_power_is_read_only_once_its_average_has_left_the_check_behind(machine, seconds, power):
    now = [0.0]
    monitor = Monitor("cuda0", lambda: now[0])
    progress = monitor.with_readings(lambda _: None)
    for now[0] in (0.0, seconds):
        progress("timing")
    found = monitor.record()
    assert (found.power, "power" in found.missing) == (power, power is None)


def test_a_function_that_the_bindings_lack_costs_only_its_own_reading(machine, monkeypatch):
    monkeypatch.delattr(pynvml, "nvmlDeviceGetEnforcedPowerLimit")
    assert list(Monitor("cuda0").record().missing) == ["power_limit"]


def test_no_reading_needs_a_function_that_cuda_14_drops(machine, monkeypatch):
    for name in ("Temperature", "DefaultApplicationsClock", "CurrentClocksThrottleReasons"):
        monkeypatch.delattr(pynvml, f"nvmlDeviceGet{name}")
    found = Monitor("cuda0").record()
    assert (found.temperature, found.usual_clock, found.missing) == (61, 1.98e9, {})


def test_the_processes_of_this_run_are_no_intruders(monkeypatch):
    outsider, parent = 1, os.getppid()
    with subprocess.Popen(["sleep", "60"]) as worker:
        listed = [outsider, parent, os.getpid(), worker.pid]
        alone = own_processes.count_others(listed)
        monkeypatch.setenv(own_processes.PARENT_VARIABLE, str(parent))
        as_worker = own_processes.count_others(listed)
        worker.kill()
    assert (alone, as_worker) == (2, 1)


def test_a_worker_in_a_container_does_not_guess_who_else_is_on_the_card(machine):
    machine(PROCESSES=2, **{own_processes.PARENT_VARIABLE: os.getppid()})
    found = Monitor("cuda0").record()
    assert found.other_processes is None
    assert "container" in found.missing["other_processes"]


def test_a_card_that_stays_throttled_gives_a_marked_time(machine, monkeypatch):
    measurement, found = Device(monkeypatch, hot=lambda now: True).measure()
    assert (set(measurement.samples), measurement.slowed) == ({0.006}, True)
    assert found.throttle_reasons == ["thermal"]


@pytest.mark.parametrize(
    ("tick", "setup", "expected"),
    [(100, 0, 1.05), (1500, 0, 1.05), (10_000, 0, "ticked only 3 times"), (100, 3, "only 50%")],
)
def test_energy_is_taken_from_tick_to_tick(machine, monkeypatch, tick, setup, expected):
    machine(TICK=tick)
    monitor = Monitor("cuda0")
    found = Device(monkeypatch, setup=setup).endurance().energy(lambda: monitor.read("energy"))
    assert (
        expected in found
        if isinstance(expected, str)
        else found == pytest.approx(expected, rel=0.01)
    )


def test_a_counter_that_is_slow_to_read_is_read_seldom(machine, monkeypatch):
    monitor, device = Monitor("cuda0"), Device(monkeypatch)

    def counter():
        device.now += 5
        return monitor.read("energy")

    assert device.endurance().energy(counter) == pytest.approx(1.05, rel=0.08)


def test_a_sustained_run_shows_a_card_that_heats_up(monkeypatch):
    assert Device(monkeypatch, hot=lambda now: now > 6000).endurance().sustain(
        10
    ).slowdown == pytest.approx(1)
    assert Device(monkeypatch).endurance().sustain(10).slowdown == pytest.approx(0)


@pytest.fixture
def gpus(project, machine, monkeypatch):
    from pytest_dlbench import frameworks

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(frameworks.load("torch"), "devices", lambda: ["cpu", "cuda0", "cuda1"])
    monkeypatch.setattr(frameworks.load("torch"), "lacks", lambda *_: None)
    return project


def test_each_gpu_has_its_own_readings_and_modes_are_never_compared(gpus):
    source = PRETEND + (
        '@pytest.mark.dlbench(phases="forward", devices="cuda")\n'
        "def test_it(dlbench):\n    dlbench(torch.sin, X, bytes=1024)"
    )
    gpus.run(source).assert_outcomes(passed=2)
    first, second = gpus.results.values()
    assert [r["timing"]["telemetry"]["power_limit"] for r in (first, second)] == [700, 70]
    assert (first["identity"]["cache"], first["versions"]["driver"]) == ("cold", "555.5")
    assert first["timing"]["measurements"][0]["calls_per_sample"] == 1
    assert first["timing"]["host"] > 0
    gpus.run(None, "--dl-cache=warm").assert_outcomes(passed=2)
    files = sorted(gpus.path.glob(".benchmarks/dlbench/*.json"))
    compared = gpus.pytester.run(sys.executable, "-m", "pytest_dlbench", "compare", *files)
    compared.stdout.fnmatch_lines(["*cache changed from cold to warm*"])


def test_a_training_runs_readings_fill_the_sweeps_columns(gpus):
    from pytest_dlbench.results.records import Result, from_json

    source = PRETEND + (
        "from pytest_dlbench import datasets\n"
        '@pytest.mark.dlbench(phases="train", devices="cuda1")\n'
        "def test_it(dlbench):\n"
        "    dlbench.fit(torch.nn.Linear(4, 3), datasets.synthetic(64, shape=[4]))"
    )
    gpus.run(source).assert_outcomes(passed=1)
    [result] = gpus.results.values()
    cells = summary._measured(from_json(Result, result), 1)
    columns = "gpu_utilization", "mem_utilization", "max_memory_usage"
    assert [cells[column] for column in columns] == [90, 40, 1024]
    assert result["identity"]["cache"] == "warm"


def test_the_doctor_names_a_framework_that_cannot_see_the_cards(machine, monkeypatch):
    machine(REASONS=0x40, CUDA_VISIBLE_DEVICES="1")
    said = [(found.subject, found.text[:14], found.is_problem) for found in diagnoses.gpus()]
    assert said[1:3] == [("cuda0", "Stand-in Small", False), ("cuda0", "is throttled n", True)]
    assert said[3] == ("not in use", "Stand-in Large", False)
    answer = probes.FrameworkProbe(devices={"cpu": probes.DeviceProbe("a CPU")})
    monkeypatch.setattr(diagnoses, "probe_framework", lambda *_: answer)
    blind = next(found for found in diagnoses.each_framework() if found.is_problem)
    assert (blind.subject, blind.text) == ("torch", "sees 0 of the driver's 1 GPUs")


def test_the_libraries_are_found_by_their_names(library):
    program = (
        "from pytest_dlbench.devices.monitor import Monitor as M; print(M('cuda0').record().power)"
    )
    environment = os.environ | {"LD_LIBRARY_PATH": str(library.parent), "CUDA_VISIBLE_DEVICES": "1"}
    assert (
        json.loads(subprocess.check_output([sys.executable, "-c", program], env=environment)) == 35
    )
