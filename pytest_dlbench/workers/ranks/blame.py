"""Says which rank stopped the others."""

import re
import signal
from collections.abc import Collection, Mapping

from pytest_dlbench.communication import name_ranks
from pytest_dlbench.workers.processes import WorkerProcesses, describe_exit
from pytest_dlbench.workers.watchdog import GRACE_SECONDS, Replies, Watchdog

# In the innermost frame of a rank that is waiting for its peers.
_COMMUNICATING = re.compile(
    r"torch/(distributed|autograd|futures|nn/parallel)|frameworks/\w+/distributed"
    r"|tensorflow/python/(eager|distribute)|\.wait\(\)"
    r"|\.((All|I)\w+|Bcast|Barrier|Reduce\w*|Gatherv?|Scatterv?|Send\w*|Recv|Wait\w*)\("
    r"|\b(comm|native|COMM_WORLD)\.\w+\("
)
_MOST_STACKS_SHOWN = 4


def explain(
    replies: Replies, processes: WorkerProcesses, watchdog: Watchdog, timeout: float
) -> str:
    """Why the ranks gave no common answer. Those that hang may be aborted, to learn where."""
    if replies.dead:
        return _died(replies, processes)
    if replies.not_passed:
        rank, answer = next(iter(replies.not_passed.items()))
        who = f"rank {rank} of {replies.size}"
        if answer.failure:
            return f"{who} failed.\n{answer.failure}"
        return f"{who} skipped the test, and others did not: {answer.summary}"
    arrived = {*replies.answers, *replies.meeting}
    if len(arrived) == replies.size:
        return f"{name_ranks(replies.answers)} left the test, while others were still in it."
    stacks = watchdog.stacks([rank for rank in range(replies.size) if rank not in arrived])
    text = stuck(arrived, stacks, f"{timeout:g} s (--dl-timeout)")
    for rank, stack in stacks.items():
        if stack is None:
            processes.abort(rank)
            processes.exit_status(rank, GRACE_SECONDS)
            text += f"\n{processes.output(rank)}"
    return text.strip()


def _died(replies: Replies, processes: WorkerProcesses) -> str:
    statuses = {rank: processes.exit_status(rank, GRACE_SECONDS) for rank in replies.dead}
    # gloo aborts a rank whose peer has gone, so one that died otherwise is the cause.
    causes = [rank for rank, status in statuses.items() if status != -signal.SIGABRT]
    rank = (causes or replies.dead)[0]
    status = statuses[rank]
    how = "died" if status is None else describe_exit(status)
    return f"rank {rank} of {replies.size} {how}.\n{processes.output(rank)}".strip()


def stuck(arrived: Collection[int], stacks: Mapping[int, list[str] | None], limit: str) -> str:
    """Tell a rank that hangs from one that skipped a collective, and show where they are.

    Args:
        arrived: The ranks that have finished, or that wait at dlbench's next meeting.
        stacks: The others' frames, or None for one that does not answer.
    """
    waiting = [r for r, stack in stacks.items() if stack and _COMMUNICATING.search(stack[-1])]
    hung = [rank for rank in stacks if rank not in waiting]
    if hung:
        cause = f"{name_ranks(hung)} hung, and did not go on in {limit}"
    elif arrived:
        cause = (
            f"{name_ranks(arrived)} skipped a collective or a message: "
            f"{name_ranks(waiting)} still waited for it after {limit}"
        )
    else:
        cause = f"{name_ranks(waiting)} all waited for {limit}, in collectives that do not match"
    shown = (hung or waiting)[:_MOST_STACKS_SHOWN]
    return "\n".join([f"{cause}.", *(_place(rank, stacks[rank]) for rank in shown)])


def _place(rank: int, stack: list[str] | None) -> str:
    if not stack:
        return f"Rank {rank} does not answer."
    return f"Rank {rank} is at:\n{''.join(stack)}".rstrip()
