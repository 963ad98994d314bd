"""Whether the methods for large tensors give the host's verdicts on the whole catalogue.

    python -m experiments.large_scorecard [--seeds N] [--only REGEX]

Each entry is checked as it is, and with plain ints for its `Dim`s. The thresholds are lowered, so
that the catalogue's own sizes count as large.
"""

import argparse
import itertools
import os
import re
import warnings
from collections import Counter

from experiments import scorecard
from experiments.catalogue.as_large import as_large
from pytest_dlbench.checks import search


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern for the entries' names")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", TF_NUM_INTRAOP_THREADS="1", TF_CPP_MIN_LOG_LEVEL="3")
    warnings.simplefilter("ignore")
    search.SHRINK_SECONDS = 0  # Shrinking changes the message, never the verdict.
    counts: Counter[str] = Counter()
    for faulty, entry in scorecard.entries():
        if not re.search(options.only, entry.name):
            continue
        forms = {"Dims": entry, "ints": entry.with_plain_ints()}
        for seed, form, reference in itertools.product(range(options.seeds), forms, (True, False)):
            with as_large():
                failure = forms[form].failure(seed, reference)
            counts["checks"] += 1
            # Plain ints, or the lack of a reference, hide some faults from the host too.
            if bool(failure) == faulty or bool(forms[form].failure(seed, reference)) != faulty:
                continue
            verdict = "faults lost" if faulty else "correct operators rejected"
            counts[verdict] += 1
            print(f"{verdict}: {entry.name}, {form}, {seed=}, {reference=}\n{failure or ''}")
    kinds = ("checks", "faults lost", "correct operators rejected")
    print(", ".join(f"{counts[kind]} {kind}" for kind in kinds))


if __name__ == "__main__":
    main()
