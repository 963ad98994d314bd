"""The check of prefill and decode.

The model's forward pass has been checked already. `equivalence` shows that the eager model gives
the same with a cache. `agreement` then holds the timed calls, which may be compiled, to that model.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import tolerance, values
from pytest_dlbench.checks.checker import Checker
from pytest_dlbench.checks.decoding.agreement import Answers, lasting_fault
from pytest_dlbench.checks.decoding.equivalence import EquivalenceCheck
from pytest_dlbench.checks.decoding.prompts import Prompts
from pytest_dlbench.checks.decoding.running import CachedRun, LanguageModel, StagedCall
from pytest_dlbench.checks.decoding.shapes import Shapes
from pytest_dlbench.checks.decoding.weights import revealing_weights
from pytest_dlbench.checks.digests import AnswerDigests
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.failure_message import FailureReporter
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.decoding import KeywordDecoder
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.results.records import Check
from pytest_dlbench.settings import DECODING_PHASES

# Each of two correct ways to compute a layer may be a floor from the truth.
_LAYER_FLOORS = 2
# Two whole models have rounded in every layer. This is the model check's margin for that.
_MODEL_FLOORS = 4
_ADVICE = "Change the model or its tokens"


class DecodingChecker(Checker):
    """Creating one makes the first call of the phase.

    Args:
        precision: The coarsest that the model is meant to involve.

    Attributes:
        run: Has the cache that is timed.
        first_call: The seconds that it took.
        logits: What it returned.
        cache_bytes: What the cache holds after the prompt.
    """

    def __init__(self, model: LanguageModel, phase: str, precision: str, seed: int) -> None:
        self.model = model
        self.phase = phase
        self.prompts = Prompts.timed(model.case, model.decoder)
        self._shapes = Shapes(model, self.prompts)
        self._precision = precision
        self._seed = seed
        self._rng = values.generator(seed, "prompts")
        self._reporter = FailureReporter(model.case.cell.precision, seed)
        self._notes: list[str] = []
        self._worst_error = 0.0
        self._examples = 0
        self._is_recognised = False
        self._timed_limit = self._whole_model_limit(precision)
        self._require_room()
        model.load()
        with self._comparing(self.prompts), model.calling():
            self.run = CachedRun(model, self.prompts)
            self._make_first_calls()

    def note_answers(self) -> None:
        """First of all, or code that goes wrong with use would be held to its own wrong answers."""
        self._other_prompts = self.prompts.redrawn(self._rng)
        with self._comparing(self.prompts):
            rest = self.run.logits_after(self.prompts.chunks[len(self._first_logits) :])
            self._timed_logits = np.stack([*self._first_logits, *rest])
            self._other_logits = self.run.logits(self._other_prompts)

    def recognises_answers(self, digests: AnswerDigests) -> bool:
        """Whether an earlier process has checked these very logits. They then need no check."""
        logits = {"timed": self._timed_logits, "other": self._other_logits}
        self._is_recognised = digests.recognise("cached calls", logits)
        return self._is_recognised

    def check(self) -> Check:
        """Of the eager model, for both phases."""
        started = time.perf_counter()
        shapes = self._shapes.all
        self._note_what_is_not_tried(shapes)
        revealing = revealing_weights(self.model.case, self._seed)
        # What is wrong in every precision shows far more clearly in fp32.
        if self._has_fp32:
            # Not rounded, or a table of rotary angles would no longer be the same after a shift.
            self.model.in_fp32.load(self.model.case.initial | revealing)
            for like in shapes:
                self._require_equivalence(self.model.in_fp32, like, "fp32", "run in fp32")
        self.model.load(revealing)
        for like in shapes:
            self._require_equivalence(self.model, like, self._precision)
        if revealing:
            self.model.load()
        check = Check.of_values(
            "cached decoding against the full forward pass",
            self._seed,
            self._examples,
            time.perf_counter() - started,
        )
        return replace(check, worst_error=self._worst_error, notes=self._notes)

    def check_timed_calls(self) -> None:
        """Whether they compute what the eager model does. Run eagerly, they do to the last bit."""
        model, prompts = self.model, self.prompts
        with self._comparing(prompts):
            answers = Answers(self._timed_logits, model.eager_logits(prompts))
        if answers.are_identical:
            return
        if self._has_fp32:
            self._check_timed_calls_in_fp32(answers.expected)
        model.load()
        with self._comparing(prompts, "as it is timed"):
            self._require_agreement(answers, model, self.run, self._timed_limit)

    def stage_for_timing(self) -> StagedCall:
        """The phase's call, which `check_again` makes once more."""
        self.model.load()
        with self._comparing(self.prompts):
            put_back = self.run.prepared(self.prompts, self.phase)
            self._staged = StagedCall(self.run.call_for(self.prompts, self.phase), put_back)
        return self._staged

    def check_again(self) -> None:
        """The very call that was timed, and then other prompts through the same cache."""
        when = "after timing"
        tried = self._tried_again(when)
        if all(answers.are_identical for answers, _ in tried):
            return
        if self._is_recognised and self.model.mode and any(fault for _, fault in tried):
            self.check_timed_calls()  # It finds how much more compiled calls may round.
            self.stage_for_timing()
            tried = self._tried_again(when)
        # Something has changed. If it is the model, its layers show more than its logits do.
        self.model.load(revealing_weights(self.model.case, self._seed))
        for like in (self._shapes.small, self.prompts):
            self._require_equivalence(self.model, like, self._precision, when)
        self.model.load()
        with self._comparing(self.prompts, when):
            for _, fault in tried:
                if fault:
                    raise fault

    def _tried_again(self, when: str) -> list[tuple[Answers, Fault | None]]:
        with self._comparing(self.prompts, when):
            return [self._judged(self._repeat_timed_call), self._judged(self._run_other_prompts)]

    def _judged(self, answer: Callable[[], Answers]) -> tuple[Answers, Fault | None]:
        first = answer()
        return first, lasting_fault(first, answer, self.prompts, self._timed_limit)

    def _repeat_timed_call(self) -> Answers:
        call = DECODING_PHASES.index(self.phase)
        with self.model.calling():
            self._staged.put_back()
            got = self.model.case.adapter.to_numpy(self._staged.call())
        return Answers(got[None], self._timed_logits[[call]], call)

    def _run_other_prompts(self) -> Answers:
        return Answers(self.run.logits(self._other_prompts), self._other_logits)

    def _require_room(self) -> None:
        decoder, prompts = self.model.decoder, self.prompts
        needed = prompts.depth + 1 if self.phase == "decode" else prompts.depth
        slots = decoder.cache_slots if isinstance(decoder, KeywordDecoder) else None
        if slots is not None and slots < needed:
            raise DlbenchError(
                f"The cache that was given has {slots} slots, and {self.phase} needs {needed} with "
                f"a prompt of {prompts.depth} tokens. Give a larger cache, or a shorter prompt."
            )
        if self.phase == "decode" and prompts.slots == prompts.depth:
            raise DlbenchError(
                f"The model has {decoder.most_positions} positions, and a prompt of "
                f"{prompts.depth} tokens leaves none to decode. Give a shorter prompt."
            )
        if prompts.padding.any() and not self.model.takes_mask:
            raise DlbenchError("The model takes no attention_mask. Give prompts with no padding.")

    def _make_first_calls(self) -> None:
        """Up to the phase's own."""
        kernel, cache = self.model.case.kernel, self.run.cache
        self._first_logits = []
        for chunk in self.prompts.chunks[: 1 + DECODING_PHASES.index(self.phase)]:
            logits, self.first_call = kernel.first_call(cache.call_for(chunk))
            self.logits = kernel.adapter.describe(logits)
            self._first_logits.append(kernel.adapter.to_numpy(logits))
            if chunk.start == 0:
                self.cache_bytes = cache.nbytes()

    def _note_what_is_not_tried(self, shapes: list[Prompts]) -> None:
        if not self.model.takes_mask:
            self._notes.append("padding was not tried, since the model takes no attention_mask")
        if all(one.slots - one.depth <= 1 for one in shapes):
            self._notes.append("there was no room to read back what a step writes to the cache")

    @cached_property
    def _has_fp32(self) -> bool:
        """Whether it is timed in a narrower precision, and also runs in fp32. This loads it so."""
        if self.model.case.cell.precision in ("fp32", "tf32"):
            return False
        model = self.model.in_fp32
        try:
            model.load()
            model.eager_logits(self._shapes.least.redrawn(self._rng))
        except (Fault, CannotRun):
            self._notes.append("the cache was not checked in fp32, which the model refuses")
            return False
        return True

    def _whole_model_limit(self, precision: str) -> float:
        return max(_MODEL_FLOORS * FORMATS[precision].floor, self.model.case.tolerance)

    def _comparing(self, prompts: Prompts, when: str = "") -> AbstractContextManager[None]:
        example = Example({"batch": prompts.batch, "depth": prompts.depth}, self._seed)
        return self._reporter.comparing(example, when, _ADVICE)

    def _require_equivalence(
        self, model: LanguageModel, like: Prompts, precision: str, when: str = ""
    ) -> None:
        limit = max(_LAYER_FLOORS * FORMATS[precision].floor, model.case.tolerance)
        check = EquivalenceCheck(model, self._rng, limit)
        with self._comparing(like, when):
            try:
                check.require(like)
            except Fault as fault:
                # Code may raise at a length that its test does not declare.
                shorter = self._shapes.within_declared(like)
                if fault.__cause__ is None or shorter is None:
                    raise
                self._notes.append("the model takes no second step after the timed prompt")
                check.require(shorter)
        self._examples += 1
        self._worst_error = max(self._worst_error, check.worst_error)

    def _check_timed_calls_in_fp32(self, eager: Array) -> None:
        """A compiler may round as much as the eager model does, and that can hide a fault."""
        model, prompts = self.model.in_fp32, self.prompts
        model.load()
        with self._comparing(prompts, "compiled in fp32"):
            truth = model.eager_logits(prompts)
            run = CachedRun(model, prompts)
            answers = Answers(run.logits(prompts), truth)
            self._require_agreement(answers, model, run, self._whole_model_limit("fp32"))
        rounding = float(np.median(Answers(eager, truth).errors))
        self._timed_limit = max(self._timed_limit, tolerance.REFERENCE_MARGIN * rounding)

    def _require_agreement(
        self, first: Answers, model: LanguageModel, run: CachedRun, limit: float
    ) -> None:
        def on_other_tokens() -> Answers:
            other = self.prompts.redrawn(self._rng)
            return Answers(run.logits(other), model.eager_logits(other))

        if fault := lasting_fault(first, on_other_tokens, self.prompts, limit):
            raise fault
