"""Worker processes: where they run, how they take turns, and how they end."""
