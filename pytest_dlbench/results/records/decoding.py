"""What a language model's prefill or decode adds to a result."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Decoding:
    """One call of prefill or of decode, in a language model's terms.

    Attributes:
        batch: The number of prompts.
        depth: Their length with padding, which is the number of slots that a decode step reads.
        tokens: The tokens of one call: the prompts' without padding, or one for each row.
        cache_bytes: What the cache holds after the prompts. One of a fixed size has a slot more.
        tokens_per_second: Over the whole batch.
        time_to_first_token: The time of prefill. None in a result of decode.
        time_per_token: The time of a step, which gives each row a token. None in one of prefill.
    """

    batch: int
    depth: int
    tokens: int
    cache_bytes: int
    tokens_per_second: float | None = None
    time_to_first_token: float | None = None
    time_per_token: float | None = None

    def timed(self, phase: str, seconds: float) -> "Decoding":
        """With the figures that follow from the time of one call."""
        return replace(
            self,
            tokens_per_second=self.tokens / seconds,
            time_to_first_token=seconds if phase == "prefill" else None,
            time_per_token=seconds if phase == "decode" else None,
        )
