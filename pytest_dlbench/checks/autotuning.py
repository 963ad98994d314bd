"""Keeps autotuners from tuning during the check, and has each configuration take a turn."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from pytest_dlbench.adapter import Autotuners, Configuration
from pytest_dlbench.checks import examples
from pytest_dlbench.checks.arguments import Arguments
from pytest_dlbench.checks.examples import Example


class Autotuning:
    """Which configuration the kernel is made to use. An oracle keeps to the usual ones."""

    def __init__(self, autotuners: Autotuners) -> None:
        self._autotuners = autotuners
        self._forced: Configuration | None = None
        self._checked: set[Configuration] = set()
        self._first_examples: dict[int, Example] = {}

    def configurations(self) -> list[Configuration]:
        return list(dict.fromkeys(self._autotuners.configurations()))

    @contextmanager
    def held(self, is_kernel: bool, example: Example) -> Iterator[None]:
        with self._autotuners.held(is_kernel, self._forced if is_kernel else None):
            yield
        for configuration in self._autotuners.launched:
            self._first_examples.setdefault(configuration.tuner, example)

    def reaching(self, configuration: Configuration) -> list[Example]:
        """An example that reaches its autotuner, which may be launched for one layout alone."""
        example = self._first_examples.get(configuration.tuner)
        return [replace(example, timed_values=False)] if example else []

    @contextmanager
    def forcing(self, configuration: Configuration) -> Iterator[None]:
        self._forced = configuration
        self.forget_launches()
        try:
            yield
        finally:
            self._forced = None

    def has_launched(self, configuration: Configuration) -> bool:
        return configuration in self._checked or configuration in self._autotuners.launched

    def forget_launches(self) -> None:
        self._checked.update(self._autotuners.launched)
        self._autotuners.launched.clear()

    def describe_launches(self) -> str:
        """A forced configuration is named alone, since the others have passed without it."""
        launched = self._autotuners.launched
        if self._forced and (self._forced in launched or not launched):
            launched = [self._forced]
        return "; ".join(f"{one.kernel} with {one.settings}" for one in launched)

    def notes(self) -> list[str]:
        by_tuner: dict[int, list[Configuration]] = {}
        for configuration in self.configurations():
            by_tuner.setdefault(configuration.tuner, []).append(configuration)
        notes = []
        for own in by_tuner.values():
            checked = sum(map(self.has_launched, own))
            note = f"checked {checked} of {len(own)} configurations of {own[0].kernel}"
            if checked < len(own):
                note += ", and the others were ruled out"
            notes.append(note)
        return notes


def examples_for_configurations(
    arguments: Arguments, plan: Sequence[Example], timed: Example
) -> list[Example]:
    """A few examples, since each configuration is compiled afresh for each kind of size.

    They are smaller than a block, as long as can be in each dimension, short of the timed shape
    in all dimensions at once, and the timed shape itself.
    """
    on_host = [example for example in plan if not example.on_device]
    shapes = [example for example in on_host if example.only_tries_a_shape]
    chosen = [example for example in on_host if example.regime == examples.NEGATIVE][:1]
    for dim in arguments.dims if shapes else ():
        with_tails = [example for example in shapes if _has_tail(example, dim.name, timed)]
        chosen.append(max(with_tails or shapes, key=lambda example: example.sizes[dim.name]))
    if on_host:
        drawn = replace(on_host[0], sizes=timed.sizes)
        short = {
            dim.name: dim.nearest(timed.sizes[dim.name] - dim.multiple_of) for dim in arguments.dims
        }
        chosen += [replace(drawn, sizes=arguments.possible(short)), drawn]
    return list({repr((one.sizes, one.regime)): one for one in chosen}.values())


def _has_tail(example: Example, name: str, timed: Example) -> bool:
    """Blocks are powers of two, and the timed size has an example of its own."""
    size = example.sizes[name]
    return size != timed.sizes[name] and size.bit_count() > 1
