"""A card among the others of its model."""

from dataclasses import replace

from pytest_dlbench.report import terminal
from pytest_dlbench.results.records import Estimate, Result, from_json

SUITE = """
@pytest.mark.dlbench(phases="forward")
def test_it(dlbench):
    dlbench(torch.sin, X, check=False)
"""


def test_a_card_that_lags_its_like_is_named(project):
    project.run(SUITE)
    [plain] = (from_json(Result, result) for result in project.results.values())

    def on(device, seconds, model="Big"):
        conditions = replace(plain.timing.conditions, device_name=model)
        median = Estimate(seconds, seconds * 0.99, seconds * 1.01)
        timing = replace(plain.timing, median=median, conditions=conditions)
        return replace(plain, identity=replace(plain.identity, device=device), timing=timing)

    cards = [on("cuda0", 1), on("cuda1", 1.2), on("cuda2", 1.01), on("cuda3", 5, "Small")]
    results = [(f"test_it.py::{name}", card) for name in "ab" for card in cards]
    [line] = (line for line in terminal.closing(results, 0, {}, None) if "longer than" in line)
    assert line == "cuda1 takes 19% longer than its like (Big), and is slower in 2 of 2 benchmarks."
