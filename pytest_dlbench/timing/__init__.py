"""Turns a workload and a timer into samples. It knows nothing of frameworks.

Other packages import from here, and never from the modules inside.
"""

from pytest_dlbench.timing.allocator import allocator_is_pinned, pin_allocator
from pytest_dlbench.timing.disturbance import (
    TOLERATED_WAIT,
    WaitMeter,
    busy_seconds,
    most_samples_waited,
    new_wait_meter,
    undisturbed_samples,
)
from pytest_dlbench.timing.endurance import Endurance
from pytest_dlbench.timing.engine import (
    Engine,
    Workload,
    spin,
    undisturbed_interpreter,
)
from pytest_dlbench.timing.growing_state import GrowingContainer, read_and_growing
from pytest_dlbench.timing.memory import (
    memory_growth,
    memory_growth_since,
    memory_in_use,
    memory_kept,
)
from pytest_dlbench.timing.placement import current_core, move_to_core, spread_threads
from pytest_dlbench.timing.retention import retained_per_call
from pytest_dlbench.timing.spikes import spikes_are_notable
from pytest_dlbench.timing.stalls import LONGEST_PERIOD
from pytest_dlbench.timing.turns import (
    Block,
    KnownBehaviour,
    NextTurn,
    clean_rounds,
    paired_ratio,
    paired_ratio_error,
    turn_orders,
    typical_seconds,
)
from pytest_dlbench.timing.value_cache import is_quicker_when_seen

__all__ = [
    "LONGEST_PERIOD",
    "TOLERATED_WAIT",
    "Block",
    "Endurance",
    "Engine",
    "GrowingContainer",
    "KnownBehaviour",
    "NextTurn",
    "WaitMeter",
    "Workload",
    "allocator_is_pinned",
    "busy_seconds",
    "clean_rounds",
    "current_core",
    "is_quicker_when_seen",
    "memory_growth",
    "memory_growth_since",
    "memory_in_use",
    "memory_kept",
    "most_samples_waited",
    "move_to_core",
    "new_wait_meter",
    "paired_ratio",
    "paired_ratio_error",
    "pin_allocator",
    "read_and_growing",
    "retained_per_call",
    "spikes_are_notable",
    "spin",
    "spread_threads",
    "turn_orders",
    "typical_seconds",
    "undisturbed_interpreter",
    "undisturbed_samples",
]
