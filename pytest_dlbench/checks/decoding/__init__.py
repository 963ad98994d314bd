"""The check of a causal language model's prefill and decode, on top of its forward check."""

from pytest_dlbench.checks.decoding.checker import DecodingChecker
from pytest_dlbench.checks.decoding.prompts import require_tokens
from pytest_dlbench.checks.decoding.running import LanguageModel

__all__ = ["DecodingChecker", "LanguageModel", "require_tokens"]
