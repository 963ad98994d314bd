"""What a run leaves behind: records, the files that hold them, baselines, and their commits."""
