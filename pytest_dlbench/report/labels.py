"""How every kind of report names benchmarks, and in what order it lists them."""

from collections import Counter
from collections.abc import Collection

from pytest_dlbench.results.records import Identity, Result, Timing
from pytest_dlbench.settings import PHASES


def joined(separator: str, *parts: str | None) -> str:
    """The parts that are neither None nor empty."""
    return separator.join(part for part in parts if part)


def without_file(test_id: str) -> str:
    return test_id.partition("::")[2] or test_id


def without_parameters(test_id: str) -> str:
    return test_id.partition("[")[0]


def shortened(test_ids: Collection[str]) -> dict[str, str]:
    """Each id without its file's name, unless that is what tells two of them apart."""
    counts = Counter(map(without_file, test_ids))
    return {
        test_id: without_file(test_id) if counts[without_file(test_id)] == 1 else test_id
        for test_id in test_ids
    }


def framework_and_mode(identity: Identity) -> str:
    return joined(" ", identity.framework, identity.mode)


def cache_state(identity: Identity) -> str | None:
    if identity.cache is None:
        return None
    return "graph replay" if identity.cache == "graph" else f"{identity.cache} cache"


def is_model(result: Result) -> bool:
    return bool(result.parameters and result.identity.model and result.identity.mode)


def main_rate(result: Result, timing: Timing) -> tuple[float, str] | None:
    """The rate to show where there is room for one, and its unit."""
    if timing.items_per_second and (result.decoding or is_model(result)):
        return timing.items_per_second, "tokens/s" if result.decoding else "samples/s"
    rates = {
        "FLOP/s": timing.flops_per_second,
        "B/s": timing.bytes_per_second,
        "items/s": timing.items_per_second,
    }
    return next(((rate, unit) for unit, rate in rates.items() if rate), None)


def phase_order(identity: Identity) -> int:
    return PHASES.index(identity.phase)


def precision_order(identity: Identity) -> tuple[bool, str]:
    """fp32 and tf32 come first."""
    return not identity.precision.endswith("32"), identity.precision
