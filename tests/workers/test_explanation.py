"""A slower test explains itself, from end to end. The sides differ tenfold."""

import gzip
import json
from pathlib import Path

from tests.workers.test_gate import Repository

SUITE = """
    import os
    import time

    import pytest
    import torch
    import kernels

    pytestmark = pytest.mark.dlbench(phases=["forward"], max_slowdown="100%")

    def pause():
        time.sleep(0.01 if kernels.CHANGED else 0.001)

    def test_crash(dlbench):
        def run():
            if torch.autograd._profiler_enabled():
                os._exit(3)
            pause()

        dlbench(run, check=False)

    @pytest.mark.dlbench(phases=["backward"], max_slowdown="100%")
    def test_layer(dlbench):
        model = torch.nn.Sequential(torch.nn.Identity(), kernels.Layer())
        dlbench(lambda x: model(x), torch.randn(128, 128), check=False)

    def test_plain(benchmark):
        benchmark(pause)
"""
KERNELS = """import torch
CHANGED = {}
class Layer(torch.nn.Module):
    def forward(self, x):
        return x.erfinv().lgamma() if CHANGED else x.neg()
"""


def test_causes_reach_the_failure_and_the_files_and_a_crash_loses_no_verdict(project):
    repository = Repository(project)
    repository.write("test_it.py", SUITE)
    repository.write("kernels.py", KERNELS.format(False))
    repository.commit()
    repository.write("kernels.py", KERNELS.format(True))
    run = repository.run("--dl-against=HEAD", "--dl-markdown=out.md")
    assert set(repository.outcomes.values()) == {"slower"}
    found = {
        name.partition("[")[0]: result["verdict"]["explanation"]
        for name, result in project.results.items()
    }

    crash = found["test_crash"]
    assert crash["reason"].startswith("profiling failed: its process")
    assert (crash["causes"], crash["accounted"]) == ([], None)
    assert crash["new_seconds"] > crash["old_seconds"]

    first = found["test_layer"]["causes"][0]
    assert (first["layers"], first["source"]) == (["1 (Layer)"], "kernels.py:5")
    assert "aten::digamma" in first["text"]
    for side in ("old_trace", "new_trace"):
        trace = found["test_layer"][side]
        assert json.loads(gzip.decompress(Path(trace).read_bytes()))["traceEvents"]
        assert trace in run.stdout.str()
    assert first["text"] in run.stdout.str()
    assert "kernels.py:5" in (repository.path / "out.md").read_text()

    first = found["test_plain"]["causes"][0]
    assert first["kind"] == "python"
    assert "in pause, `time.sleep(" in first["text"]
