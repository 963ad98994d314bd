"""Shows that code is right, before and after it is timed.

Other packages import from here, and never from the modules inside. Each kind of code has a
`Checker`. The other names are for running checked code in the very way that its check did.
"""

from pytest_dlbench.checks.arguments import Arguments, Slot
from pytest_dlbench.checks.arguments.discovery import find_modules
from pytest_dlbench.checks.arguments.references import CONTAINERS, all_referents
from pytest_dlbench.checks.arguments.tree import leaves
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.checker import CallChecker, CallCheckSettings, Checker
from pytest_dlbench.checks.choices import Choices, Combination
from pytest_dlbench.checks.decoding import DecodingChecker, LanguageModel, require_tokens
from pytest_dlbench.checks.derived import DerivedArguments
from pytest_dlbench.checks.digests import AnswerDigests
from pytest_dlbench.checks.examples import Example, element_count
from pytest_dlbench.checks.faults import summary
from pytest_dlbench.checks.first_call import FirstCalls
from pytest_dlbench.checks.implementation import StagedTensors
from pytest_dlbench.checks.kernel.checker import Scope
from pytest_dlbench.checks.large.checker import kernel_checker, stays_on_device
from pytest_dlbench.checks.large.memory import HOST_BYTES_PER_ELEMENT
from pytest_dlbench.checks.layouts import conform
from pytest_dlbench.checks.lost_device import naming_any_loss, reporting_lost_device
from pytest_dlbench.checks.model.checker import ModelChecker
from pytest_dlbench.checks.model.passes import Boundary, BoundaryHook, Passes
from pytest_dlbench.checks.model.survey import (
    Survey,
    is_deep,
    survey_model,
    with_smaller_batch,
)
from pytest_dlbench.checks.model.whole_graph import WholeGraphChecker
from pytest_dlbench.checks.nesting import off_the_deadline
from pytest_dlbench.checks.numpy_reference import NumPyCode
from pytest_dlbench.checks.numpy_state import own_random_state
from pytest_dlbench.checks.ranks.compressor_checker import UNCOMPRESSED, CompressorChecker
from pytest_dlbench.checks.ranks.function import FunctionOnRanks
from pytest_dlbench.checks.ranks.function_checker import FunctionOnRanksChecker
from pytest_dlbench.checks.ranks.replicas import ReplicaComparison
from pytest_dlbench.checks.ranks.replicated_model import ReplicatedModel
from pytest_dlbench.checks.ranks.scheme_checker import SchemeChecker
from pytest_dlbench.checks.request import Request, Values
from pytest_dlbench.checks.tensor_names import UPSTREAM, is_argument_buffer, is_gradient_or_update
from pytest_dlbench.checks.training.optimizer_checker import OptimizerChecker, RunningOptimizer
from pytest_dlbench.checks.training.step import TrainingStep
from pytest_dlbench.checks.training.step_checker import StepChecker
from pytest_dlbench.checks.transfer import TransferChecker
from pytest_dlbench.checks.values import argument as draw_argument
from pytest_dlbench.checks.values import clipped

__all__ = [
    "CONTAINERS",
    "HOST_BYTES_PER_ELEMENT",
    "UNCOMPRESSED",
    "UPSTREAM",
    "AnswerDigests",
    "Arguments",
    "Boundary",
    "BoundaryHook",
    "CallCheckSettings",
    "CallChecker",
    "Case",
    "Checker",
    "Choices",
    "Combination",
    "CompressorChecker",
    "DecodingChecker",
    "DerivedArguments",
    "Example",
    "FirstCalls",
    "FunctionOnRanks",
    "FunctionOnRanksChecker",
    "LanguageModel",
    "ModelChecker",
    "NumPyCode",
    "OptimizerChecker",
    "Passes",
    "ReplicaComparison",
    "ReplicatedModel",
    "Request",
    "RunningOptimizer",
    "SchemeChecker",
    "Scope",
    "Slot",
    "StagedTensors",
    "StepChecker",
    "Survey",
    "TrainingStep",
    "TransferChecker",
    "Values",
    "WholeGraphChecker",
    "all_referents",
    "clipped",
    "conform",
    "draw_argument",
    "element_count",
    "find_modules",
    "is_argument_buffer",
    "is_deep",
    "is_gradient_or_update",
    "kernel_checker",
    "leaves",
    "naming_any_loss",
    "off_the_deadline",
    "own_random_state",
    "reporting_lost_device",
    "require_tokens",
    "stays_on_device",
    "summary",
    "survey_model",
    "with_smaller_batch",
]
