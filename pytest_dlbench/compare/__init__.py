"""Every rule that says whether something is slower. Numbers go in, and verdicts come out."""
