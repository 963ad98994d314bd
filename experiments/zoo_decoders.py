"""The zoo's decoders beside transformers' Llama and Mixtral, for `experiments.models decoders`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers

from pytest_dlbench import frameworks, zoo
from pytest_dlbench.adapter import Array, supports
from pytest_dlbench.decoding import CacheSpec, Chunk, SupportsDecoding
from pytest_dlbench.settings import Cell
from pytest_dlbench.zoo.models import llama_like, swiglu_mlp

BATCH, LENGTH = 2, 48
PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
# Written out, and not read from the zoo, so that a mistake there shows.
SHARED = {
    "vocab_size": 16_000,
    "num_hidden_layers": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": True,
    "initializer_range": 0.06,  # At the usual 0.02, attention is nearly even, and hides RoPE.
}


@dataclass(frozen=True)
class WithWeights(zoo.Tied):
    """A decoder of the zoo with another model's weights."""

    given: zoo.Weights = field(compare=False)

    def weights(self) -> zoo.Weights:
        return self.given


def weights_of(model: Any) -> zoo.Weights:
    """By the zoo's names. The zoo has one product for q, k and v, and one for gate and up."""
    inner = model.model
    found = {"embedding.weight": inner.embed_tokens.weight, "body.norm.weight": inner.norm.weight}
    for index, block in enumerate(inner.layers):
        attention, mlp = block.self_attn, block.mlp
        three = attention.q_proj, attention.k_proj, attention.v_proj
        own = {
            "attention.body.norm.weight": block.input_layernorm.weight,
            "attention.body.qkv.weight": torch.cat([one.weight for one in three]),
            "attention.body.out.weight": attention.o_proj.weight,
            "mlp.body.norm.weight": block.post_attention_layernorm.weight,
        }
        if hasattr(mlp, "experts"):
            own["mlp.body.mixture.router.weight"] = mlp.gate.weight
            own["mlp.body.mixture.experts.up"] = mlp.experts.gate_up_proj
            own["mlp.body.mixture.experts.down"] = mlp.experts.down_proj
        else:
            own["mlp.body.up.weight"] = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
            own["mlp.body.down.weight"] = mlp.down_proj.weight
        found |= {f"body.blocks.{index}.{name}": weight for name, weight in own.items()}
    return {name: weight.detach().numpy() for name, weight in found.items()}


def with_drawn_norms(model: Any) -> Any:
    """Weights of one would hide a norm that ignores them."""
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data.uniform_(0.5, 1.5)
    return model


def show_differences(name: str, described: Any, theirs: Any, names: list[str]) -> None:
    """In each framework: all the logits, and the last token's as they come through the cache."""
    tokens = np.random.default_rng(0).integers(described.vocabulary, size=(BATCH, LENGTH))
    with torch.no_grad():
        expected = theirs.eval()(torch.tensor(tokens)).logits.numpy()
    ours = WithWeights(described.embedding, described.body, weights_of(theirs))
    count = sum(array.size for array in described.weights().values())
    print(f"{name}: {count:,} parameters, and {theirs.num_parameters():,} in transformers")

    def difference(got: Array, right: Array) -> str:
        return f"{np.abs(got - right).max() / np.abs(right).max():.1e}"

    for framework in names:
        adapter = frameworks.load(framework)
        cell = Cell(framework, "cpu", "fp32", "forward")
        with adapter.configured(cell, None), adapter.no_gradients():
            model = adapter.build(ours, [tokens.shape]).fn
            logits = adapter.to_numpy(model(adapter.tensor(tokens, "int64", "cpu")))
            line = f"  {framework}: logits differ by {difference(logits, expected)}"
            if supports(adapter, SupportsDecoding):
                last = decoded(adapter, model, tokens)
                line += f", and by {difference(last, expected[:, -1])} through the cache"
        print(line)


def decoded(adapter: Any, model: Any, tokens: Array) -> Array:
    spec = CacheSpec(BATCH, LENGTH, "fp32", "cpu", adapter.usual_mode)
    cache = adapter.decoder(model).new_cache(spec)
    no_padding = np.zeros(BATCH, int)
    cache.call_for(Chunk(tokens[:, :-1], 0, no_padding))()
    return adapter.to_numpy(cache.call_for(Chunk(tokens[:, -1:], LENGTH - 1, no_padding))())


def compare() -> None:
    torch.manual_seed(0)
    everywhere = ["torch", "tensorflow", "jax", "onnxruntime"]
    llama = transformers.LlamaConfig(
        hidden_size=512, num_attention_heads=8, intermediate_size=1408, **SHARED
    )
    theirs = with_drawn_norms(transformers.LlamaForCausalLM(llama))
    show_differences("llama", zoo.MODELS["llama"].describe(), theirs, everywhere)

    experts = {"num_local_experts": 8, "num_experts_per_tok": 2}
    mixtral = transformers.MixtralConfig(
        hidden_size=256, num_attention_heads=4, intermediate_size=512, **experts, **SHARED
    )
    theirs = with_drawn_norms(transformers.MixtralForCausalLM(mixtral))
    show_differences("moe", zoo.MODELS["moe"].describe(), theirs, everywhere)

    heads = zoo.Heads(9, causal=True, group=3, rope_base=100_000.0)
    described = llama_like(zoo.Embedding(49_152, 576), 30, heads, swiglu_mlp(576, 1536))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED).float()
    show_differences(PRETRAINED, described, theirs, ["torch"])
