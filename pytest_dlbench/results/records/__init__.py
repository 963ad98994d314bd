"""What a benchmark leaves behind. Times are seconds and sizes are bytes."""

from pytest_dlbench.results.records.checks import Check
from pytest_dlbench.results.records.comparisons import Standing, Verdict
from pytest_dlbench.results.records.distributed import Compression, Distributed, Scaling
from pytest_dlbench.results.records.results import (
    PLAIN_BENCHMARK,
    Figure,
    Identity,
    Result,
    Run,
    Source,
)
from pytest_dlbench.results.records.reviving import from_json
from pytest_dlbench.results.records.timing import (
    Conditions,
    Estimate,
    LayerTime,
    Measurement,
    Rival,
    Roofline,
    Stall,
    Sustained,
    Telemetry,
    Timing,
)
from pytest_dlbench.results.records.training import (
    Curve,
    Epoch,
    LabelBias,
    Progression,
    Reported,
    Training,
)

__all__ = [
    "PLAIN_BENCHMARK",
    "Check",
    "Compression",
    "Conditions",
    "Curve",
    "Distributed",
    "Epoch",
    "Estimate",
    "Figure",
    "Identity",
    "LabelBias",
    "LayerTime",
    "Measurement",
    "Progression",
    "Reported",
    "Result",
    "Rival",
    "Roofline",
    "Run",
    "Scaling",
    "Source",
    "Stall",
    "Standing",
    "Sustained",
    "Telemetry",
    "Timing",
    "Training",
    "Verdict",
    "from_json",
]
