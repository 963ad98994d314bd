"""Checks third-party models that have parts which refuse float64, as they ship and with a fault.

    python -m experiments.narrow_parts [--seeds N] [--only REGEX] [--precision fp32] [--no-faults]

The mixtures of experts are transformers'. With liger-kernel installed, a Llama also gets Liger's
kernels, under Triton's interpreter. The fault is a gradient that is 5% too large in one such part.
"""

import argparse
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from experiments.liger import load_liger
from pytest_dlbench import CheckFailed, Dim, Input, check

TOKENS = Input(Dim("batch", 2), Dim("seq", 8), integers=256)
SIZES = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": None,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": LOCAL_EXPERTS,
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": EXPERTS | {"head_dim": 16},
    "olmoe": EXPERTS,
    "phimoe": LOCAL_EXPERTS,
    "granitemoe": LOCAL_EXPERTS,
    "gpt_oss": LOCAL_EXPERTS | {"head_dim": 16},
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


def stock(kind: str, **options: Any) -> torch.nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_liger(**kernels: bool) -> torch.nn.Module:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    model = stock("llama")
    none = dict.fromkeys(["rope", "rms_norm", "swiglu", "fused_linear_cross_entropy"], False)
    apply_liger_kernel_to_llama(model=model, **none | kernels)
    return model


def models() -> Iterator[tuple[str, Callable[[], torch.nn.Module], str]]:
    """Each with the end of the name of the part that gets the fault."""
    for kind, options in MIXTURES.items():
        yield kind, partial(stock, kind, **options), ".experts"
    if find_spec("liger_kernel"):
        # Liger also patches transformers' own classes, so each of these includes the one before.
        yield "liger_norm", partial(with_liger, rms_norm=True), "input_layernorm"
        every = {"rms_norm": True, "swiglu": True, "rope": True}
        yield "liger_all", partial(with_liger, **every), "input_layernorm"


def plant(model: torch.nn.Module, ending: str) -> str:
    name, part = [(n, part) for n, part in model.named_modules() if n.endswith(ending)][-1]
    right = part.forward
    part.forward = lambda x, *others, **named: right(x + 0.05 * (x - x.detach()), *others, **named)
    return name


def outcome(model: torch.nn.Module, precision: str, seed: int, planted: str | None) -> str:
    try:
        found = check(model, TOKENS, precision=precision, seed=seed)
    except CheckFailed as failed:
        if planted and f"layer {planted} " in str(failed):
            return "named"
        return f"FAILED: {str(failed).splitlines()[0]}"
    if planted:
        return "MISSED"
    notes = [note for note in found.notes if "refuse float64" in note]
    kinds = sorted(set(re.findall(r"\((\w+)\)", " ".join(notes))))
    return f"passed with power {found.power:.2%}, as kernels: {', '.join(kinds) or 'none'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", default="")
    parser.add_argument("--precision", action="append")
    parser.add_argument("--no-faults", action="store_true")
    options = parser.parse_args()
    if find_spec("liger_kernel"):
        load_liger()
    for name, build, ending in models():
        if not re.search(options.only, name):
            continue
        # Triton's interpreter cannot compute in bf16.
        half = "fp16" if name.startswith("liger") else "bf16"
        for precision in options.precision or ["fp32", half]:
            for seed in range(options.seeds):
                for is_wrong in [False] if options.no_faults else [False, True]:
                    torch.manual_seed(seed)
                    model = build()
                    planted = plant(model, ending) if is_wrong else None
                    start = time.process_time()
                    text = outcome(model, precision, seed, planted)
                    seconds = time.process_time() - start
                    print(f"{name} {precision} seed {seed}: {text} ({seconds:.1f} s)", flush=True)


if __name__ == "__main__":
    main()
