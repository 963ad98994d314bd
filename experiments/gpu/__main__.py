"""Tries dlbench on a real GPU, in parts of at most eight minutes each.

It runs from a checkout, with no network and no install. Each finding is added to --out as it comes,
and the exit status is 1 if any part fails.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from experiments.gpu import bare_checkout
from experiments.gpu.bare_checkout import ROOT
from experiments.gpu.parts import PARTS, Part
from pytest_dlbench.devices import driver

_PART_SECONDS = 480
# After Ctrl-C, pytest has this long to end its workers and print its summary.
_GRACE_SECONDS = 10
_NOT_RUN = "not run"
_QUICK = ("--rehearsal", "--dl-size=quick", "--dl-max-time=0.005", "--dl-seed=1")


def _where_to_run(part: Part, is_rehearsal: bool) -> tuple[list[str], dict[str, str]]:
    """Options and variables."""
    if not is_rehearsal:
        return ["--dl-device=cuda0"], {}
    options = [*_QUICK, *part.in_rehearsal]
    if part.rehearsed_on == "cpu":
        return [*options, "--dl-device=cpu"], {"TRITON_INTERPRET": "1"}
    return [*options, "--dl-device=cuda0"], {"PYTEST_PLUGINS": "tests.simulated_gpu.plugin"}


def _run(name: str, options: argparse.Namespace, environment: dict[str, str], folder: str) -> str:
    """Returns how the part ended."""
    part = PARTS[name]
    if not options.rehearse and len(driver.uuids()) < part.gpus:
        return f"{_NOT_RUN}: it needs {part.gpus} GPUs"
    where, variables = _where_to_run(part, options.rehearse)
    command = [
        *(sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"),
        *("-c", str(ROOT / "benches/run.ini"), f"--rootdir={ROOT}", f"--confcutdir={ROOT}/benches"),
        *("-p", "experiments.gpu.findings", f"--findings={options.out}", f"--part={name}"),
        *(str(ROOT / file) for file in part.files),
        *part.options,
        *where,
        *(("-k", options.k) if options.k else ()),
    ]
    environment = environment | variables
    with subprocess.Popen(command, cwd=folder, env=environment) as pytest:
        try:
            status = pytest.wait(max(options.seconds - _GRACE_SECONDS, 0))
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            _end(pytest)
    return "passed" if status == 0 else f"failed with status {status}"


def _end(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    process.kill()  # Its workers end with it.


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m experiments.gpu",
        description=__doc__,
        epilog="\n".join(f"  {name:12} {part.about}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    option = parser.add_argument
    option("parts", nargs="*", metavar="PART", help="default: all, in the order below")
    option("--out", type=Path, default=Path("gpu.jsonl"), help="default: gpu.jsonl")
    option("--seconds", type=float, default=_PART_SECONDS, help="the limit for each part")
    option("-k", help="only these tests, as for pytest")
    option("--wheels", type=Path, help="a folder with wheels of packages that are not installed")
    option("--rehearse", action="store_true", help="run small, on the CPU or a simulated device")
    options = parser.parse_args()
    for name in options.parts:
        if name not in PARTS:
            parser.error(f"there is no part {name!r}. Choose from: {', '.join(PARTS)}")
    options.out = options.out.resolve()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    return options


def _has_gpu() -> bool:
    with suppress(driver.Unavailable):
        return bool(driver.uuids())
    return False


def main() -> int:
    options = _parse()
    if not (options.rehearse or _has_gpu()):
        sys.exit(f"Nothing was run: {driver.why_no_gpu()}. --rehearse needs no GPU.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    endings = {}
    with tempfile.TemporaryDirectory() as site, tempfile.TemporaryDirectory() as folder:
        wheels = sorted(options.wheels.glob("*.whl")) if options.wheels else []
        environment = bare_checkout.environment(Path(site), wheels)
        if missing := " ".join(bare_checkout.missing_packages(Path(site))):
            sys.exit(
                f"Nothing was run, for want of: {missing}. On a machine with a network, run "
                f"`pip download --no-deps -d wheels {missing}`, and pass --wheels wheels here."
            )
        sys.path.append(site)  # pytest itself may have come as a wheel.
        from experiments.gpu.findings import write

        for name in options.parts or PARTS:
            print(f"\n=== {name}: {PARTS[name].about}", flush=True)
            started = time.monotonic()
            endings[name] = _run(name, options, environment, folder)
            seconds = round(time.monotonic() - started)
            ending = {"outcome": endings[name], "seconds": seconds, "rehearsal": options.rehearse}
            write(options.out, {"part": name, **ending})
    print("", *(f"{name}: {ending}" for name, ending in endings.items()), sep="\n")
    return int(not all(ending.startswith(("passed", _NOT_RUN)) for ending in endings.values()))


if __name__ == "__main__":
    sys.exit(main())
