"""How well steps are found: `python -m experiments.steps`.

Each kind of noise gets flat series, series with a 10% step, and series that creep by 15%. Their
lengths are 30 to 300 runs, and a step has at least eight runs on each side.
"""

import numpy as np
from scipy import signal

from pytest_dlbench.compare import trends

SERIES = 1000
# The deviation of a run's log time, the share of runs that something held up, and how alike
# neighbouring runs are.
NOISE = {
    "1%": (0.01, 0, 0),
    "2%": (0.02, 0, 0),
    "2%, with 3% of runs 10 to 80% slower": (0.02, 0.03, 0),
    "2%, with those and with spells": (0.02, 0.03, 0.5),
    "3%": (0.03, 0, 0),
    "3%, with those and with spells": (0.03, 0.03, 0.5),
    "5%": (0.05, 0, 0),
}


def flat(rng, spread, spikes, alike):
    count = int(rng.integers(30, 301))
    shocks = rng.normal(0, spread * (1 - alike**2) ** 0.5, count + 20)
    logs = signal.lfilter([1], [1, -alike], shocks)[20:]
    return np.exp(logs) * np.where(rng.random(count) < spikes, rng.uniform(1.1, 1.8, count), 1)


def main():
    rng = np.random.default_rng(2027)
    print("| Noise | Steps within one commit | Flat with a step | Flat with creep | Creep found |")
    for name, noise in NOISE.items():
        counts = np.zeros(4)
        for _ in range(SERIES):
            times = flat(rng, *noise)
            quiet, at = trends.find(times), int(rng.integers(8, len(times) - 7))
            stepped = trends.find(times * np.where(np.arange(len(times)) >= at, 1.1, 1))
            crept = trends.find(times * np.linspace(1, 1.15, len(times)))
            located = any(abs(step.at - at) <= 1 for step in stepped.steps)
            counts += located, bool(quiet.steps), bool(quiet.creep), bool(crept.creep)
        print(f"| {name} | {' | '.join(f'{count / SERIES:.1%}' for count in counts)} |")


if __name__ == "__main__":
    main()
