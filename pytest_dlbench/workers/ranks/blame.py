"""Says which rank stopped the others."""

import re
from collections.abc import Collection, Mapping

from pytest_dlbench.communication import name_ranks

# In the innermost frame of a rank that is waiting for its peers.
_COMMUNICATING = re.compile(
    r"torch/(distributed|autograd|futures|nn/parallel)|frameworks/\w+/distributed"
    r"|tensorflow/python/(eager|distribute)|\.wait\(\)"
    r"|\.((All|I)\w+|Bcast|Barrier|Reduce\w*|Gatherv?|Scatterv?|Send\w*|Recv|Wait\w*)\("
    r"|\b(comm|native|COMM_WORLD)\.\w+\("
)


def stuck(arrived: Collection[int], stacks: Mapping[int, list[str] | None], limit: str) -> str:
    """Args:
    arrived: The ranks that have finished, or that wait at dlbench's next meeting.
    stacks: The others' frames, or None for one that does not answer.
    """
    waiting = [r for r, stack in stacks.items() if stack and _COMMUNICATING.search(stack[-1])]
    if astray := [rank for rank in stacks if rank not in waiting]:
        verdict, shown = f"{name_ranks(astray)} hung, and did not go on in {limit}", astray
    elif arrived:
        verdict = (
            f"{name_ranks(arrived)} skipped a collective or a message: "
            f"{name_ranks(waiting)} still waited for it after {limit}"
        )
        shown = waiting
    else:
        verdict = f"{name_ranks(waiting)} all waited for {limit}, in collectives that do not match"
        shown = waiting
    places = (
        f"Rank {rank} is at:\n{''.join(stack)}".rstrip()
        if (stack := stacks[rank])
        else f"Rank {rank} does not answer."
        for rank in shown[:4]
    )
    return "\n".join([f"{verdict}.", *places])
