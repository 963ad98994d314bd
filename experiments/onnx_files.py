"""Which ONNX files are timed, of those that onnx and onnxruntime ship and of three real exports.

python -m experiments.onnx_files [--download] [--held-back | --all] [--seconds 60] [WORD ...]

A file that is not timed is shown with its message, so that the cause can be judged.
"""

import argparse
import signal
import time
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime

from pytest_dlbench import frameworks
from pytest_dlbench.benchmark import models
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.run import run
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.errors import CheckFailed, DlbenchError
from pytest_dlbench.settings import Cell, TimingSettings

# Each with its repository, its file and its --dl-input.
DOWNLOADS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", (16,)),
    "minilm_quantized": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", (16,)),
    "piper": (
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        (16,),
    ),
}
# These were first run once the check was written. Two of them then led to fixes.
HELD_BACK = {
    "light_shufflenet",
    "light_inception_v1",
    "test_expand_shape_model4",
    "test_sequence_model2",
    "test_sequence_model5",
    "test_sequence_model8",
    "test_strnorm_model_monday_empty_output",
    "test_shrink",
    "minilm_quantized",
}


class OutOfTime(BaseException):
    """Not an `Exception`, which the check would take for the file's own."""


def shipped_files() -> dict[str, Path]:
    data = Path(onnx.__file__).parent / "backend/test/data"
    datasets = Path(onnxruntime.__file__).parent / "datasets"
    files = {path.stem: path for path in sorted(datasets.glob("*.onnx"))}
    files |= {path.parent.name: path for path in sorted(data.glob("simple/*/model.onnx"))}
    return files | {path.stem: path for path in sorted(data.glob("light/*.onnx"))}


def outcome_of(path: Path, sample: tuple[int, ...] | None, seed: int) -> tuple[str, str]:
    model = models.find(str(path), Path(), sample)
    cell = Cell("onnxruntime", "cpu", "fp32", "forward")
    adapter = frameworks.load("onnxruntime")
    settings = BenchmarkSettings(adapter, cell, ["forward"], seed, TimingSettings(max_time=0.02))
    try:
        check = run(CallSubject(Call(model, ())), settings).check
    except CheckFailed as failed:
        return "called wrong" if failed.failure.tensor else "refused", str(failed)
    except DlbenchError as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", repr(error)
    except OutOfTime:
        return "out of time", ""
    assert check is not None
    facts = f"error {check.worst_error:.1e}", check.against, *check.left_out, *check.notes
    return "timed", "; ".join(facts)


def _stop(*_: object) -> None:
    raise OutOfTime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the files with one of these in their names")
    parser.add_argument("--download", action="store_true", help="add the exports, 180 MB")
    parser.add_argument("--held-back", action="store_true", help="only the files held back")
    parser.add_argument("--all", action="store_true", help="the files held back too")
    parser.add_argument("--seconds", type=int, default=60, help="the limit for each file")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    files = shipped_files()
    signal.signal(signal.SIGALRM, _stop)
    counts: Counter[str] = Counter()
    for name in [*files, *(DOWNLOADS if options.download else ())]:
        is_named = not options.words or any(word in name for word in options.words)
        if not (is_named and (options.all or (name in HELD_BACK) == options.held_back)):
            continue
        sample = None
        if name in DOWNLOADS:
            from huggingface_hub import hf_hub_download

            repository, file, sample = DOWNLOADS[name]
            files[name] = Path(hf_hub_download(repository, file))
        start = time.perf_counter()
        signal.alarm(options.seconds)
        outcome, detail = outcome_of(files[name], sample, options.seed)
        signal.alarm(0)
        counts[outcome] += 1
        seconds = time.perf_counter() - start
        print(f"{name}: {outcome} ({seconds:.1f} s) {' '.join(detail.split())}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))


if __name__ == "__main__":
    main()
