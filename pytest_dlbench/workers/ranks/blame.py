"""Says which rank stopped the others."""

import re
from collections.abc import Collection, Iterable, Mapping

# In the innermost frame of a rank that is waiting for its peers.
_COMMUNICATING = re.compile(
    r"torch/(distributed|autograd|futures|nn/parallel)|frameworks/\w+/distributed"
    r"|tensorflow/python/(eager|distribute)|\.wait\(\)"
    r"|\.((All|I)\w+|Bcast|Barrier|Reduce\w*|Gatherv?|Scatterv?|Send\w*|Recv|Wait\w*)\("
    r"|\b(comm|native|COMM_WORLD)\.\w+\("
)


def listed(ranks: Iterable[int]) -> str:
    *most, last = map(str, sorted(ranks))
    return f"ranks {', '.join(most)} and {last}" if most else f"rank {last}"


def stuck(arrived: Collection[int], stacks: Mapping[int, list[str] | None], limit: str) -> str:
    """Args:
    arrived: The ranks that have finished, or that wait at dlbench's next meeting.
    stacks: The others' frames, or None for one that does not answer.
    """
    waiting = [r for r, stack in stacks.items() if stack and _COMMUNICATING.search(stack[-1])]
    if astray := [rank for rank in stacks if rank not in waiting]:
        verdict, shown = f"{listed(astray)} hung, and did not go on in {limit}", astray
    elif arrived:
        verdict = (
            f"{listed(arrived)} skipped a collective or a message: {listed(waiting)} still waited "
            f"for it after {limit}"
        )
        shown = waiting
    else:
        verdict = f"{listed(waiting)} all waited for {limit}, in collectives that do not match"
        shown = waiting
    places = (
        f"Rank {rank} is at:\n{''.join(stack)}".rstrip()
        if (stack := stacks[rank])
        else f"Rank {rank} does not answer."
        for rank in shown[:4]
    )
    return "\n".join([f"{verdict}.", *places])
