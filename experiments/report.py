"""A report of 1,000 runs of 200 benchmarks: `python -m experiments.report RUN.json`.

The runs are copies of a real one, whose entries are repeated and given other times.
"""

import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

RUNS, BENCHMARKS = 1000, 200


def write(template: Path, folder: Path, runs: int = RUNS, benchmarks: int = BENCHMARKS) -> None:
    document, rng = json.loads(template.read_text()), np.random.default_rng(0)
    entries = []
    for index, entry in enumerate(islice(cycle(document.pop("benchmarks")), benchmarks)):
        entry = json.loads(json.dumps(entry)) | {"fullname": f"{entry['fullname']}{index}"}
        entry["extra_info"]["dlbench"]["timing"]["median"] = "MEDIAN"
        entries.append((entry["stats"]["median"], json.dumps(entry).split('"MEDIAN"')))
    for run in range(runs):
        document["datetime"] = f"2026-01-01T{run // 60:02}:{run % 60:02}:00+00:00"
        document["dlbench"]["source"]["commit"] = rng.bytes(20).hex()
        texts = []
        for index, (seconds, parts) in enumerate(entries):
            seconds *= rng.lognormal(0, 0.02) * (
                1.1 if index % 10 == 0 and run > 4 * index + 50 else 1
            )
            texts.append(
                json.dumps({"value": seconds, "low": seconds * 0.99, "high": seconds * 1.01}).join(
                    parts
                )
            )
        text = f'{{"benchmarks": [{",".join(texts)}], {json.dumps(document)[1:]}'
        (folder / f"{run:04}.json").write_text(text)


def main(template: Path, folder: Path) -> None:
    write(template, folder)
    size, page = sum(file.stat().st_size for file in folder.iterdir()), folder / "report.html"
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "pytest_dlbench", "report", folder, "--html", page], check=True
    )
    seconds, peak = (
        time.perf_counter() - start,
        resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss,
    )
    print(f"{size / 1e9:.1f} GB of files: {seconds:.1f} s and {peak / 1e3:.0f} MB")
    print(f"a page of {page.stat().st_size / 1e6:.1f} MB")
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        tab.goto(page.as_uri())
        tab.fill("#filter", "slower")
        rows = tab.locator("tr.worse:visible").count()
        print(f"filtered to {rows} rows after {time.perf_counter() - start:.1f} s")
        tab.locator("td button:visible").first.click()
        tab.wait_for_selector(".chosen svg")
        print(f"a trend drawn after {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
