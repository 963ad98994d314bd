"""How many planted faults each check catches, and how many correct operators it rejects.

    python -m experiments.scorecard [--seeds N] [--jobs N] [--only REGEX]

The usual checks are used as torch's own tests use them: `gradcheck` on a small float64 input, and
`allclose` of outputs and gradients against the reference at the timed shape. They exist for the
torch entries only, and not for those about memory.
"""

import argparse
import math
import multiprocessing
import os
import re
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from typing import Any

from rich.console import Console
from rich.table import Table

from experiments.catalogue.entry import Entry, Op
from pytest_dlbench import Choice, Derived, Dim, Input, Offsets, frameworks
from pytest_dlbench.checks import search
from pytest_dlbench.checks.arguments import tree
from pytest_dlbench.dims import DimExpression, Size, dims_in, size_at

OURS = ("dlbench", "no reference")
THEIRS = ("gradcheck", "fast mode", "allclose")
_TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}


def entries() -> list[tuple[bool, Entry]]:
    """Each with whether it is faulty."""
    from experiments.catalogue import (
        torch_combinations,
        torch_correct,
        torch_declarations,
        torch_faults,
        torch_memory,
    )

    faults, correct = [*torch_faults.fault], [*torch_correct.correct]
    if find_spec("tensorflow"):
        from experiments.catalogue import tensorflow_ops

        faults += tensorflow_ops.fault
        correct += tensorflow_ops.correct
    faults += torch_memory.fault + torch_combinations.fault + torch_declarations.fault
    correct += torch_memory.correct + torch_combinations.correct + torch_declarations.correct
    if find_spec("triton"):
        from experiments.catalogue import triton_ops

        faults += triton_ops.fault
        correct += triton_ops.correct
    return [*((True, entry) for entry in faults), *((False, entry) for entry in correct)]


def _needs_its_sizes(spec: Any) -> bool:
    return isinstance(spec, Input) and spec.has_structure


def _whole_numbers(spec: Input, shape: list[int], size: Callable[[Size], int]) -> Any:
    import torch

    if spec.mask:
        return torch.rand(shape) < 0.5
    if isinstance(spec, Offsets):
        return torch.linspace(0, size(spec.total), shape[0]).int()
    low, high = int(spec.low or 0), size(spec.integers)
    if spec.distinct:
        return low + torch.randperm(high - low)[: math.prod(shape)].view(shape)
    return torch.randint(low, high, shape, dtype=getattr(torch, spec.dtype or "int64"))


def _tensors(made: Op, dtype: Any, small: bool) -> tuple[Any, list[Any]]:
    import torch

    # Weights fix the plain ints, and so do values that depend on each other.
    keeps_ints = isinstance(made.fn, torch.nn.Module) or any(map(_needs_its_sizes, made.args))
    floats = []

    def size(dim: Size) -> int:
        if isinstance(dim, int):
            return min(dim, 4) if small and not keeps_ints else dim
        sizes = {one.name: one.nearest(4) if small else one.size for one in dims_in(dim)}
        return size_at(dim, sizes)

    def fill(_: str, spec: Any) -> Any:
        """As in a test that is written by hand, a `Choice` has one value and segments are even."""
        if isinstance(spec, Choice):
            return tree.replace(spec.values[0], fill)
        if isinstance(spec, Derived):
            return spec.fn(*tree.replace(spec.sources, fill))
        if isinstance(spec, Dim | DimExpression):
            return size(spec)
        if not isinstance(spec, Input):
            return spec.to(dtype, copy=True) if isinstance(spec, torch.Tensor) else spec
        shape = [size(dim) for dim in spec.dims]
        if not spec.floating:
            return _whole_numbers(spec, shape, size)
        if spec.dtype == "fp8_e4m3":
            return torch.randn(shape).to(torch.float8_e4m3fn)
        values = torch.randn(shape) if spec.low is None else torch.rand(shape) + spec.low
        floats.append(values.to(dtype).requires_grad_())
        return floats[-1]

    return tree.replace([made.args, made.options.get("kwargs", {})], fill), floats


def _outputs(fn: Any, arguments: Any, floats: list[Any], given: Any) -> tuple[Any, ...]:
    stand_ins = {id(old): new.clone() for old, new in zip(floats, given, strict=True)}
    args, kwargs = tree.replace(arguments, lambda _, leaf: stand_ins.get(id(leaf), leaf))
    return tuple(leaf.value for leaf in tree.leaves(frameworks.load("torch"), fn(*args, **kwargs)))


def _gradcheck(made: Op, precision: str, fast: bool) -> None:
    import torch

    fn = made.fn.double() if isinstance(made.fn, torch.nn.Module) else made.fn
    arguments, floats = _tensors(made, torch.float64, small=True)
    # Batched gradients and undefined ones are torch's own conventions, not questions of value.
    options = {"fast_mode": fast, "check_undefined_grad": False}
    torch.autograd.gradcheck(lambda *x: _outputs(fn, arguments, floats, x), floats, **options)


def _allclose(made: Op, precision: str) -> None:
    import torch

    dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    arguments, floats = _tensors(made, dtype, small=False)
    if isinstance(made.fn, torch.nn.Module):
        made.reference.load_state_dict(made.fn.state_dict())
    results = []
    for fn in (made.fn, made.reference):
        weights = list(fn.to(dtype).parameters()) if isinstance(fn, torch.nn.Module) else []
        torch.manual_seed(0)
        outputs = _outputs(fn, arguments, floats, floats)
        tracked = [output for output in outputs if output.requires_grad]
        upstream = [torch.randn_like(output) for output in tracked]
        sources = [*floats, *weights]
        gradients = tracked and torch.autograd.grad(
            tracked, sources, upstream, materialize_grads=True
        )
        results.append([*outputs, *gradients])
    for got, expected in zip(*results, strict=True):
        tolerance = _TOLERANCES[precision]
        assert torch.allclose(got.double(), expected.double(), tolerance, tolerance)


def _rejects(check: Callable[[], None]) -> bool:
    try:
        check()
    except Exception:
        return True
    return False


def score(index: int, seeds: int) -> dict[str, int]:
    """On how many seeds each check rejected this entry."""
    import torch

    warnings.simplefilter("ignore")
    search.SHRINK_SECONDS = 0  # Shrinking changes the message, never the verdict.
    entry = entries()[index][1]
    # With no guard zones, a write out of bounds would corrupt this process's heap.
    has_usual_checks = entry.framework == "torch" and entry.kind != "memory"
    counts = dict.fromkeys(OURS + THEIRS if has_usual_checks else OURS, 0)
    for seed in range(seeds):
        torch.manual_seed(seed)
        for column, with_reference in zip(OURS, (True, False), strict=True):
            counts[column] += entry.failure(seed, with_reference) is not None
        if has_usual_checks:
            for column, fast in (("gradcheck", False), ("fast mode", True)):
                counts[column] += _rejects(
                    lambda f=fast: _gradcheck(entry.make(), entry.precision, f)
                )
            counts["allclose"] += _rejects(lambda: _allclose(entry.make(), entry.precision))
    return counts


def _total(scores: list[dict[str, int]], column: str, least: int) -> str:
    tried = [counts[column] for counts in scores if column in counts]
    return f"{sum(count >= least for count in tried)}/{len(tried)}" if tried else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--only", default="", help="a pattern for the entries' names")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", TF_NUM_INTRAOP_THREADS="1", TF_CPP_MIN_LOG_LEVEL="3")
    chosen = {i: pair for i, pair in enumerate(entries()) if re.search(options.only, pair[1].name)}
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        scores = dict(
            zip(chosen, pool.map(score, chosen, [options.seeds] * len(chosen)), strict=True)
        )
    console = Console(width=130)
    for faulty, title in ((True, "Faults caught"), (False, "Correct operators rejected")):
        table = Table("entry", "kind", *OURS, *THEIRS, title=f"{title}, of {options.seeds} seeds")
        rows = [(entry, scores[i]) for i, (bad, entry) in chosen.items() if bad == faulty]
        for entry, counts in rows:
            table.add_row(entry.name, entry.kind, *(str(counts.get(c, "")) for c in OURS + THEIRS))
        table.add_section()
        least = options.seeds if faulty else 1
        for framework in ("torch", "tensorflow"):
            own = [counts for entry, counts in rows if entry.framework == framework]
            totals = (_total(own, column, least) for column in OURS + THEIRS)
            table.add_row(f"{framework}, on {'every' if faulty else 'any'} seed", "", *totals)
        console.print(table)


if __name__ == "__main__":
    main()
