"""The backward pass in evaluation mode, which frozen layers and fine-tuning use.

Correct code need not have one: cuDNN's recurrent layers raise, and a fused path may record nothing.
So whichever gradients it does give are checked, and the rest are named in a note.
"""

from collections.abc import Callable
from dataclasses import replace

from pytest_dlbench.adapter import Adapter, is_out_of_memory
from pytest_dlbench.checks.request import Outcome, Request


def with_available_gradients(
    adapter: Adapter, run: Callable[[Request], Outcome], request: Request
) -> Request:
    """`request` with only the sources to which `run` gives a gradient, which may be none."""
    try:
        outcome = run(request)
    except Exception as error:
        if is_out_of_memory(adapter, error):
            raise
        return replace(request, sources=())
    sources = tuple(name for name in request.sources if name not in outcome.missing)
    untracked = outcome.outputs.keys() - outcome.tracked if outcome.tracked else set()
    return replace(request, sources=sources, constant=request.constant | untracked)


def notes(asked: Request, available: Request) -> list[str]:
    """What the record says about the gradients that evaluation mode lacks."""
    if not available.sources:
        return ["no backward pass in evaluation mode"]
    if lacking := len(asked.sources) - len(available.sources):
        return [f"{lacking} of {len(asked.sources)} gradients are absent in evaluation mode"]
    return []
