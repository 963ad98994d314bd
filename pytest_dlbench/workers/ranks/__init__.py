"""Groups of ranks: where they run, how they start, and which one is to blame when they stop."""
