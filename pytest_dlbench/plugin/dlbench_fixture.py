"""The object that the `dlbench` fixture gives to a test."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.benchmark.calls.call import Call, refuse_keywords
from pytest_dlbench.benchmark.models import Model
from pytest_dlbench.benchmark.subject import Subject
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.inputs import Input
from pytest_dlbench.optimizers import Recipe, Update
from pytest_dlbench.plugin.items import VARIANT
from pytest_dlbench.plugin.runner import BenchmarkRunner
from pytest_dlbench.plugin.worker import todays_inputs
from pytest_dlbench.results.records import Result
from pytest_dlbench.samplers import Sampler, shuffled
from pytest_dlbench.schemes import Scheme

if TYPE_CHECKING:
    from pytest_dlbench.benchmark.ranks.world import Ranks
    from pytest_dlbench.datasets import Data


class Dlbench:
    """The type of the `dlbench` fixture. A test calls it, or one of its methods, once.

    Each checks the code, times it, checks it again, and returns the `Result`. Wrong code fails the
    test, and no time is recorded.
    """

    # The subjects of the rarer methods are imported on use, so that other tests do not wait.

    def __init__(
        self,
        request: pytest.FixtureRequest,
        benchmark: Any,
        threads: int | None,
        ranks: Ranks | None,
    ) -> None:
        if ranks and not threads:
            threads = ranks.world.threads
        self._runner = BenchmarkRunner(request, benchmark, threads)
        self._item = request.node
        self._ranks = ranks

    def __call__(
        self,
        fn: Any,
        /,
        *args: Any,
        reference: Callable[..., Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        inplace: bool | Collection[int | str] = False,
        order: int = 1,
        tolerance: float | str | None = None,
        output_dtype: str | None = None,
        rival: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
        items: float | None = None,
        flops: float | Mapping[str, float] | None = None,
        bytes: float | Mapping[str, float] | None = None,
        percentiles: bool = False,
        model: bool | None = None,
        recipe: Recipe | None = None,
        parameters: int | None = None,
        check: bool = True,
        **unknown_keywords: Any,
    ) -> Result:
        """Check the outputs and gradients of `fn(*args)`, then time the test's phase of it.

        Args:
            fn: A function, a module, `dl_model`, or a layer or network of the zoo.
            args: `Input(...)` for each tensor to generate. Tensors and other values are passed on.
            reference: What `fn` should equal: a function or module of its framework, or NumPy
                code. Without one, `fn` is compared with itself in float64 and finite differences.
            kwargs: Keyword arguments for `fn` and the reference. They may hold inputs.
            inplace: What `fn` overwrites on purpose: positions, keywords and "upstream", or True.
            order: 2 checks second-order gradients too.
            tolerance: For a deliberate approximation: the relative error to allow, such as "0.1%".
            output_dtype: For an operator that returns another dtype than it is given.
            rival: Another implementation, checked at the timed shape and timed in alternation.
                Give several as a dict by name. One of a dict that fails marks only its own cell.
            items: How many items a call handles. By default, the size of a `Dim` called "batch".
            flops: The FLOPs of the forward pass, or a dict of them by phase.
            bytes: The bytes that the forward pass moves, or a dict of them by phase.
            percentiles: Time at least 100 calls one by one, and give their percentiles.
            model: Whether to check it as a deep network. By default its number of layers decides.
            recipe: The optimizer and clipping of the `train` phase. The default is SGD.
            parameters: Their count, for code whose weights dlbench cannot see.
            check: False times it unchecked, and says so wherever the result appears.
            unknown_keywords: Refused, with the nearest name that is known.
        """
        __tracebackhide__ = True

        def subject() -> Subject:
            refuse_keywords(unknown_keywords, self.__call__)
            call = Call(
                fn,
                args,
                reference=reference,
                kwargs=kwargs or {},
                inplace=inplace,
                order=order,
                tolerance=tolerance,
                output_dtype=output_dtype,
                rival=rival,
                items=items,
                flops=flops,
                bytes=bytes,
                percentiles=percentiles,
                model=model,
                recipe=recipe,
                parameters=parameters,
                check=check,
            )
            call = self._with_todays_inputs(call)
            if self._ranks is None:
                return CallSubject(call)
            from pytest_dlbench.benchmark.subjects.function_on_ranks import FunctionOnRanksSubject

            return FunctionOnRanksSubject(call, self._ranks)

        return self._runner.run(subject, takes_dl_input=isinstance(fn, Model) and fn.takes_dl_input)

    def fit(
        self,
        model: Any,
        data: Data,
        *,
        recipe: Recipe | None = None,
        batch: int | None = None,
        epochs: int = 1,
        epoch_size: int | None = None,
        target: float | None = None,
        seeds: int | None = None,
        sampler: Sampler = shuffled,
        reference: Any = None,
        check: bool = True,
    ) -> Result:
        """Check and time a training step of `model`, then train it on `data` with that step.

        The test needs `phases="train"`.

        Args:
            model: `dl_model`, a network of the zoo, a module, or a function that makes a module.
            data: `dl_data`, or a data set from `pytest_dlbench.datasets`.
            recipe: The optimizer and clipping. The default is the model's own, or SGD.
            batch: The samples in a step.
            epochs: With a `target`, the most that it may take.
            epoch_size: The samples in an epoch, if not the whole training set.
            target: The test accuracy at which a run stops, and which every seed has to reach.
            seeds: How many runs to make. The default is 5 with a `target`, and otherwise 1.
            sampler: The order in which to visit samples. See `pytest_dlbench.samplers`.
            reference: What the model should equal.
            check: False times and trains it unchecked.
        """
        __tracebackhide__ = True
        from pytest_dlbench.benchmark.subjects.fit import FitSubject
        from pytest_dlbench.benchmark.training.plan import TrainingPlan
        from pytest_dlbench.benchmark.training.setup import TrainingSetup

        def subject() -> Subject:
            self._require_one_process("fit", "On ranks, use dlbench.scheme.")
            plan = TrainingPlan(data, epochs, epoch_size, target, seeds, sampler)
            setup = TrainingSetup(model, plan, batch)
            return FitSubject(setup, setup.call(recipe, reference, check))

        return self._runner.run(subject)

    def optimizer(
        self,
        optimizer: Any,
        /,
        *weights: Input,
        reference: Update | None = None,
        rival: Any = None,
        check: bool = True,
    ) -> Result:
        """Check an optimizer against its rule, then time its step. The test needs `phases="train"`.

        Args:
            optimizer: A rule from `pytest_dlbench.optimizers`, or what makes your own optimizer.
            weights: The shape of each tensor. The default is one small transformer block.
            reference: The update rule that your own optimizer should follow.
            rival: Another optimizer with the same rule, or a dict of them, timed in alternation.
            check: False times it unchecked.
        """
        __tracebackhide__ = True
        from pytest_dlbench.benchmark.subjects.optimizer import OptimizerSubject

        def subject() -> Subject:
            self._require_one_process("optimizer", "On ranks, use dlbench.scheme.")
            return OptimizerSubject(Recipe(optimizer, reference=reference), weights, rival, check)

        return self._runner.run(subject)

    def transfer(self, direction: str, size: int, /) -> Result:
        """Check and time a copy of `size` bytes. The test needs `phases="forward"`.

        Args:
            direction: "host_to_device", "device_to_host" or "peer_to_peer".
            size: In bytes.
        """
        __tracebackhide__ = True
        from pytest_dlbench.benchmark.subjects.transfer import TransferSubject

        def subject() -> Subject:
            self._require_one_process("transfer", "On ranks, use dlbench.collective.")
            return TransferSubject(direction, size)

        return self._runner.run(subject)

    def collective(
        self, name: str, size: int, /, *, algorithm: Any = None, check: bool = True
    ) -> Result:
        """Check a collective against NumPy, then time it. The test needs `ranks=`.

        Args:
            name: "allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall", "sendrecv"
                or "pairs".
            size: The bytes of the largest buffer, or for "pairs" those of one message.
            algorithm: For "allreduce": one from `pytest_dlbench.algorithms`, a spec, or your own.
            check: False times it unchecked.
        """
        __tracebackhide__ = True
        from pytest_dlbench.benchmark.subjects.collective import CollectiveSubject

        def subject() -> Subject:
            ranks = self._require_ranks("collective")
            return CollectiveSubject(name, size, ranks, algorithm, check)

        return self._runner.run(subject)

    def scheme(
        self,
        scheme: Scheme,
        model: Any,
        data: Data | None = None,
        *,
        shape: Sequence[int] | None = None,
        recipe: Recipe | None = None,
        batch: int | None = None,
        epochs: int = 1,
        epoch_size: int | None = None,
        target: float | None = None,
        seeds: int | None = None,
        sampler: Sampler = shuffled,
        check: bool = True,
    ) -> Result:
        """Check and time a step under a scheme or a compressor. With `data`, train with it too.

        The test needs `ranks=` and `phases="train"`. The keywords not named here are those of
        `fit`, but that `batch` is one worker's.

        Args:
            scheme: From `pytest_dlbench.schemes` or `pytest_dlbench.compressors`.
            model: `dl_model`, a network of the zoo, a module, or a function that makes a module.
            data: What to train on.
            shape: A sample's, for a model that states none and has no data.
        """
        __tracebackhide__ = True
        from pytest_dlbench import datasets
        from pytest_dlbench.benchmark.subjects.scheme import SchemeSubject
        from pytest_dlbench.benchmark.training.plan import TrainingPlan
        from pytest_dlbench.benchmark.training.setup import TrainingSetup

        def subject() -> Subject:
            ranks = self._require_ranks("scheme")
            given = data or datasets.synthetic(shape=shape)
            plan = TrainingPlan(given, epochs, epoch_size, target, seeds, sampler)
            setup = TrainingSetup(model, plan, batch)
            return SchemeSubject(scheme, setup, ranks, recipe, trains=data is not None, check=check)

        return self._runner.run(subject)

    def _with_todays_inputs(self, call: Call) -> Call:
        """In a gate, the baseline's function is timed on the inputs of today's test."""
        adapter = frameworks.load(self._item.stash[VARIANT].cell.framework)
        args, kwargs = todays_inputs.exchange(self._item, adapter, call.fn, call.args, call.kwargs)
        return replace(call, args=args, kwargs=kwargs)

    def _require_ranks(self, method: str) -> Ranks:
        if self._ranks is None:
            raise DlbenchError(f"dlbench.{method} needs @pytest.mark.dlbench(ranks=2) on its test.")
        return self._ranks

    def _require_one_process(self, method: str, advice: str) -> None:
        if self._ranks:
            raise DlbenchError(f"dlbench.{method} runs in one process. {advice}")
