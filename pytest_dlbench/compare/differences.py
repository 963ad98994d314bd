"""What differs between two results of a test, sorted by whose doing it is."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace

from pytest_dlbench.results.records import PLAIN_BENCHMARK, BenchmarkTime, Identity


def in_hardware(old: BenchmarkTime, new: BenchmarkTime) -> str | None:
    """The first way in which the machines differ."""
    if old.result and new.result:
        fields = ["device_name", "hosts"]
        return _first(_conditions(old, fields), _conditions(new, fields))
    known = old.hardware and new.hardware
    return _first({"CPU": old.hardware}, {"CPU": new.hardware}) if known else None


def in_settings(old: BenchmarkTime, new: BenchmarkTime) -> str | None:
    """The first way in which two runs were told to measure differently."""
    if not (old.result and new.result):
        ours = old.result or new.result
        is_plain = ours is None or ours.identity.framework == PLAIN_BENCHMARK
        return None if is_plain else "only one of the two was timed by dlbench"
    fields = ["allocator"]
    offered = old.result.offered_threads, new.result.offered_threads
    if None not in offered and offered[0] != offered[1]:
        fields.append("threads")
    return _first(_conditions(old, fields), _conditions(new, fields))


def in_benchmark(
    old: BenchmarkTime, new: BenchmarkTime, same_test_file: bool = False
) -> str | None:
    """The first way in which the work that the test asks for differs.

    If both ran the same test file, the code under test chose what its own objects hold, and how
    the tensors that it prepared are laid out.
    """
    if not (old.result and new.result):
        return None
    identities = [old.result.identity, new.result.identity]
    if any(identity.arguments is None for identity in identities):
        identities = [replace(identity, arguments=None) for identity in identities]
    if same_test_file and _work(identities[0]) == _work(identities[1]):
        return None
    before, after = (asdict(replace(identity, outputs={})) for identity in identities)
    sizes = [[text.partition("[")[2] for text in one.outputs.values()] for one in identities]
    if old.result.parameters != new.result.parameters and sizes[0] != sizes[1]:
        # The width of a layer is one of the test's shapes, and only shows in these two.
        before["parameters"], after["parameters"] = old.result.parameters, new.result.parameters
    return _first(before, after)


def chosen_by_code(old: BenchmarkTime, new: BenchmarkTime) -> list[str]:
    """What a reader should be told of two results that are compared all the same."""
    if not (old.result and new.result):
        return []
    fields = ["threads", "timer", "allocator"]
    before, after = (
        {"outputs": result.identity.outputs} | _conditions(BenchmarkTime.of(result), fields)
        for result in (old.result, new.result)
    )
    if old.result.parameters != new.result.parameters:
        before["parameters"], after["parameters"] = old.result.parameters, new.result.parameters
    given = in_benchmark(
        replace(old, result=replace(old.result, parameters=new.result.parameters)), new
    )
    return _changes(before, after) + ([given] if given else [])


def _work(identity: Identity) -> Identity:
    """With each tensor as its number of elements, and without the attributes of objects."""
    inputs = {name: text for name, text in identity.inputs.items() if "." not in name}
    counts = (str(math.prod(shape)) for shape in Identity.shapes(inputs))
    arguments = {k: v for k, v in (identity.arguments or {}).items() if "." not in k}
    return replace(
        identity, inputs=dict(zip(inputs, counts, strict=True)), outputs={}, arguments=arguments
    )


def _conditions(figure: BenchmarkTime, fields: list[str]) -> dict[str, object]:
    assert figure.result is not None
    return {name: getattr(figure.result.conditions, name) for name in fields}


def _first(before: Mapping[str, object], after: Mapping[str, object]) -> str | None:
    return next(iter(_changes(before, after)), None)


def _changes(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return [
        f"{name.replace('_', ' ')} changed from {_shown(before[name])} to {_shown(after[name])}"
        for name in before
        if before[name] != after[name]
    ]


def _shown(value: object) -> str:
    return f"({', '.join(map(str, value.values()))})" if isinstance(value, dict) else str(value)
