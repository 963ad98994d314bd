"""Records to JSON and back."""

import json
import math
from dataclasses import asdict

import numpy as np
import pytest

from pytest_dlbench.results.records import Estimate, Measurement, Verdict, from_json, to_json


def test_a_record_has_the_keys_and_values_that_asdict_gives():
    verdict = Verdict("slower", "side by side", Estimate(2.0, 1.5, 2.5), ratios=[1.9, 2.1])
    assert json.dumps(to_json(verdict)) == json.dumps(asdict(verdict))
    assert from_json(Verdict, to_json(verdict)) == verdict


def test_numpys_scalars_become_pythons():
    samples = [np.float64(0.5), np.float32(0.25)]
    saved = to_json(Measurement(samples, np.int64(3), 1, np.True_, 0, None, "time"))
    values = *saved["samples"], saved["calls_per_sample"], saved["steady"]
    assert values == (0.5, 0.25, 3, True)
    assert [type(value) for value in values] == [float, float, int, bool]


def test_nan_and_the_infinities_survive():
    back = from_json(Estimate, to_json(Estimate(math.nan, -math.inf, np.float64("inf"))))
    assert math.isnan(back.value)
    assert (back.low, back.high) == (-math.inf, math.inf)


def test_words_that_a_later_release_adds_are_read():
    assert from_json(Verdict, {"outcome": "flaky"}).outcome == "flaky"
    saved = to_json(Measurement([1.0], 1, 1, True, 0, None, "time")) | {"stopped_by": "energy"}
    assert from_json(Measurement, saved).stopped_by == "energy"


def test_a_wrong_type_is_named_with_its_place():
    with pytest.raises(ValueError, match=r"\$\.ratio\.low"):
        from_json(Verdict, {"outcome": "same", "ratio": {"value": 1, "low": "x", "high": 1}})
