"""Counts and traces of what a call does in torch."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from pytest_dlbench.frameworks.torch import state
from pytest_dlbench.frameworks.torch.subclasses import PlainOperators

# A mixture's experts: each row is multiplied with one matrix of a stack. torch has no formula for
# its own operator, and the second is what transformers has in its place.
_GROUPED_PRODUCTS = ("_grouped_mm", "grouped_mm_fallback")


def products(run: Callable[[], object]) -> list[int] | None:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils.flop_counter import flop_registry

    found: list[int] = []

    class CountProducts(TorchDispatchMode):  # type: ignore[no-untyped-call]
        """Notes the FLOPs of each operator that torch has a formula for."""

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **(kwargs or {}))
            # torch's own counter also tracks modules, and fails on one given a view of a weight.
            if formula := flop_registry.get(func.overloadpacket):
                found.append(formula(*args, **(kwargs or {}), out_val=result))
            elif func.overloadpacket.__name__ in _GROUPED_PRODUCTS and args[1].ndim == 3:
                found.append(2 * args[0].numel() * args[1].shape[-1])
            return result

    with ExitStack() as stack:
        # The counter does not see into fused attention and recurrent kernels.
        for backend in (torch.backends.mkldnn, torch.backends.cudnn):
            stack.callback(state.set_flag, backend, "enabled", backend.enabled)
            state.set_flag(backend, "enabled", False)
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.no_grad())
        stack.enter_context(PlainOperators())
        stack.enter_context(CountProducts())  # type: ignore[no-untyped-call]
        run()
    return [flops for flops in found if flops]


def trace(run: Callable[[], object], path: Path) -> Path:
    with torch.profiler.profile(record_shapes=True) as profile:
        run()
    file = path.with_name(f"{path.name}.json")
    profile.export_chrome_trace(str(file))
    return file
