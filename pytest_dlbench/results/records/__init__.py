"""What a benchmark leaves behind. Times are seconds and sizes are bytes."""

from pytest_dlbench.results.records.checks import Check
from pytest_dlbench.results.records.comparisons import Standing, Verdict, VerdictOutcome
from pytest_dlbench.results.records.conversion import from_json, to_json
from pytest_dlbench.results.records.decoding import Decoding
from pytest_dlbench.results.records.distributed import Compression, Distributed, Scaling
from pytest_dlbench.results.records.explanations import Cause, CauseKind, Explanation, Total
from pytest_dlbench.results.records.results import (
    PLAIN_BENCHMARK,
    BenchmarkTime,
    Identity,
    Result,
    Run,
    Source,
)
from pytest_dlbench.results.records.timing import (
    ENERGY_NEEDS_FIXTURE,
    ENERGY_NOT_REQUESTED,
    Conditions,
    Estimate,
    LayerTime,
    Measurement,
    Rival,
    Roofline,
    Spikes,
    Stall,
    StopReason,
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
    "ENERGY_NEEDS_FIXTURE",
    "ENERGY_NOT_REQUESTED",
    "PLAIN_BENCHMARK",
    "BenchmarkTime",
    "Cause",
    "CauseKind",
    "Check",
    "Compression",
    "Conditions",
    "Curve",
    "Decoding",
    "Distributed",
    "Epoch",
    "Estimate",
    "Explanation",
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
    "Spikes",
    "Stall",
    "Standing",
    "StopReason",
    "Sustained",
    "Telemetry",
    "Timing",
    "Total",
    "Training",
    "Verdict",
    "VerdictOutcome",
    "from_json",
    "to_json",
]
