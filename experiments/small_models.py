"""The architectures of the installed transformers and timm, in a drawn order and made small.

A name is `hf:MODEL_TYPE` or `timm:MODEL`. Only sizes are changed, by the names that they go by.
"""

import dataclasses
import inspect
import random
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any
from unittest import mock

import timm
import torch
import transformers
from transformers.models.auto import modeling_auto

from pytest_dlbench import Dim, Input

MOST_PARAMETERS = 1_500_000
BATCH = Dim("batch", 2)
TOKENS = 12
VOCABULARY = 96
WIDTH = 32

# A model type is built with the first of these heads that it has.
HEADS = ("FOR_MASKED_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_CAUSAL_LM_")
HEADS += ("FOR_IMAGE_CLASSIFICATION_", "")
# The most that a number in a transformers config may be, by the first pattern that its name fits.
HF_LIMITS = {
    r".*vocab_size.*": VOCABULARY,
    r".*_token_(id|index)|(pad|bos|eos|unk|mask)_index": VOCABULARY - 1,
    r"(.*_)?(num|n)_(.*_)?layers?|(en|de)coder_layers|depths?": 2,
    r"(.*_)?heads?": 2,
    r"(.*_)?(head_dim|head_size|d_kv|d_head|kv_channels|lora_rank)": WIDTH // 2,
    r"rotary_dim|state_size|.*d_state|chunk_size": 8,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|dff|d_inner|n_inner|mlp_dim)": 2 * WIDTH,
    r".*(hidden_sizes?|hidden_dims?|embed_dims?|embedding_(size|dim)|emb_dim|d_model)": WIDTH,
    r"dim|n_embd|d_embed|conv_dim|projection_(dim|size)|.*_width": WIDTH,
    r"(.*_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|top_k_experts": 2,
    r"n_group|topk_group": 1,
    r".*max_position_embeddings|n_positions": 64,
    r"image_size": 64,
}
TIMM_DEPTHS = r"depths?|layers|num_blocks|block_config|num_repeat|d|k_sec|block_per_stage"
TIMM_WIDTHS = (
    r"(embed_|base_|head_)?dims?|(stem_|out_|mid_)?(chs|channels|widths?)|c|num_features"
    r"|head_hidden_size|stem_size|growth_rate|w0|wa|stage_(conv|out)_chs"
)


@dataclass
class Model:
    """A module with the arguments that it is called with."""

    module: torch.nn.Module
    args: list[Input] = field(default_factory=list)
    kwargs: dict[str, Input] = field(default_factory=dict)


def drawn_names(seed: int) -> list[str]:
    """Two of transformers' model types, then a model from one of timm's families, and so on."""
    rng = random.Random(seed)
    types = sorted({name for head in HEADS for name in _classes(head)})
    families = timm.list_modules()
    rng.shuffle(types)
    rng.shuffle(families)
    hf = [f"hf:{name}" for name in types]
    members = filter(None, (timm.list_models(module=family) for family in families))
    others = [f"timm:{rng.choice(names)}" for names in members]
    return [name for three in zip_longest(hf[::2], hf[1::2], others) for name in three if name]


def candidates(name: str) -> Iterator[Model]:
    """Ways to build and call it, the likeliest first. Not all of them need work."""
    library, _, architecture = name.partition(":")
    return _hf_candidates(architecture) if library == "hf" else _timm_candidates(architecture)


def preload(name: str) -> None:
    """Import its code. If that fails, building it will say why."""
    library, _, architecture = name.partition(":")
    if library == "hf":
        with suppress(Exception):
            _hf_class(architecture)


def built_if_small(build: Any) -> torch.nn.Module:
    count = 0

    def add(module: Any, name: str, parameter: torch.Tensor) -> None:
        nonlocal count
        count += parameter.numel()
        if count > MOST_PARAMETERS:
            raise ValueError(f"it cannot be shrunk to {MOST_PARAMETERS:,} parameters")

    with torch.nn.modules.module.register_module_parameter_registration_hook(add):
        return build()


# transformers


def _classes(head: str) -> dict[str, Any]:
    return getattr(modeling_auto, f"MODEL_{head}MAPPING_NAMES")


def _hf_class(model_type: str) -> Any:
    names = next(_classes(head)[model_type] for head in HEADS if model_type in _classes(head))
    return getattr(transformers, names if isinstance(names, str) else names[0])


def _hf_candidates(model_type: str) -> Iterator[Model]:
    cls = _hf_class(model_type)
    config = small_config(cls.config_class())
    module = built_if_small(lambda: cls(config))
    accepted = inspect.signature(module.forward).parameters
    text = {"input_ids": Input(BATCH, TOKENS, integers=VOCABULARY)}
    masked = text | {"attention_mask": Input(BATCH, TOKENS, mask=True)}
    side = getattr(getattr(config, "vision_config", config), "image_size", None) or 64
    sides = side if isinstance(side, list | tuple) else (side, side)
    image = {"pixel_values": Input(BATCH, 3, *sides)}
    sound = {"input_values": Input(BATCH, 4000)}
    for inputs in (masked, text, image, text | image, sound):
        if config.is_encoder_decoder and "decoder_input_ids" in accepted:
            inputs = inputs | {"decoder_input_ids": text["input_ids"]}
        if inputs.keys() <= accepted.keys():
            yield Model(module, kwargs=inputs)


def small_config(config: Any) -> Any:
    """Made afresh from the small sizes, so that what is derived from them follows."""
    changes = {}
    given = vars(config)
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in given.items():
        limit = next((most for key, most in HF_LIMITS.items() if re.fullmatch(key, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = small_config(value).to_dict()
        elif limit is not None:
            changes[name] = _each_number(value, lambda number, most=limit: min(number, most))
        elif isinstance(value, list) and len(value) == layers and "layer" in name:
            # One layer of each of the first and the last kind.
            changes[name] = [value[0], next((v for v in value if v != value[0]), value[0])]
    return type(config)(**changes)


def _each_number(value: Any, change: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_each_number(item, change) for item in value)
    return change(value) if type(value) in (int, float) else value


# timm


def _timm_candidates(name: str) -> Iterator[Model]:
    errors = []
    for divisor, side in ((8, 64), (4, 64), (2, 64), (1, 64), (8, 224)):
        try:
            module = built_if_small(lambda d=divisor, s=side: _small_timm_model(name, d, s))
        except Exception as error:
            errors.append(error)
        else:
            yield Model(module, [Input(BATCH, 3, side, side)])
    if errors:
        raise errors[0]


def _small_timm_model(name: str, divisor: int, side: int) -> torch.nn.Module:
    """Every model of timm is made by `build_model_with_cfg`, which is handed its sizes."""

    def build(cls: Any, variant: str, pretrained: bool, **given: Any) -> Any:
        parameters = inspect.signature(cls).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        sizes = {k: v for k, v in defaults.items() if _small("", {k: v}, divisor) != {k: v}}
        given = _small("", sizes | given, divisor) | {"num_classes": 10}
        if "img_size" in defaults:
            given["img_size"] = side
        return timm.models.build_model_with_cfg(cls, variant, pretrained, **given)

    family = sys.modules[timm.models.model_entrypoint(name).__module__]
    with mock.patch.object(family, "build_model_with_cfg", build):
        return timm.create_model(name)


def _small(name: str, value: Any, divisor: int) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        return dataclasses.replace(value, **_small(name, fields, divisor))
    if isinstance(value, dict):
        return {key: _small(str(key), item, divisor) for key, item in value.items()}
    if type(value) in (list, tuple):
        items = value[:1] if name == "block_args" and isinstance(value[0], dict) else value
        is_stage_depth = re.fullmatch(TIMM_DEPTHS, name)
        small = (_small("d" if is_stage_depth else name, item, divisor) for item in items)
        return type(value)(small)
    return _small_number(name, value, divisor) if type(value) in (int, float) else value


def _small_number(name: str, value: float, divisor: int) -> float:
    if re.fullmatch(TIMM_DEPTHS, name):
        return min(value, 1 if name == "d" else 2)
    if re.fullmatch(TIMM_WIDTHS, name):
        return max(int(value) // divisor, min(value, 4))
    return min(value, 2) if re.fullmatch(r"(num_)?heads", name) else value
