"""Cached decoding against the full forward pass."""

import pytest
import torch
from torch import nn

from pytest_dlbench import CheckFailed, Dim, Input, check
from pytest_dlbench.errors import DlbenchError
from tests.causal_model import VOCABULARY, WIDTH, CausalModel, KeyValueCache

DEPTH = 24
TOKENS = Input(Dim("batch", 4), Dim("seq", DEPTH), integers=VOCABULARY)
IN_SECOND_ATTENTION = r"first difference is in layer blocks\.1\.attention \(Attention\), at "
DIFFERS = "cached decoding differs from the full forward pass"
# For each fault, the cause and the first token that the failure should name.
FAULTS = {
    "position": (DIFFERS, r"token 7 of row 0 \(decode step 1\)"),
    "stale": (DIFFERS, r"token 7 of row 0 \(decode step 1\)"),
    "keys": (DIFFERS, r"token 1 of row 0 \(the prompt\)"),
    "padding": ("a row depends on its padding", r"token 0 of row 2 \(the prompt\)"),
    "rows": ("a row depends on the other rows", r"token 2 of row 1 \(decode step 1\)"),
}


def checked(model, tokens=TOKENS, **options):
    return check(model, tokens, **{"phases": "decode", "seed": 1} | options)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "autocast"])
def test_a_correct_model_passes_and_is_left_as_it_was(precision):
    model = CausalModel()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    passed = checked(model, precision=precision)
    assert passed.against.endswith("cached decoding against the full forward pass")
    assert model.training
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_by_cause_layer_and_token(fault, precision):
    cause, token = FAULTS[fault]
    with pytest.raises(CheckFailed, match=f"^{cause}.*{IN_SECOND_ATTENTION}{token}"):
        checked(CausalModel(fault), precision=precision)


@pytest.mark.parametrize("fault", ["position", "stale", "padding"])
def test_a_fault_in_bf16_alone_shows_although_attention_is_nearly_uniform(fault):
    model = CausalModel(fault, when=lambda dtype, slots: dtype == torch.bfloat16)
    with pytest.raises(CheckFailed, match=rf"\(bf16\): the {IN_SECOND_ATTENTION}"):
        checked(model, precision="bf16")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("fault", ["position", "keys"])
def test_a_fault_at_the_timed_depth_alone_is_caught(fault, precision):
    model = CausalModel(fault, when=lambda dtype, slots: slots >= DEPTH)
    with pytest.raises(CheckFailed, match=f"at batch=4, depth={DEPTH} .*{IN_SECOND_ATTENTION}"):
        checked(model, precision=precision)


def test_tolerance_admits_a_cache_that_is_approximate_on_purpose():
    assert checked(CausalModel("keys"), tolerance="10%").worst_error > 0.01


def test_the_forward_pass_is_checked_too():
    with pytest.raises(CheckFailed, match="against the reference"):
        checked(CausalModel(), reference=lambda tokens: torch.zeros(*tokens.shape, VOCABULARY))


def test_an_empty_cache_that_is_given_is_the_one_that_is_checked():
    class Forgetful(KeyValueCache):
        def update(self, index, key, value):
            both = super().update(index, key, value)
            self.layers[index] = both[0], both[1].half().to(value.dtype)
            return both

    given = Forgetful()
    with pytest.raises(CheckFailed, match=r"blocks\.0\.attention .*decode step 1"):
        checked(CausalModel(), kwargs={"past_key_values": given})
    assert not given.layers


class Router(nn.Module):
    """Two experts, between which rounding sometimes decides."""

    def __init__(self):
        super().__init__()
        self.experts = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x):
        first, second = self.experts(x).chunk(2, -1)
        # One token in twenty is a near tie, which another shape of batch settles the other way.
        is_near_tie = (x[..., :1] * 1000).sin() > 0.988
        return torch.where(is_near_tie & (len(x) > 1), second, first)


def test_a_mixture_whose_routing_flips_here_and_there_passes(monkeypatch):
    model = CausalModel()
    router = model.blocks[0].mlp = Router()
    flips = []
    router.register_forward_hook(
        lambda _, args, y: flips.append(
            not torch.equal(y, router.experts.forward(args[0])[..., :WIDTH])
        )
    )
    assert checked(model, precision="bf16")
    assert any(flips)


def test_a_difference_that_is_masked_afterwards_is_no_fault():
    class Scores(nn.Module):
        def forward(self, x):
            return torch.cat([x, torch.full_like(x, x.shape[1])], -1)

    class Masking(nn.Module):
        def __init__(self):
            super().__init__()
            self.scores = Scores()

        def forward(self, x):
            return self.scores(x)[..., :WIDTH]

    model = CausalModel()
    model.blocks[0].mlp = Masking()
    assert checked(model)


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.wrapped = model

    def forward(self, *args, **kwargs):
        return self.wrapped(*args, **kwargs)


def test_a_wrapped_model_is_found():
    with pytest.raises(CheckFailed, match=r"layer wrapped\.blocks\.1\.attention"):
        checked(Wrapper(CausalModel("stale")))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_fault_that_only_the_compiled_model_has_is_caught(precision):
    def louder(graph, inputs):
        def run(*args):
            outputs = graph(*args)
            is_step = any(torch.is_tensor(x) and x.shape == (4, 1) for x in args)
            return [x * 1.01 if is_step and x.is_floating_point() else x for x in outputs]

        return run

    with pytest.raises(CheckFailed, match=rf"^decode is wrong .*at token {DEPTH} of row 0"):
        checked(torch.compile(CausalModel(), backend=louder), precision=precision)
    torch.compiler.reset()


def test_a_model_that_looks_ahead_is_not_causal():
    class Mean(nn.Module):
        def forward(self, x):
            return x.mean(1, keepdim=True).expand_as(x)

    model = CausalModel()
    model.blocks[0].mlp = Mean()
    with pytest.raises(DlbenchError, match="a token's logits depend on later tokens"):
        checked(model)


def filled_cache():
    return CausalModel()(torch.zeros(1, 2, dtype=torch.int64), use_cache=True).past_key_values


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda: ([Input(2, 8)], {}), "not integers with two axes"),
        (lambda: ([TOKENS], {"position_ids": TOKENS}), "no place for input position_ids"),
        (lambda: ([TOKENS, None], {}), "only the tokens by position"),
        (lambda: ([TOKENS], {"attention_mask": torch.zeros(4, DEPTH)}), "a 1 in every row"),
        (lambda: ([TOKENS], {"past_key_values": filled_cache()}), "already holds tokens"),
    ],
)
def test_other_arguments_are_refused(arguments, words):
    args, kwargs = arguments()
    with pytest.raises(DlbenchError, match=words):
        check(CausalModel(), *args, kwargs=kwargs, phases="decode")


def test_a_phase_that_check_does_not_have_is_refused():
    with pytest.raises(DlbenchError, match="Did you mean 'decode'"):
        checked(CausalModel(), phases=["decoding"])


@pytest.mark.parametrize("architecture", ["Mistral", "Mamba"])
def test_a_sliding_window_and_a_recurrent_state_of_transformers_pass(architecture):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2}
    if architecture == "Mistral":
        sizes |= {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
        sizes |= {"sliding_window": 6}
    config = getattr(transformers, f"{architecture}Config")(**sizes)
    assert checked(getattr(transformers, f"{architecture}ForCausalLM")(config))
