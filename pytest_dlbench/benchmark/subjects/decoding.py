"""The phases `prefill` and `decode` of a causal language model."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from pytest_dlbench.adapter import PartHook, supports
from pytest_dlbench.benchmark.calls import decoding_work
from pytest_dlbench.benchmark.calls.call import Call, callable_name
from pytest_dlbench.benchmark.calls.layer_times import time_layers
from pytest_dlbench.benchmark.calls.opened import OpenedCall
from pytest_dlbench.benchmark.calls.timed_decoding import TimedDecoding
from pytest_dlbench.benchmark.models import Model
from pytest_dlbench.benchmark.settings import BenchmarkSettings, PassedCheck
from pytest_dlbench.benchmark.subject import (
    CheckedSubject,
    Description,
    ExtraFigures,
    Work,
    Workloads,
)
from pytest_dlbench.benchmark.subjects.model import CheckedModel
from pytest_dlbench.checks import CallChecker, DecodingChecker, LanguageModel, require_tokens
from pytest_dlbench.decoding import (
    CACHE_KEYWORDS,
    MASK_KEYWORD,
    TOKENS_KEYWORD,
    Decoder,
    KeywordDecoder,
    NotCausal,
    SupportsDecoding,
)
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.results.records import Check, Decoding, LayerTime, Timing
from pytest_dlbench.zoo import Network


class CheckedDecoding(CheckedSubject):
    """A model whose forward pass is right, and that gives the same with a cache."""

    def __init__(self, call: Call, settings: BenchmarkSettings, cleanup: ExitStack) -> None:
        self._settings = settings
        self._phase = settings.cell.phase
        self._rivals: dict[str, DecodingChecker] = {}
        keywords = dict(call.kwargs)
        given = [keywords.pop(name) for name in CACHE_KEYWORDS if name in keywords]
        self._empty_cache = next(iter(given), None)
        call = replace(call, kwargs=keywords, model=call.model is not False)
        # Only the cached calls are timed, so the forward pass need not be compiled.
        forward = replace(settings, cell=replace(settings.cell, phase="forward", mode=None))
        self._opened = OpenedCall.of(call, forward, cleanup)
        with _refusing_other_models(call.fn):
            decoder = self._decoder_of(self._opened.native.fn)
            require_tokens(self._opened.case)
            self._model = CheckedModel(self._opened, forward, cleanup)
            self._checker = self._start(self._model.checker, decoder)
            self.check = self._check_once() if self._model.check else None
        self.description = self._describe()

    def workloads(self) -> Workloads:
        work = self._work()
        race = self._model.race
        self._rivals = race.each(self._model.check_rivals(), self._check_rival)
        own, rivals = TimedDecoding(self._checker), race.each(self._rivals, TimedDecoding)
        return self._model.workloads_of(own, rivals, self._checker.first_call, work, "warm")

    def check_again(self) -> None:
        self._checker.check_again()
        self._model.race.each(self._rivals, DecodingChecker.check_again)

    def layer_times(self) -> list[LayerTime] | None:
        model, prompts = self._checker.model, self._checker.prompts
        with model.eagerly():
            run = model.eager_run(prompts)
            put_back = run.prepared(prompts, self._phase)

        def call(hook: PartHook) -> None:
            put_back()
            with model.eagerly(hook):
                run.call_for(prompts, self._phase)()

        return time_layers(model.case, call)

    def extra_figures(self, timing: Timing) -> ExtraFigures:
        checker = self._checker
        sizes = checker.prompts.batch, checker.prompts.depth, decoding_work.tokens_of(checker)
        decoding = Decoding(*sizes, checker.cache_bytes)
        return ExtraFigures(decoding=decoding.timed(self._phase, timing.median.value))

    def _check_rival(self, forward: CallChecker) -> DecodingChecker:
        fn = forward.case.kernel.fn
        with _refusing_other_models(fn):
            checker = self._start(forward, self._decoder_of(fn))
            if self.check:
                checker.check()
                checker.check_timed_calls()
        return checker

    def _decoder_of(self, fn: Any) -> Decoder:
        adapter = self._settings.adapter
        if not supports(adapter, SupportsDecoding):
            raise CannotRun(f"{adapter.name} cannot run a model against a cache")
        decoder = adapter.decoder(fn)
        if decoder is None:
            raise NotCausal("it takes no cache")
        if isinstance(decoder, KeywordDecoder):
            return decoder.given(self._other_keywords(), self._empty_cache)
        if self._empty_cache is not None:
            raise DlbenchError("This model makes its own cache. Leave the cache out of kwargs=.")
        return decoder

    def _other_keywords(self) -> Mapping[str, Any]:
        call = self._opened.native
        if len(call.args) > 1:
            raise DlbenchError(
                "Prefill and decode take only the tokens by position. Give any other argument in "
                f'kwargs=, as in kwargs={{"{MASK_KEYWORD}": mask}}.'
            )
        ours = (TOKENS_KEYWORD, MASK_KEYWORD)
        return {name: value for name, value in call.kwargs.items() if name not in ours}

    def _start(self, forward: CallChecker, decoder: Decoder) -> DecodingChecker:
        settings = self._settings
        settings.progress(f"making the first call of {self._phase}")
        model = LanguageModel.as_timed(forward.case, decoder, settings.cell.mode)
        checker = DecodingChecker(model, self._phase, forward.first.precision, settings.seed)
        if self._model.check:
            checker.note_answers()
        return checker

    def _check_once(self) -> Check | None:
        """Prefill and decode share the check of the eager model. Each has its own timed calls."""
        settings = self._settings
        if self._checker.recognises_answers(settings.digests):
            return self._model.check
        settings.progress("checking cached decoding against the full forward pass")
        shared = {} if settings.shared_checks is None else settings.shared_checks
        key = self._opened.check_key(), type(self._empty_cache).__qualname__
        passed = shared.get(key)
        if not isinstance(passed, PassedCheck):
            assert self._model.check is not None
            passed = PassedCheck(_together(self._model.check, self._checker.check()), {})
            shared[key] = passed
        self._checker.check_timed_calls()
        return passed.check

    def _describe(self) -> Description:
        forward, logits = self._model.description, self._checker.logits
        arguments = dict(forward.arguments or {})
        if self._empty_cache is not None:
            arguments["cache"] = type(self._empty_cache).__name__
        outputs = {"output": f"{logits.dtype}{list(logits.shape)}"}
        return replace(forward, outputs=outputs, arguments=arguments)

    def _work(self) -> Work:
        """What the test declared, and what can be worked out of the rest."""
        described = self._opened.loaded
        network = described.fn if isinstance(described.fn, Network) else None
        declared = described.work(self._phase)
        least = Work(decoding_work.tokens_of(self._checker))
        if self._settings.is_first_process:
            least = decoding_work.least_work(self._checker, network)
        return Work(
            declared.items or least.items,
            declared.flops or least.flops,
            declared.bytes or least.bytes,
        )


@contextmanager
def _refusing_other_models(fn: Any) -> Iterator[None]:
    """`dl_model` goes through models of every kind, so one that is not causal is skipped."""
    try:
        yield
    except NotCausal as error:
        name = fn.name if isinstance(fn, Model) else callable_name(fn)
        why = f"{name} cannot be decoded as a causal language model: {error.reason}"
        if isinstance(fn, Model):
            raise CannotRun(why) from None
        raise DlbenchError(
            f"{why}. Prefill and decode take a decoder of the zoo, or a torch module that is "
            "called as transformers' causal models are. Give the module itself, not a function "
            "around it."
        ) from None


def _together(forward: Check, decoding: Check) -> Check:
    return replace(
        forward,
        against=f"{forward.against}, {decoding.against}",
        examples=forward.examples + decoding.examples,
        worst_error=max(forward.worst_error, decoding.worst_error),
        seconds=forward.seconds + decoding.seconds,
        notes=[*forward.notes, *decoding.notes],
    )
