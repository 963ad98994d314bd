"""Decides which configuration a Triton autotuner launches, so that it does not tune."""

import copy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from pytest_dlbench.adapter import Configuration

# What an autotuner passes over while it tunes. Some releases lack some of them.
_RULED_OUT = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")
# The interpreter has no such errors. A `static_assert` fails in the function of this name.
_INTERPRETED_STATIC_ASSERT = "_new_static_assert"
# On a stand-in for a method or a configuration, the attribute that holds what it stands for.
_ORIGINAL = "_dlbench_original"


class _NotTuned(Exception):
    """The autotuner has no choice for these arguments yet."""


class TritonAutotuners:
    """The autotuners that one kernel launches."""

    def __init__(self) -> None:
        self.launched: list[Configuration] = []
        self._tuners: list[Any] = []
        self._best_before: dict[Any, Any] = {}

    def configurations(self) -> Sequence[Configuration]:
        return [
            self._configuration(tuner, config) for tuner in self._tuners for config in tuner.configs
        ]

    @contextmanager
    def held(self, is_kernel: bool, forced: Configuration | None) -> Iterator[None]:
        module = sys.modules.get("triton.runtime.autotuner")
        if module is None:
            yield
            return
        # An oracle may be run while the kernel's calls are held.
        outer = module.Autotuner.run
        original = vars(outer).get(_ORIGINAL, outer)

        def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            if len(tuner.configs) == 1:
                return original(tuner, *args, **kwargs)
            self._best_before.setdefault(tuner, getattr(tuner, "best_config", None))
            if is_kernel and tuner not in self._tuners:
                self._tuners.append(tuner)
            launch = _Launch(original, tuner, args, kwargs)
            result = launch.run(self._config_of(tuner, forced), self._best_before[tuner])
            if is_kernel:
                self._note(self._configuration(tuner, _original(tuner.best_config)))
            return result

        setattr(run, _ORIGINAL, original)
        module.Autotuner.run = run
        try:
            yield
        finally:
            module.Autotuner.run = outer
            self._restore()

    def _note(self, configuration: Configuration) -> None:
        if configuration not in self.launched:
            self.launched.append(configuration)

    def _restore(self) -> None:
        for tuner, config in self._best_before.items():
            if config is None:
                vars(tuner).pop("best_config", None)
            else:
                tuner.best_config = config
        self._best_before.clear()

    def _config_of(self, tuner: Any, forced: Configuration | None) -> Any:
        for config in tuner.configs if forced else ():
            if self._configuration(tuner, config) == forced:
                return config
        return None

    @staticmethod
    def _configuration(tuner: Any, config: Any) -> Configuration:
        settings = ", ".join(f"{name}={value}" for name, value in config.all_kwargs().items())
        return Configuration(tuner.base_fn.__name__, settings, tuner=id(tuner))


class _Launch:
    """One launch. It goes through copies of the autotuner, which keeps its own cache as it is."""

    def __init__(
        self, run: Callable[..., Any], tuner: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._run = run
        self._tuner = tuner
        self._args = args
        self._kwargs = kwargs

    def run(self, forced: Any, preferred: Any) -> Any:
        """With the forced configuration, the cached one, the preferred one, or any that works."""
        admitted = self._after_pruning()
        admitted.sort(key=lambda config: not _is_same(config, preferred))
        attempts: list[Callable[[], Any]] = [
            *(partial(self._with, config) for config in admitted if _is_same(config, forced)),
            self._as_cached,
            *(partial(self._with, config) for config in admitted),
        ]
        for attempt in attempts[:-1]:
            try:
                return attempt()
            except Exception as error:
                if not (isinstance(error, _NotTuned) or _is_ruled_out(error)):
                    raise
        return attempts[-1]()

    def _after_pruning(self) -> list[Any]:
        """Pruning may change the configurations that it is given, so it gets its own."""
        tuner = copy.copy(self._tuner)
        tuner.configs = [_copy_config(config) for config in tuner.configs]
        tuner.nargs = dict(zip(tuner.arg_names, self._args, strict=False))
        return list(tuner.prune_configs(dict(self._kwargs)))

    def _as_cached(self) -> Any:
        tuner = copy.copy(self._tuner)
        tuner.prune_configs = _refuse_to_tune
        return self._through(tuner)

    def _with(self, config: Any) -> Any:
        tuner = copy.copy(self._tuner)
        tuner.configs = [config]
        return self._through(tuner)

    def _through(self, tuner: Any) -> Any:
        result = self._run(tuner, *self._args, **self._kwargs)
        # A wrapper may read this, to learn how many partial sums the kernel has written.
        self._tuner.best_config = tuner.best_config
        return result


def _refuse_to_tune(kwargs: object) -> NoReturn:
    """An autotuner prunes only when it is about to tune."""
    raise _NotTuned


def _copy_config(config: Any) -> Any:
    other = copy.copy(config)
    vars(other).update(vars(config), kwargs=dict(config.kwargs))
    setattr(other, _ORIGINAL, config)
    return other


def _original(config: Any) -> Any:
    return getattr(config, _ORIGINAL, config)


def _is_same(config: Any, other: Any) -> bool:
    return other is not None and _original(config).all_kwargs() == other.all_kwargs()


def _is_ruled_out(error: BaseException | None) -> bool:
    while error is not None:
        if type(error).__name__ in _RULED_OUT:
            return True
        frames = traceback.walk_tb(error.__traceback__)
        if any(frame.f_code.co_name == _INTERPRETED_STATIC_ASSERT for frame, _ in frames):
            return True
        error = error.__cause__
    return False
