"""The architectures of transformers, from a config alone, and the inputs that they take."""

import inspect
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pytest_dlbench.adapter import Architecture, Shape
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.frameworks.torch import stock
from pytest_dlbench.inputs import Dim, Input
from pytest_dlbench.zoo.models import IMAGENET, MODELS

_CONFIG = "config.json"
_HUB_TIMEOUT_SECONDS = 10
# Text, and what goes with it, is sized as for the zoo's language model.
_TEXT = MODELS["gpt2"]
# A second of speech at the quick size and ten at the full one, at the usual 16 kHz.
_QUICK_SPEECH, _FULL_SPEECH = 16_000, 160_000
# The first two name code on the hub. The others describe a checkpoint's weights.
_IGNORED_KEYS = ("auto_map", "custom_pipelines", "dtype", "torch_dtype", "quantization_config")
# For a config that names no class. The first of these that knows its kind of model has the class.
_TASKS = (
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "MODEL_FOR_MASKED_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_MAPPING",
)


def architecture(name: str, folder: Path) -> Architecture:
    """`name` is a folder that holds a config.json, or else a model on the hub."""
    transformers = stock.imported("transformers")
    settings = _read(_config_file(name, folder))
    kind = settings.get("model_type")
    if kind is None and "pretrained_cfg" in settings:
        raise DlbenchError(f"hf:{name} is timm's. Name it as timm:{settings.get('architecture')}.")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise DlbenchError(
            f"transformers {transformers.__version__} has no model of the type {kind!r}, which "
            f"hf:{name} asks for, and dlbench runs no code from the hub. Upgrade transformers, or "
            "build the model in a function of your own and name that, as in nets:build."
        )

    def create() -> Any:
        with _offline(), tempfile.TemporaryDirectory() as scratch:
            Path(scratch, _CONFIG).write_text(json.dumps(settings))
            config = transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
            return _model_class(transformers, config)(config)

    return stock.architecture(f"hf:{name}", create, partial(_inputs, name))


def _config_file(name: str, folder: Path) -> Path:
    local = folder / Path(name).expanduser()
    if not name or not (local.exists() or name.startswith((".", "/", "~"))):
        return _from_hub(name)
    file = local if local.is_file() else local / _CONFIG
    if not file.is_file():
        raise DlbenchError(f"There is no file {file}. Give a folder that `save_pretrained` wrote.")
    return file


def _from_hub(name: str) -> Path:
    """A config that was fetched before is used again, so that every run has the same model."""
    hub = stock.imported("huggingface_hub")
    try:
        cached = hub.try_to_load_from_cache(name, _CONFIG)
        if isinstance(cached, str):
            return Path(cached)
        # This tries once. With no network, the download would keep trying for half a minute.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, _CONFIG), timeout=_HUB_TIMEOUT_SECONDS)
        return Path(hub.hf_hub_download(name, _CONFIG))
    except Exception as error:
        raise DlbenchError(f"hf:{name}: {_why_not_fetched(hub.errors, error)}.") from None


def _why_not_fetched(errors: Any, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated. Accept its terms on the hub, and run `hf auth login`"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return (
            f"there is no such folder, and the hub gives no {_CONFIG} by that name. Check the "
            "spelling, as in hf:google-bert/bert-base-uncased. For a private model, run "
            "`hf auth login`"
        )
    return (
        f"its {_CONFIG} is not cached, and the hub cannot be reached ({stock.brief(error)}). "
        "Connect once, or give a folder that holds the file"
    )


def _read(file: Path) -> dict[str, Any]:
    try:
        settings = json.loads(file.read_bytes(), object_hook=_architecture_only)
    except (OSError, ValueError) as error:
        raise DlbenchError(f"{file} cannot be read as a model's config: {error}.") from None
    if not isinstance(settings, dict):
        raise DlbenchError(f"{file} is not a model's config, which is a JSON object.")
    return settings


def _architecture_only(settings: dict[str, Any]) -> dict[str, Any]:
    """Without what would fetch code or weights. An "implementation" may be a kernel on the hub."""
    kept = {
        key: value
        for key, value in settings.items()
        if key not in _IGNORED_KEYS and "_implementation" not in key
    }
    if "use_pretrained_backbone" in kept:
        kept["use_pretrained_backbone"] = False
    return kept


@contextmanager
def _offline() -> Iterator[None]:
    """A config may name other models, whose files its class would fetch."""
    constants = stock.imported("huggingface_hub").constants
    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def _model_class(transformers: Any, config: Any) -> Any:
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
    for task in _TASKS:
        if found := getattr(transformers, task).get(type(config), None):
            return found[0] if isinstance(found, tuple) else found
    raise ValueError('its config names no class of transformers under "architectures"')


def _inputs(name: str, model: Any, quick: bool, sample: Shape | None) -> list[Any]:
    """Its positional arguments. `sample` is the shape of one sample of its main input."""
    config = model.config
    main = model.main_input_name
    batch_size = (_TEXT.quick if quick else _TEXT.full)[0]
    if main == "pixel_values" and not config.is_encoder_decoder:
        return [stock.images(model, _image_shape(config), quick, sample)]
    batch = Dim("batch", batch_size)
    if main == "input_ids":
        encoder = getattr(config, "encoder", None) or config
        inputs = {main: _tokens(encoder, batch, quick, sample)}
    elif shape := sample or _sample_shape(config, main, quick):
        inputs = {main: Input(batch, *shape, grad=False)}
    else:
        raise DlbenchError(
            f"hf:{name} takes {main}, whose shape dlbench cannot tell. Give it with --dl-input, "
            "or return the model and its inputs from a function of your own, as in nets:build."
        )
    takes = inspect.signature(model.forward).parameters
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        length = sample if main == "input_ids" else None
        decoder = getattr(config, "decoder", None) or config
        inputs["decoder_input_ids"] = _tokens(decoder, batch, quick, length)
    elif hasattr(config, "vision_config") and not model.can_generate():
        # Two towers, as in CLIP. A language model that can also see runs on text alone.
        inputs["pixel_values"] = Input(batch, *_image_shape(config), grad=False)
    return _in_their_places(inputs, takes)


def _in_their_places(inputs: Mapping[str, Input], takes: Mapping[str, Any]) -> list[Any]:
    """As positional arguments, with the defaults of those that lie between."""
    if not inputs.keys() <= takes.keys():
        return list(inputs.values())
    last = max(map(list(takes).index, inputs))
    return [inputs.get(key, one.default) for key, one in list(takes.items())[: last + 1]]


def _tokens(config: Any, batch: Dim, quick: bool, sample: Shape | None) -> Input:
    config = config.get_text_config()
    length = (_TEXT.quick if quick else _TEXT.full)[1]
    positions = getattr(config, "max_target_positions", None) or getattr(
        config, "max_position_embeddings", None
    )
    if positions and 0 < positions < length:
        # Some keep a few positions for padding: RoBERTa has 514 for 512 tokens.
        length = 2 ** (positions.bit_length() - 1)
    if sample and len(sample) != 1:
        raise DlbenchError("This model takes tokens. Give --dl-input their number, such as 128.")
    return Input(batch, *(sample or (length,)), integers=config.vocab_size)


def _sample_shape(config: Any, main: str, quick: bool) -> Shape | None:
    if main == "pixel_values":
        return _image_shape(config)
    if main == "input_values":
        return (_QUICK_SPEECH if quick else _FULL_SPEECH,)
    if main == "input_features" and hasattr(config, "num_mel_bins"):
        # As in Whisper, which halves the frames and takes only the length that it was made for.
        positions = getattr(config, "max_source_positions", None)
        return (config.num_mel_bins, 2 * positions) if positions else None
    return None


def _image_shape(config: Any) -> Shape:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    if stated := getattr(vision, "pretrained_cfg", {}).get("input_size"):  # A model of timm's.
        return tuple(stated)
    size = getattr(vision, "image_size", None) or IMAGENET[-1]
    sides = (size, size) if isinstance(size, int) else size
    return (getattr(vision, "num_channels", IMAGENET[1]), *sides)
