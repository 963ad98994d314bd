"""What this machine can run and measure, and what to do about what it cannot."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """`is_problem` is for what is broken, and not for what is merely absent."""

    subject: str
    text: str
    advice: str = ""
    is_problem: bool = False
