from types import SimpleNamespace

import pytest

from pytest_dlbench.compare import launches


def side(device, *hosts, cache="cold"):
    median, identity = SimpleNamespace(value=device), SimpleNamespace(cache=cache)
    timings = [SimpleNamespace(median=median, host=host) for host in hosts]
    return [SimpleNamespace(timing=timing, identity=identity) for timing in timings]


@pytest.mark.parametrize(
    ("old", "new", "ratios"),
    [
        (side(200, 40, 50), side(200, 1000, 1200), [5, 6]),
        (side(2, 40, 50), side(2, 80, 100), [2, 2]),
        (side(200, 10, 10), side(200, 190, 190), None),
        (side(2, 40, 60), side(2, 80, 200), None),
        (side(2, 40, 40), side(400, 80, 80), None),
        (side(2, None, None), side(9, None, None), None),
        (side(200, 40, 40, cache="graph"), side(200, 1000, 1000, cache="graph"), None),
        (side(50, 500, 500), side(200, 900, 900), None),
    ],
    ids=["slower", "short", "hidden", "noise", "slower kernel", "cpu", "graph", "both slower"],
)
def test_the_hosts_time_counts_once_it_clearly_holds_the_calls_up(old, new, ratios):
    of_device = new[0].timing.median.value / old[0].timing.median.value
    found = launches.slower(old, new, [of_device] * 2)
    assert (found and found.ratios) == ratios
