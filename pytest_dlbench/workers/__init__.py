"""Worker processes: what they are told, how they take turns, and how they start and end.

`repetition` and `contests` decide what to run, the `scheduler` gives the turns, and the
`supervisor` owns the processes. What the samples mean is decided in `compare`.
"""
