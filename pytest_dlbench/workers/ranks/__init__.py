"""Ranks as their parent sees them: where they start, and who is to blame when they stop."""
