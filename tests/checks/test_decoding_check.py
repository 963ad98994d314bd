"""Cached decoding against the full forward pass."""

from types import SimpleNamespace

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


def test_a_fault_at_batch_one_alone_is_caught():
    model = CausalModel()
    model.blocks[1].mlp.register_forward_hook(
        lambda _, args, y: y * 1.1 if y.shape[:2] == (1, 1) else y
    )
    with pytest.raises(CheckFailed, match=r"at batch=1, .*layer blocks\.1\.mlp"):
        checked(model)


def test_a_wrong_write_at_the_start_of_a_page_is_caught():
    class Paged(KeyValueCache):
        def update(self, index, key, value):
            keys, values = super().update(index, key, value)
            if key.shape[2] == 1 and keys.shape[2] % 32 == 1:
                self.layers[index] = keys, torch.cat([values[:, :, :-1], values[:, :, :1]], 2)
            return keys, values

    tokens = Input(Dim("batch", 2), Dim("seq", 40), integers=VOCABULARY)
    with pytest.raises(CheckFailed, match="at token 33 of row 0"):
        checked(CausalModel(), tokens, kwargs={"past_key_values": Paged()})


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_dropped_adapter_shows_although_it_starts_at_zero(is_trained):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(WIDTH, WIDTH), is_trained)

        def forward(self, x):
            return x if x.shape[1] == 1 else x + x @ self.weight

    model = CausalModel()
    model.blocks[1].mlp = Adapted()
    with pytest.raises(CheckFailed, match=r"layer blocks\.1\.mlp \(Adapted\)"):
        checked(model)


@pytest.mark.parametrize(
    ("batch", "length", "batches", "depths"),
    [
        (2, 12, {2}, set(range(1, 13))),
        (Dim("batch", 2), Dim("seq", 8), {1, 2}, set(range(1, 9))),
        (Dim("batch", 6, min=4, multiple_of=2), Dim("seq", 12, min=10), {4, 6}, {10, 11, 12}),
    ],
)
def test_a_model_may_refuse_every_size_that_is_not_declared(batch, length, batches, depths):
    def require_declared(module, args, kwargs):
        rows, count = args[0].shape
        cache = kwargs.get("past_key_values")
        assert rows in batches
        assert count + (cache.get_seq_length() if cache else 0) <= max(depths) + 1
        assert cache or not kwargs.get("use_cache") or count in depths

    def guarded(fault):
        model = CausalModel(fault)
        model.register_forward_pre_hook(require_declared, with_kwargs=True)
        return model

    tokens = Input(batch, length, integers=VOCABULARY)
    notes = checked(guarded(None), tokens, precision="bf16").notes
    assert not any("fp32" in note for note in notes)
    assert "the model takes no second step after the timed prompt" in notes
    with pytest.raises(CheckFailed, match=f"^a row depends on its padding.*{IN_SECOND_ATTENTION}"):
        checked(guarded("padding"), tokens)


@pytest.mark.parametrize("slot", [9, 12])
def test_what_a_step_stores_is_read_back_with_a_fixed_length(slot):
    def spoil(module, args, kwargs, output):
        cache = kwargs.get("past_key_values")
        if cache and args[0].shape[1] == 1 and cache.get_seq_length() == slot + 1:
            cache.layers[1][0][:, :, slot] = 0

    model = CausalModel()
    model.register_forward_hook(spoil, with_kwargs=True)
    with pytest.raises(CheckFailed, match=f"{IN_SECOND_ATTENTION}token {slot + 1} "):
        checked(model, Input(2, 12, integers=VOCABULARY))


def test_a_static_cache_that_is_allocated_fixes_the_batch():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    cache = transformers.StaticCache(config=config, max_cache_len=2 * DEPTH)
    cache.early_initialization(4, 2, 8, torch.float32, "cpu")
    assert checked(transformers.LlamaForCausalLM(config), kwargs={"past_key_values": cache})


@pytest.mark.filterwarnings("ignore")
def test_one_scale_for_all_activations_is_named_as_the_cause():
    model = torch.ao.quantization.quantize_dynamic(CausalModel(), {nn.Linear})
    with pytest.raises(CheckFailed, match=r"(?s)attention\.qkv .*one scale for the whole tensor"):
        checked(model)


def test_learned_prompts_are_refused():
    model = Wrapper(CausalModel())
    model.active_peft_config = SimpleNamespace(is_prompt_learning=True)
    with pytest.raises(DlbenchError, match="do not support peft's prompt or prefix tuning"):
        checked(model)


def test_logits_to_keep_is_one_unless_it_is_given():
    seen = set()

    class Keeping(CausalModel):
        def forward(self, input_ids, logits_to_keep=0, **kwargs):
            if kwargs.get("use_cache"):
                seen.add(logits_to_keep)
            return super().forward(input_ids, **kwargs)

    checked(Keeping(), kwargs={"logits_to_keep": 0})
    assert seen == {0}
    checked(Keeping())
    assert seen == {0, 1}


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


class SmallCache(KeyValueCache):
    def __init__(self):
        self.layers = [SimpleNamespace(max_cache_len=DEPTH)]

    def get_seq_length(self):
        return 0


def filled_cache():
    return CausalModel()(torch.zeros(1, 2, dtype=torch.int64), use_cache=True).past_key_values


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda: ([Input(2, 8)], {}), "not integers with two axes"),
        (lambda: ([TOKENS], {"position_ids": TOKENS}), "set position_ids themselves"),
        (lambda: ([TOKENS, None], {}), "only the tokens by position"),
        (lambda: ([TOKENS], {"attention_mask": torch.zeros(4, DEPTH)}), "a 1 in every row"),
        (lambda: ([TOKENS], {"past_key_values": filled_cache()}), "already holds tokens"),
        (lambda: ([TOKENS], {"past_key_values": SmallCache()}), "24 slots, and decode needs 25"),
        (lambda: ([TOKENS], {"use_cache": False}), "that use_cache=False turns off"),
        (lambda: ([TOKENS], {"labels": TOKENS}), "no place for input labels"),
        (lambda: ([torch.zeros(2, 0, dtype=torch.int64)], {}), "The tokens are empty"),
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
