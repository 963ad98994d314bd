"""What differs between two results of a test: the machine, the options, the test or the code."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_dlbench.results.records import (
    PLAIN_BENCHMARK,
    BenchmarkTime,
    Identity,
    Result,
    to_json,
)


def in_hardware(old: BenchmarkTime, new: BenchmarkTime) -> str | None:
    """The first way in which the machines differ."""
    if old.result and new.result:
        return _first(_condition_changes(old.result, new.result, ["device_name", "hosts"]))
    if old.hardware and new.hardware:
        return _first(_changes({"CPU": old.hardware}, {"CPU": new.hardware}))
    return None


def in_settings(old: BenchmarkTime, new: BenchmarkTime) -> str | None:
    """The first way in which two runs were told to measure differently."""
    if not (old.result and new.result):
        only = old.result or new.result
        if only is None or only.identity.framework == PLAIN_BENCHMARK:
            return None
        return "only one of the two was timed by dlbench"
    names = ["allocator"]
    before, after = old.result.offered_threads, new.result.offered_threads
    if before is not None and after is not None and before != after:
        names.append("threads")
    return _first(_condition_changes(old.result, new.result, names))


def in_benchmark(
    old: BenchmarkTime, new: BenchmarkTime, same_test_file: bool = False
) -> str | None:
    """The first way in which the work that the test asks for differs.

    If both ran the same test file, the code under test chose what its own objects hold, and how
    the tensors that it prepared are laid out.
    """
    if not (old.result and new.result):
        return None
    before, after = _comparable_identities(old.result, new.result)
    if same_test_file and _work(before) == _work(after):
        return None
    changes = _identity_changes(before, after)
    if _output_shapes(before) != _output_shapes(after):
        # The width of a layer is one of the test's shapes, and shows only in these two.
        changes += _parameter_changes(old.result, new.result)
    return _first(changes)


def chosen_by_code(old: BenchmarkTime, new: BenchmarkTime) -> list[str]:
    """What a reader should be told of two results that are compared all the same."""
    if not (old.result and new.result):
        return []
    before, after = _comparable_identities(old.result, new.result)
    return [
        *_changes({"outputs": before.outputs}, {"outputs": after.outputs}),
        *_condition_changes(old.result, new.result, ["threads", "timer", "allocator"]),
        *_parameter_changes(old.result, new.result),
        *_identity_changes(before, after)[:1],
    ]


def _comparable_identities(old: Result, new: Result) -> tuple[Identity, Identity]:
    """Plain arguments count only if both results recorded them."""
    if old.identity.arguments is None or new.identity.arguments is None:
        return replace(old.identity, arguments=None), replace(new.identity, arguments=None)
    return old.identity, new.identity


def _work(identity: Identity) -> Identity:
    """`identity` with each tensor as its number of elements, and no attributes of objects."""
    inputs = {name: text for name, text in identity.inputs.items() if "." not in name}
    counts = (str(math.prod(shape)) for shape in Identity.shapes(inputs))
    arguments = {name: text for name, text in (identity.arguments or {}).items() if "." not in name}
    return replace(
        identity, inputs=dict(zip(inputs, counts, strict=True)), outputs={}, arguments=arguments
    )


def _output_shapes(identity: Identity) -> list[str]:
    return [text.partition("[")[2] for text in identity.outputs.values()]


def _identity_changes(old: Identity, new: Identity) -> list[str]:
    """Outputs are left out, since the code under test chooses them."""
    return _changes(to_json(replace(old, outputs={})), to_json(replace(new, outputs={})))


def _parameter_changes(old: Result, new: Result) -> list[str]:
    return _changes({"parameters": old.parameters}, {"parameters": new.parameters})


def _condition_changes(old: Result, new: Result, names: Sequence[str]) -> list[str]:
    before = {name: getattr(old.conditions, name) for name in names}
    after = {name: getattr(new.conditions, name) for name in names}
    return _changes(before, after)


def _changes(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return [
        f"{name.replace('_', ' ')} changed from {_shown(before[name])} to {_shown(after[name])}"
        for name in before
        if before[name] != after[name]
    ]


def _first(changes: Sequence[str]) -> str | None:
    return changes[0] if changes else None


def _shown(value: object) -> str:
    return f"({', '.join(map(str, value.values()))})" if isinstance(value, dict) else str(value)
