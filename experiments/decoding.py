"""Prefill and decode: planted faults, stock architectures, and the time beside a plain loop's.

    python -m experiments.decoding faults
    python -m experiments.decoding architectures [--count 60] [--skip N] [MODEL_TYPE ...]
    python -m experiments.decoding time

It needs transformers, and for the architectures timm.
An architecture counts if `generate` can run it at a small size. Where the
check fails one, `generate` is compared with the model's forward pass, with no part of dlbench.
"""

import argparse
import copy
import inspect
import os
import random
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice, product
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import torch.nn.functional as F
import transformers
from rich.console import Console
from rich.table import Table
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pytest_dlbench import CheckFailed, Dim, Input, check, frameworks, zoo
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.run import run
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.checks import summary
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.settings import Cell, TimingSettings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
DEPTH = 128
ROUNDS = 9
# A small model's special tokens are moved above these.
ORDINARY_TOKENS = 90
# `generate` in fp32 is this close to the forward pass, or the model is wrong.
SAME_LOGITS = 1e-4
SMOL_LM2 = {
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def tokens(vocabulary: int, depth: int = DEPTH) -> Input:
    return Input(Dim("batch", 2), Dim("seq", depth), integers=vocabulary)


def verdict(model: Any, spec: Input, precision: str, seed: int, **options: Any) -> str:
    """Empty if the check passes, and else the first line of what it says."""
    try:
        check(model, spec, precision=precision, seed=seed, **{"phases": "decode"} | options)
    except (CheckFailed, DlbenchError) as error:
        return str(error).splitlines()[0]
    return ""


# Planted faults. Each is in one attention layer of transformers' Llama, and changes its keywords.


def small_llama() -> Any:
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


class Altered:
    """Stands in for a cache, and changes the keys and values that go into it."""

    def __init__(self, cache: Any, change: Callable[..., tuple[Any, Any]]) -> None:
        self._cache = cache
        self._change = change

    def update(self, key: Any, value: Any, index: int, *args: Any, **kwargs: Any) -> Any:
        changed = self._change(key, value, self._cache.layers[index])
        return self._cache.update(*changed, index, *args, **kwargs)


def position_off_by_one(model: Any, keywords: dict[str, Any], name: str) -> None:
    if keywords["hidden_states"].shape[1] == 1:
        rotary = model.model.rotary_emb.forward  # Not through its hooks, where it is easy to see.
        later = keywords["position_ids"] + 1
        keywords["position_embeddings"] = rotary(keywords["hidden_states"], later)


def stale_slot(model: Any, keywords: dict[str, Any], name: str) -> None:
    def repeat_the_last(key: Any, value: Any, layer: Any) -> tuple[Any, Any]:
        return layer.keys[:, :, -1:], layer.values[:, :, -1:]

    if keywords["hidden_states"].shape[1] == 1:
        keywords[name] = Altered(keywords[name], repeat_the_last)


def keys_off(model: Any, keywords: dict[str, Any], name: str) -> None:
    keywords[name] = Altered(keywords[name], lambda key, value, layer: (key * 1.03, value))


def padding_attended_to(model: Any, keywords: dict[str, Any], name: str) -> None:
    keywords["attention_mask"] = None


def rows_mixed(model: Any, keywords: dict[str, Any], name: str) -> None:
    keywords[name] = Altered(keywords[name], lambda key, value, layer: (key.roll(1, 0), value))


FAULTS = (position_off_by_one, stale_slot, keys_off, padding_attended_to, rows_mixed)
CONDITIONS: dict[str, Callable[[Any, int, torch.dtype], bool]] = {
    "always": lambda x, slots, timed: True,
    "in the timed dtype alone": lambda x, slots, timed: x.dtype == timed,
    "at the timed depth alone": lambda x, slots, timed: slots >= DEPTH,
}


def planted(fault: Callable[..., None], condition: str, precision: str, layer: int) -> Any:
    model = small_llama()
    attention = model.model.layers[layer].self_attn
    forward = attention.forward

    def faulty(**keywords: Any) -> Any:
        name = "cache" if "cache" in keywords else "past_key_values"
        x, cache = keywords["hidden_states"], keywords[name]
        slots = x.shape[1] + cache.get_seq_length(layer) if cache is not None else 0
        if slots and CONDITIONS[condition](x, slots, DTYPES[precision]):
            fault(model, keywords, name)
        return forward(**keywords)

    attention.forward = faulty
    model.config.use_cache = False  # So that the forward check has nothing to find.
    return model


def faults(options: argparse.Namespace) -> None:
    # The timed prompts have padding, or a fault in its handling at their depth would not count.
    mask = torch.ones(2, DEPTH, dtype=torch.int64)
    mask[1, : DEPTH // 4] = 0
    table = Table("fault", "present", *(f"caught and named in {name}" for name in DTYPES))
    for fault, condition in product(FAULTS, CONDITIONS):
        cells = []
        for precision in DTYPES:
            named = 0
            for seed in range(options.seeds):
                torch.manual_seed(seed)
                layer = seed % 3
                model = planted(fault, condition, precision, layer)
                said = verdict(model, tokens(256), precision, seed, kwargs={"attention_mask": mask})
                named += f"first difference is in layer model.layers.{layer}.self_attn (" in said
            cells.append(f"{named} of {options.seeds}")
        table.add_row(fault.__name__.replace("_", " "), condition, *cells)
    Console(width=120).print(table)


# Stock architectures.


def small_model(model_type: str) -> Any:
    from experiments import small_models  # It needs timm, which the other parts do not.

    cls = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    config = small_models.small_config(cls.config_class())
    for name, value in (("is_decoder", True), ("is_encoder_decoder", False)):
        if hasattr(config, name):
            setattr(config, name, value)
    return small_models.built_if_small(lambda: cls(config)).eval()


def generate_error(model: Any, padding: int) -> float:
    """How far the logits of `generate` are from those of the forward pass on each row alone."""
    prompts = torch.randint(3, ORDINARY_TOKENS, (2, 12))
    mask = torch.ones_like(prompts)
    mask[1, :padding] = 0
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "use_cache": True}
    settings |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    errors = []
    with torch.no_grad():
        made = model.generate(prompts, attention_mask=mask, **settings)
        for row, first in enumerate((0, padding)):
            got = torch.stack(made.logits)[:, row].float()
            full = model(made.sequences[row, None, first:-1], use_cache=False).logits[0, -4:]
            errors.append(float((got - full.float()).norm() / full.float().norm()))
    return max(errors)


def working_models(names: list[str]) -> Iterator[tuple[str, Any]]:
    for name in names:
        try:
            torch.manual_seed(0)
            model = small_model(name)
            generate_error(model, 0)
        except Exception as error:
            print(f"{name} does not count: {summary(error)[:100]}", flush=True)
        else:
            yield name, model


def outcome(model: Any, precision: str, seed: int) -> tuple[str, str]:
    """What kind of outcome the check has, and what was said."""
    try:
        generate_error(copy.deepcopy(model).to(DTYPES[precision]), 0)
    except Exception as error:
        return "does not run without the check", summary(error)
    spec = tokens(ORDINARY_TOKENS, 24)
    said = verdict(model, spec, precision, seed)
    if not said:
        return "passes", ""
    if "takes no cache" in said or "returns no cache" in said:
        return "has no cache", said
    if verdict(model, spec, precision, seed, phases="forward"):
        return "fails its forward check", said
    try:
        errors = [generate_error(model, padding) for padding in (0, 5)]
    except Exception as error:
        return "fails, and generate raises", f"{said} {summary(error)}"
    said += f" [generate is off by {errors[0]:.1e}, and with padding by {errors[1]:.1e}]"
    return "fails, as generate does" if max(errors) > SAME_LOGITS else "FAILS ALONE", said


def architectures(options: argparse.Namespace) -> None:
    names = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    random.Random(options.draw).shuffle(names)
    drawn = working_models(options.names or names)
    counts: Counter[tuple[str, str]] = Counter()
    for name, model in islice(drawn, options.skip, options.skip + options.count):
        for precision, seed in product(DTYPES, range(options.seeds)):
            kind, said = outcome(model, precision, seed)
            counts[precision, kind] += 1
            print(f"{name} {precision} seed {seed}: {kind}. {said}", flush=True)
    for (precision, kind), count in sorted(counts.items()):
        print(f"{precision}, {kind}: {count}")


# The time beside a plain loop's.


def our_step(model: Any, vocabulary: int) -> float:
    cell = Cell("torch", "cpu", "fp32", "decode")
    settings = BenchmarkSettings(
        frameworks.load("torch"), cell, ["decode"], 0, TimingSettings(max_time=0.5)
    )
    result = run(CallSubject(Call(model, [tokens(vocabulary)], check=False)), settings)
    return result.decoding.time_per_token


def loop_step(step: Callable[[Any, Any], tuple[Any, Any]], vocabulary: int) -> float:
    """The median step of greedy generation, from 16 tokens before the timed depth to 16 after."""
    times = []
    with torch.no_grad():
        logits, cache = step(torch.randint(vocabulary, (2, DEPTH - 16)), None)
        for _ in range(33):
            token = logits[:, -1:].argmax(-1)
            start = time.perf_counter()
            logits, cache = step(token, cache)
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def transformers_step(model: Any) -> Callable[[Any, Any], tuple[Any, Any]]:
    takes = inspect.signature(model.forward).parameters
    name = "cache" if "cache" in takes else "past_key_values"

    def step(new: Any, cache: Any) -> tuple[Any, Any]:
        output = model(new, use_cache=True, **{name: cache})
        return output.logits, output[name]

    return step


def zoo_step(network: Any) -> Callable[[Any, Any], tuple[Any, Any]]:
    """The zoo's llama as one function on its weights, with a cache that is allocated once."""
    weights = {name: torch.tensor(array) for name, array in network.weights().items()}
    table = weights["embedding.weight"]
    heads, kv_heads, depth, layers = 8, 2, 64, 4
    angles = torch.arange(2 * DEPTH)[:, None] * 1e4 ** (torch.arange(0, depth, 2) / -depth)
    cosines, sines = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], -1)

    def normed(x: Any, prefix: str) -> Any:
        return F.rms_norm(x, x.shape[-1:], weights[f"{prefix}.norm.weight"], 1e-5)

    def step(new: Any, cache: Any) -> tuple[Any, Any]:
        start, buffers = cache or (0, torch.zeros(layers, 2, len(new), kv_heads, 2 * DEPTH, depth))
        end = start + new.shape[1]
        cos, sin = cosines[start:end], sines[start:end]
        x = table[new]
        for index, (keys, values) in enumerate(buffers):
            block = f"body.blocks.{index}.attention.body"
            qkv = F.linear(normed(x, block), weights[f"{block}.qkv.weight"])
            by_head = qkv.unflatten(2, (-1, depth)).transpose(1, 2)
            query, key, value = by_head.split([heads, kv_heads, kv_heads], 1)
            query, key = (y * cos + y.roll(depth // 2, -1) * sin for y in (query, key))
            keys[:, :, start:end], values[:, :, start:end] = key, value
            y = F.scaled_dot_product_attention(
                query, keys[:, :, :end], values[:, :, :end], is_causal=not start, enable_gqa=True
            )
            x = x + F.linear(y.transpose(1, 2).flatten(2), weights[f"{block}.out.weight"])
            block = f"body.blocks.{index}.mlp.body"
            gate, up = F.linear(normed(x, block), weights[f"{block}.up.weight"]).chunk(2, -1)
            x = x + F.linear(F.silu(gate) * up, weights[f"{block}.down.weight"])
        return F.linear(normed(x[:, -1:], "body"), table), (end, buffers)

    prompt = torch.randint(len(table), (2, 9))
    got, _ = step(prompt[:, 8:], step(prompt[:, :8], None)[1])
    expected = network.reference([prompt.numpy()], network.weights(), False)[:, 8:]
    torch.testing.assert_close(got, torch.tensor(expected).float(), atol=1e-3, rtol=1e-3)
    return step


def times(options: argparse.Namespace) -> None:
    network = zoo.MODELS["llama"].describe()
    llama = small_llama().eval()
    large = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOL_LM2)).eval()
    cases = {
        "a tiny Llama of transformers": (llama, transformers_step(llama), 256),
        "one of the size of SmolLM2-135M": (large, transformers_step(large), large.vocab_size),
        "the zoo's llama": (network, zoo_step(network), network.vocabulary),
    }
    table = Table("model", "decode", "a plain loop", "ratio", "range")
    for name, (model, step, vocabulary) in cases.items():
        pairs = [(our_step(model, vocabulary), loop_step(step, vocabulary)) for _ in range(ROUNDS)]
        medians = (f"{statistics.median(side) * 1e3:.3g} ms" for side in zip(*pairs, strict=True))
        ratios = [ours / theirs for ours, theirs in pairs]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        table.add_row(name, *medians, f"{statistics.median(ratios):.2f}", spread)
    Console(width=120).print(table)


def main() -> None:
    parts = {"faults": faults, "architectures": architectures, "time": times}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*", help="model types, such as llama, for no draw")
    parser.add_argument("--count", type=int, default=60, help="of architectures that run")
    parser.add_argument("--skip", type=int, default=0, help="so many that run are passed over")
    parser.add_argument("--draw", type=int, default=0, help="the seed of their order")
    parser.add_argument("--seeds", type=int, default=3, help="for each fault or architecture")
    options = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    parts[options.part](options)


if __name__ == "__main__":
    main()
