"""A call whose model has been built, and whose callable and arguments have been borrowed."""

from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from pytest_dlbench.benchmark.calls import from_zoo, plain_arguments
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.calls.checking import is_model, open_case
from pytest_dlbench.benchmark.calls.choices import CallChoices
from pytest_dlbench.benchmark.models import Model
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subject import Description
from pytest_dlbench.checks import Case, FirstCalls, Slot
from pytest_dlbench.zoo import Layer


@dataclass(frozen=True)
class OpenedCall:
    """One call at each stage of its making.

    Attributes:
        choices: As the test wrote it.
        asked: With the timed value in the place of each `Choice`.
        loaded: With a `Model` replaced by its network or module, and its inputs.
        native: With a layer or network of the zoo replaced by the framework's own.
        plain_arguments: Those that are no tensors, described before any call could change them.
    """

    choices: CallChoices
    asked: Call
    loaded: Call
    native: Call
    plain_arguments: dict[str, str]
    case: Case

    @classmethod
    def of(cls, call: Call, settings: BenchmarkSettings, cleanup: ExitStack) -> "OpenedCall":
        choices = CallChoices(call)
        loaded = asked = choices.timed
        if isinstance(asked.fn, Model):
            loaded = asked.fn.call(settings.adapter).overridden(asked)
        native = loaded
        if isinstance(loaded.fn, Layer):
            native = from_zoo.native_call(settings.adapter, loaded)
        keywords = dict(loaded.kwargs)
        if isinstance(asked.fn, Layer):
            keywords["layer"] = vars(asked.fn)
        described = plain_arguments.describe(loaded.args, keywords)
        case = cleanup.enter_context(open_case(settings, native))
        described |= plain_arguments.describe_named(case.derived_when_timed)
        return cls(choices, asked, loaded, native, described, case)

    @property
    def is_model(self) -> bool:
        return is_model(self.case, self.native)

    def check_key(self) -> Hashable:
        """Phases share a check only if the test made the same call in each."""
        call = self.asked
        case = self.case
        constants = case.arguments.constants.values()
        return (
            _code_of(call.fn),
            _code_of(call.reference),
            tuple((slot.name, slot.dims, slot.dtype, slot.spec) for slot in case.arguments.slots),
            tuple((name, array.shape) for name, array in case.initial.items()),
            tuple(value for value in constants if isinstance(value, int | float | str)),
            call.check,
            call.order,
            # A kernel is checked as it is compiled, and a model part by part.
            self.is_model or case.kernel.mode,
        )

    def describe(self, first: FirstCalls) -> Description:
        case = self.case
        return Description(
            inputs={slot.name: self._describe_input(slot) for slot in case.arguments.slots},
            outputs={name: f"{info.dtype}{list(info.shape)}" for name, info in first.infos.items()},
            model=self._model_name,
            arguments=self.plain_arguments,
            parameters=self.native.parameters or case.parameters or None,
        )

    @property
    def _model_name(self) -> str | None:
        fn = self.asked.fn
        if isinstance(fn, Model):
            return fn.name
        return type(fn).__name__ if isinstance(fn, Layer) else None

    def _describe_input(self, slot: Slot) -> str:
        text = f"{slot.dtype or self.case.cell.dtype}{list(slot.shape(self.case.timed.sizes))}"
        if slot.strides:
            text += f" strides {list(slot.strides)}"
        if slot.layout != "contiguous":
            text += f" {slot.layout}"
        return text


def _code_of(fn: Any) -> object:
    return getattr(fn, "__code__", None) or getattr(fn, "__qualname__", None) or type(fn)
