"""Drops the samples that a throttled card has slowed, and lets the card recover."""

from collections.abc import Callable

# Seconds. The card is left alone for longer each time that it has not recovered.
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 0.5


class Throttling:
    """What throttling has done to one engine's samples.

    Attributes:
        dropped: How many went. None if the device does not tell.
        slowed: Whether one was kept all the same, because time was up.
    """

    def __init__(
        self, is_throttled: Callable[[], bool | None], sleep: Callable[[float], None]
    ) -> None:
        self._is_throttled = is_throttled
        self._sleep = sleep
        self._pause = _FIRST_PAUSE
        self.dropped: int | None = None
        self.slowed = False

    def drops_last_sample(self, seconds_left: float) -> bool:
        throttled = self._is_throttled()
        if throttled is None:
            return False
        if self.dropped is None:
            self.dropped = 0
        if not throttled:
            self._pause = _FIRST_PAUSE
            return False
        if seconds_left <= 0:
            self.slowed = True
            return False
        self.dropped += 1
        self._sleep(min(self._pause, seconds_left))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return True
