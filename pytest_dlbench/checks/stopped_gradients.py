"""Keeps finite differences from seeing a slope that stock code leaves out of its gradient."""

from contextlib import AbstractContextManager, nullcontext

from pytest_dlbench.adapter import Adapter, SupportsOperatorControl, supports


class HeldValues:
    """The values that a pass stops gradients at, such as those of an embedding's padding row.

    It holds nothing in a framework that does not show them.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._stopped = (
            adapter.stopped_gradients() if supports(adapter, SupportsOperatorControl) else None
        )

    @property
    def found(self) -> bool:
        return self._stopped is not None and self._stopped.found

    def recording(self) -> AbstractContextManager[None]:
        """Around one pass at the point whose gradient is checked."""
        return self._stopped.recording() if self._stopped else nullcontext()

    def holding(self) -> AbstractContextManager[None]:
        """Around one pass a step away from it."""
        return self._stopped.holding() if self._stopped and self.found else nullcontext()
