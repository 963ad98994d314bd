"""How many of PyTorch's own operator samples the check rejects, in fp32 and bf16.

    python -m experiments.opinfo [--samples N] [--only REGEX] [--seed N]

Each sample is checked twice: alone, and with the operator as its own reference. It is called as
torch's gradient tests call it, which keeps a symmetric matrix symmetric and drops the signs of
eigenvectors. The samples need `expecttest`. The end of the output lists what was left out, and why.
"""

import argparse
import random
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from pytest_dlbench import check
from pytest_dlbench.checks import search

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
NAMES = {torch.float64: "fp64", torch.float16: "fp16"} | {t: name for name, t in DTYPES.items()}


@dataclass
class Score:
    """The checks so far by precision, and the operators that were left out by reason."""

    checks: Counter[str] = field(default_factory=Counter)
    rejections: Counter[str] = field(default_factory=Counter)
    operators: set[str] = field(default_factory=set)
    rejected: set[str] = field(default_factory=set)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def show(self) -> None:
        for reason, names in self.left_out.items():
            print(f"Left out, since {reason}: {', '.join(dict.fromkeys(names))}")
        print(f"{len(self.operators)} operators. Rejected: {', '.join(sorted(self.rejected))}")
        for precision, count in self.checks.items():
            rejections = self.rejections[precision]
            print(f"{precision}: {rejections} of {count} rejected ({rejections / count:.2%})")


@dataclass(frozen=True)
class Sample:
    """One of an operator's samples, as a call."""

    number: int
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def results(self) -> list[torch.Tensor]:
        """The floating-point tensors that it returns, with complex numbers as pairs."""
        args, kwargs = tree_map(_copied, (self.args, self.kwargs))
        return _floats(tree_map(_as_real, self.fn(*args, **kwargs)))


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _as_real(value: Any) -> Any:
    return value.real if isinstance(value, torch.Tensor) and value.is_complex() else value


def _floats(tree: Any) -> list[torch.Tensor]:
    return [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and t.is_floating_point()]


def samples(op: Any, dtype: torch.dtype, gradients: bool, seed: int) -> Iterator[Sample]:
    """All of them, in a drawn order, since the first is often a scalar."""
    given = list(enumerate(op.sample_inputs("cpu", dtype, requires_grad=gradients)))
    random.Random(f"{op.full_name} {seed}").shuffle(given)
    for number, sample in given:

        def fn(*args: Any, finish: Any = sample.output_process_fn_grad, **kwargs: Any) -> Any:
            return finish(op.gradcheck_wrapper(op.op, *args, **kwargs))

        yield Sample(number, fn, (sample.input, *sample.args), sample.kwargs)


def why_unusable(sample: Sample) -> str | None:
    """Plain torch decides this, so that the check has no say in what it is scored on."""
    if not _floats((sample.args, sample.kwargs)):
        return "it takes no floating-point tensor"
    try:
        results = sample.results()
    except Exception:
        return "torch raises on its samples"
    if any(t.layout == torch.strided and t.isnan().any() for t in results):
        return "its samples give NaN"
    return None


def rejection(sample: Sample, precision: str, **options: Any) -> str | None:
    others = [t.dtype for t in sample.results() if t.dtype != DTYPES[precision]]
    try:
        check(
            sample.fn,
            *sample.args,
            kwargs=sample.kwargs,
            precision=precision,
            output_dtype=NAMES.get(others[0]) if others else None,
            framework="torch",
            **options,
        )
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).splitlines()[:2])}"
    return None


def score_operator(op: Any, precision: str, options: argparse.Namespace, score: Score) -> None:
    dtype = DTYPES[precision]
    gradients = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    label = f"{op.full_name} {precision}"
    used = 0
    reason: str | None = "it has no samples"
    for sample in samples(op, dtype, gradients, options.seed):
        if reason := why_unusable(sample):
            continue
        itself = lambda *args, fn=sample.fn, **kwargs: fn(*args, **kwargs)  # noqa: E731
        for how, reference in (("alone", None), ("with a reference", itself)):
            score.checks[precision] += 1
            setup = {"reference": reference, "gradients": gradients, "seed": options.seed}
            if message := rejection(sample, precision, **setup):
                score.rejections[precision] += 1
                score.rejected.add(op.full_name)
                print(f"{label}, sample {sample.number}, {how}: {message}", flush=True)
        score.operators.add(op.full_name)
        used += 1
        if used == options.samples:
            break
    if reason and not used:
        score.left_out[reason].append(op.full_name)


def main() -> None:
    from torch.testing._internal import common_methods_invocations as database

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1, help="for each operator and precision")
    parser.add_argument("--only", default="", help="a pattern for the operator's name")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    search.SHRINK_SECONDS = 0
    # torch's tests reseed inside a random operator, which would undo the check's own seeding.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    score = Score()
    for op in database.op_db:
        if not re.search(options.only, op.full_name):
            continue
        precisions = [name for name, t in DTYPES.items() if t in op.supported_dtypes("cpu")]
        if not precisions:
            score.left_out["it takes neither dtype on a CPU"].append(op.full_name)
        elif op.has_nondeterministic_output:
            score.left_out["it returns memory that was never written"].append(op.full_name)
        elif op.name in ("as_strided", "as_strided_copy"):
            score.left_out["it is meant to read the storage, in any layout"].append(op.full_name)
        else:
            for precision in precisions:
                score_operator(op, precision, options, score)
    score.show()


if __name__ == "__main__":
    main()
