"""The explanation of a slowdown as sentences, which a failure, Markdown and the page share."""

from pytest_dlbench.report import units
from pytest_dlbench.report.escaping import for_markdown, for_terminal
from pytest_dlbench.results.records import Cause, Explanation, Total


def times(explanation: Explanation) -> str | None:
    old, new = explanation.old_seconds, explanation.new_seconds
    if old is None or new is None:
        return None
    return f"A call took {units.seconds(old, 3)}, and now takes {units.seconds(new, 3)}."


def cause(found: Cause) -> str:
    return f"+{units.seconds(found.seconds)}: {found.text}"


def remarks(explanation: Explanation) -> list[str]:
    """What follows the causes: how far they go, the totals that differ, and what is missing."""
    lines = []
    if explanation.falls_short and explanation.causes:
        lines.append(
            "What was found does not account for the slowdown: it adds up to "
            f"{explanation.accounted:.0%} of it."
        )
    elif explanation.falls_short:
        lines.append(
            "What was found does not account for the slowdown: no difference between the "
            "profiles stands out from their noise."
        )
    if changed := list(filter(None, map(_change, explanation.totals))):
        lines.append(f"Also changed: {'; '.join(changed)}.")
    if explanation.reason:
        label = "No causes were looked for" if explanation.accounted is None else "Note"
        lines.append(f"{label}: {explanation.reason}.")
    return lines


def traces(explanation: Explanation) -> list[str]:
    kept = {"The baseline's trace": explanation.old_trace, "Today's trace": explanation.new_trace}
    return [f"{label}: {path}" for label, path in kept.items() if path]


def for_failure(explanation: Explanation) -> list[str]:
    numbered = [f"  {place}. {cause(one)}" for place, one in enumerate(explanation.causes, 1)]
    lines = [times(explanation), *numbered, *remarks(explanation), *traces(explanation)]
    return [for_terminal(line) for line in lines if line]


def markdown(test_id: str, explanation: Explanation) -> list[str]:
    lines = ["", f"#### Why {for_markdown(test_id)} is slower", ""]
    if both_times := times(explanation):
        lines += [for_markdown(both_times), ""]
    for place, one in enumerate(explanation.causes, 1):
        lines.append(f"{place}. {for_markdown(cause(one))}")
    lines.append("")
    return lines + [
        f"- {for_markdown(one)}" for one in (*remarks(explanation), *traces(explanation))
    ]


def _change(total: Total) -> str | None:
    """None if the two amounts read the same."""
    show = units.size if total.unit == "bytes" else "{:g}".format
    old, new = show(total.old), show(total.new)
    return f"{total.name} from {old} to {new}" if old != new else None
