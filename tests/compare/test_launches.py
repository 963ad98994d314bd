from types import SimpleNamespace

import pytest

from pytest_dlbench.compare import launches


def side(device, *hosts):
    median = SimpleNamespace(value=device)
    return [SimpleNamespace(timing=SimpleNamespace(median=median, host=host)) for host in hosts]


@pytest.mark.parametrize(
    ("old", "new", "ratios"),
    [
        (side(200, 40, 50), side(200, 1000, 1200), [5, 6]),
        (side(2, 40, 50), side(2, 80, 100), [2, 2]),
        (side(200, 10, 10), side(200, 190, 190), None),
        (side(2, 40, 60), side(2, 80, 200), None),
        (side(2, 40, 40), side(400, 80, 80), None),
        (side(2, None, None), side(9, None, None), None),
    ],
    ids=["slower", "short kernel", "hidden by the device", "noise", "slower kernel", "cpu"],
)
def test_the_hosts_time_counts_once_it_clearly_holds_the_calls_up(old, new, ratios):
    assert launches.ratios_if_slower(old, new) == ratios
