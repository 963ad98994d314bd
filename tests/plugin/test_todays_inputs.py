"""Declarations on their way from today's test to the baseline's."""

import json

from pytest_dlbench import Choice, Derived, Dim, Input, Offsets
from pytest_dlbench.plugin.worker import todays_inputs


def carried(todays, baselines):
    sent = json.loads(json.dumps(todays_inputs._encoded(None, todays)))
    return todays_inputs._decoded(None, sent, baselines)


def test_sizes_ranges_and_offsets_arrive_as_they_were_declared():
    rows = Dim("rows", 8, max=64)
    declared = [
        Input(2 * rows + 1, dtype="fp8_e4m3"),
        Input(rows, integers=rows * 4, low=-1, distinct=True),
        Offsets(2, rows, min_length=1),
    ]
    assert carried(declared, []) == declared


def test_a_choice_arrives_as_its_timed_value():
    assert carried([Choice(3, 4)], [Choice(5, 6)]) == [3]


def test_a_derived_has_todays_sources_and_the_baselines_function():
    [derived] = carried([Derived(int, Dim("rows", 8))], [Derived(float, Dim("rows", 4))])
    assert (derived.fn, derived.sources) == (float, (Dim("rows", 8),))
