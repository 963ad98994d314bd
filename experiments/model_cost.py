"""What the check of a real model costs, in time and in memory beyond the user's own weights.

    python -m experiments.model_cost [pretrained] [depth]

It needs transformers, and `pretrained` downloads three models. Each case has a process of its own.
"""

import time
from collections.abc import Callable
from typing import Any

import torch

from experiments.check_cost import in_a_process, run_named_parts
from pytest_dlbench import CheckFailed, Dim, Input, check
from pytest_dlbench.timing import memory_growth

_PRETRAINED = {
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
}
_BATCH = 2
_TOKENS = 16


def _measured(run: Callable[[], object]) -> tuple[float, int]:
    start = time.perf_counter()
    grown = memory_growth(run)
    return time.perf_counter() - start, grown


def _check(model: Any, precision: str, gradients: bool = True) -> tuple[float, int]:
    check(torch.sin, Input(2))  # Imports are not the check's cost.
    # Weights that are mapped from a file take no memory until they are read.
    for weight in model.parameters():
        weight.data = weight.data.clone()
    tokens = Input(Dim("batch", _BATCH), Dim("seq", _TOKENS), integers=model.config.vocab_size)
    return _measured(lambda: check(model, tokens, precision=precision, gradients=gradients))


def _pretrained(name: str, precision: str) -> str:
    import transformers

    model = getattr(transformers, _PRETRAINED[name]).from_pretrained(name, dtype=torch.float32)
    try:
        seconds, grown = _check(model, precision)
    except CheckFailed as failed:
        return f"FAILED: {failed}"
    each = grown / model.num_parameters()
    return f"{seconds:.1f} s, {grown / 1e9:.2f} GB, {each:.1f} bytes for each parameter"


def pretrained() -> None:
    for name in _PRETRAINED:
        for precision in ("fp32", "bf16"):
            in_a_process(f"{name}, {precision}", _pretrained, name, precision)


def _llama(layers: int) -> Any:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=1024,
        intermediate_size=4096,
        num_attention_heads=16,
        num_hidden_layers=layers,
    )
    return transformers.LlamaForCausalLM(config)


def _of_depth(layers: int, gradients: bool) -> str:
    model = _llama(layers)
    seconds, grown = _check(model, "fp32", gradients)
    beyond = grown - 4 * model.num_parameters()
    return (
        f"{model.num_parameters() / 1e6:.0f} million parameters, {seconds:.0f} s, "
        f"{grown / 1e9:.2f} GB, which is {beyond / 1e9:.2f} GB beyond the weights that it runs on"
    )


def depth() -> None:
    """The largest weight takes 0.03 GB in float64 at every depth."""
    for gradients in (False, True):
        for layers in (2, 8, 32):
            phase = "backward" if gradients else "forward"
            in_a_process(f"{layers} layers, {phase}", _of_depth, layers, gradients)


if __name__ == "__main__":
    run_named_parts(__doc__, pretrained, depth)
