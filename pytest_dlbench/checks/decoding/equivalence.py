"""Whether the eager model gives with a cache what it gives without, and if not, why."""

import math
from collections.abc import Collection, Sequence, Set

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks.decoding.layerwise import (
    LayerwiseComparison,
    Mismatch,
    Site,
    token_errors,
)
from pytest_dlbench.checks.decoding.prompts import Prompts
from pytest_dlbench.checks.decoding.running import LanguageModel
from pytest_dlbench.checks.faults import Fault, beyond
from pytest_dlbench.checks.model.passes import name_of
from pytest_dlbench.decoding import KeywordDecoder, NotCausal

# A router that holds its own product may round a near tie the other way. That strikes one token in
# thousands, so never the same one in this many draws. A fault in a cache stays where it is.
_DRAWS = 3
# More than this share of a call's tokens is no such accident, whichever tokens they are.
_WIDESPREAD = 0.25

# The causes that a failure tells apart.
_CACHE = "cached decoding differs from the full forward pass"
_PADDING = "a row depends on its padding"
_OTHER_ROWS = "a row depends on the other rows of its batch"


class EquivalenceCheck:
    """For a model that is loaded. `limit` is on each token's error in each layer."""

    def __init__(self, model: LanguageModel, rng: np.random.Generator, limit: float) -> None:
        self._model = model
        self._rng = rng
        self._limit = limit
        self.worst_error = 0.0

    def require(self, like: Prompts) -> None:
        """Raises `Fault` if it differs on drawn prompts of this shape, or `NotCausal`."""
        mismatches = self._lasting_mismatches(like)
        if mismatches and self._have_an_effect({one.site for one in mismatches}, like):
            if not _quantises_input(mismatches[0].site):
                self._require_causal(like)
            raise self._fault(mismatches[0], like)

    def _mismatches(self, like: Prompts) -> list[Mismatch]:
        comparison = LayerwiseComparison(self._model, like.redrawn(self._rng), self._limit)
        self.worst_error = max(self.worst_error, comparison.worst_error)
        return comparison.mismatches

    def _lasting_mismatches(self, like: Prompts) -> Sequence[Mismatch]:
        lasting = [(one, _suspects(one)) for one in self._mismatches(like)]
        for _ in range(_DRAWS - 1):
            if not lasting:
                break
            again = {(one.site, one.start): _suspects(one) for one in self._mismatches(like)}
            common = [(one, was & again.get((one.site, one.start), False)) for one, was in lasting]
            lasting = [(one, tokens) for one, tokens in common if tokens.any()]
        return [one for one, _ in lasting]

    def _have_an_effect(self, sites: Set[Site], like: Prompts) -> bool:
        """Whether anything else depends on how these differ. Scores may be masked afterwards."""
        if Site() in sites:
            return True
        drawn = like.redrawn(self._rng)

        def other_errors(left_alone: Collection[Site]) -> dict[Site, float]:
            errors = LayerwiseComparison(self._model, drawn, self._limit, left_alone).total_errors
            return {site: error for site, error in errors.items() if site not in sites}

        return other_errors(()) != other_errors(sites)

    def _require_causal(self, like: Prompts) -> None:
        """Two sequences that begin alike have to begin with the same logits."""
        first, second = (like.redrawn(self._rng).tokens[0] for _ in range(2))
        shared = max(like.slots // 2, 1)
        second[:shared] = first[:shared]
        model = self._model
        with model.eagerly():
            logits = [model.case.adapter.to_numpy(model.forward(one)) for one in (first, second)]
        if np.median(token_errors(logits[0][:, :shared], logits[1][:, :shared])) > self._limit:
            raise NotCausal("in its forward pass, a token's logits depend on later tokens")

    def _fault(self, first: Mismatch, like: Prompts) -> Fault:
        site = first.site
        place = name_of(site.computed_by)
        call = f"decode step {first.start - like.depth + 1}" if first.start else "the prompt"
        how_wrong = beyond(first.error, self._limit) if math.isfinite(first.error) else "not finite"
        cause = self._cause(first, like)
        return Fault(
            cause,
            f"the first difference is in {place}, at token {first.token} of row {first.row} "
            f"({call}). There {site.description} is {how_wrong}",
            tensor=f"{site.description} in {place}",
            evidence=lambda: (first.got, first.expected),
            advice=self._advice(cause, site),
        )

    def _advice(self, cause: str, site: Site) -> str:
        if _quantises_input(site):
            return (
                "That layer quantises its input. With one scale for the whole tensor, each token "
                "depends on all others in the call, and no cache can give what the full pass does. "
                "Use a scale for each token, or accept the difference with tolerance=."
            )
        decoder = self._model.decoder
        takes_no_positions = isinstance(decoder, KeywordDecoder) and not decoder.takes_positions
        if cause is _PADDING and takes_no_positions:
            return "It takes no position_ids, so it has to count positions by attention_mask."
        return ""

    def _cause(self, first: Mismatch, like: Prompts) -> str:
        """Runs the smallest batch, without the row's padding and then with it."""

        def differs_alone(padding: int) -> bool:
            rows = [padding] * self._model.fewest_rows
            alone = like.resized(rows, like.depth, like.slots - like.depth)
            return bool(self._mismatches(alone))

        padding = int(like.padding[first.row])
        if differs_alone(0):
            return _CACHE
        if padding and differs_alone(padding):
            return _PADDING
        return _OTHER_ROWS if like.batch > 1 else _CACHE


def _quantises_input(site: Site) -> bool:
    return bool(site.computed_by and site.computed_by.input_step)


def _suspects(mismatch: Mismatch) -> Array:
    outside = mismatch.outside
    return np.ones_like(outside) if outside.mean() > _WIDESPREAD else outside
