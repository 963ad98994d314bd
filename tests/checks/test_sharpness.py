"""Blunt comparisons, indices at ties, frozen inputs and advice. The catalogue has the faults."""

import pytest
import torch
import torch.nn.functional as F

from experiments.catalogue.parts import custom
from pytest_dlbench import CheckFailed, Derived, Dim, Input, check
from pytest_dlbench.checks import search

ROWS = Dim("rows", 32)


@pytest.fixture(autouse=True)
def no_shrinking(monkeypatch):
    monkeypatch.setattr(search, "SHRINK_SECONDS", 0)


def failure(*args, **options):
    with pytest.raises(CheckFailed) as caught:
        check(*args, seed=0, **options)
    return str(caught.value)


def itself(fn):
    return lambda *args: fn(*args)


@pytest.mark.parametrize("fn", [torch.tan, torch.lgamma, torch.digamma, torch.prod, torch.corrcoef])
@pytest.mark.parametrize("has_reference", [True, False])
def test_ill_conditioned_stock_operators_pass_with_good_power(fn, has_reference):
    x = torch.rand(4, 5, generator=torch.Generator().manual_seed(0)) * 18 - 9
    reference = itself(fn) if has_reference else None
    assert check(fn, x, reference=reference, precision="bf16", seed=0).power <= 0.1


def test_a_stock_operator_is_as_good_as_itself_on_confident_logits():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(512, [32], generator=generator)
    logits = torch.randn(32, 512, generator=generator) + 13 * F.one_hot(labels, 512)
    reference = itself(F.cross_entropy)
    passed = check(F.cross_entropy, logits, labels, reference=reference, precision="bf16", seed=0)
    assert passed.power <= 0.1


def test_an_error_that_rounding_could_explain_fails_with_advice_that_works():
    sine = custom(torch.sin, lambda g, x: g * x.cos() * 1.12)
    angles = torch.linspace(200, 250, 500)
    options = {"reference": torch.sin, "precision": "bf16"}
    message = failure(sine, angles, **options)
    assert "off by 12%, allowed 8.4%" in message
    assert "tolerance=" in message
    assert check(sine, angles, tolerance="15%", seed=0, **options).power == pytest.approx(0.15)


def test_a_pole_leaves_the_other_elements_checked():
    x = torch.linspace(-1, 1, 50)
    assert check(torch.asin, x, seed=0).power < 1e-3
    wrong = custom(torch.asin, lambda g, x: 1.01 * g / (1 - x * x).sqrt())
    assert "gradient of input 0 is wrong" in failure(wrong, x)
    assert "gradient of input 0 is wrong" in failure(wrong, x, reference=torch.asin)


def test_an_empty_tensor_has_no_gradient_to_get_wrong():
    passed = check(lambda a, b: a.sum() + b.sin(), torch.ones(0, 3), torch.ones(3), seed=0)
    assert passed.power < 1e-3


def test_a_zero_gradient_may_have_no_memory():
    assert check(torch.sgn, Input(5), seed=0).power is None


def test_a_minute_gradient_is_compared_unless_it_has_cancelled():
    x = torch.linspace(0.05, 0.2, 16)
    assert check(torch.prod, x, seed=0).power < 1e-3
    wrong = custom(torch.prod, lambda g, x: 1.01 * g * x.prod() / x)
    assert "is wrong" in failure(wrong, x, reference=torch.prod)
    assert check(torch.corrcoef, x, seed=0).power is None


def test_a_reference_may_return_a_plain_number():
    options = {"reference": lambda x: x.sum().item(), "gradients": False}
    assert check(lambda x: x.sum().item(), Input(5), seed=0, **options).examples
    assert "output is wrong" in failure(lambda x: x.mean().item(), Input(5), **options)


def test_ties_in_a_long_row_may_be_broken_either_way():
    x = Input(Dim("rows", 16, min=16), 4096)
    reference = lambda x: x.sort(descending=True)[0][..., :8]  # noqa: E731
    assert check(lambda x: x.topk(8).values, x, reference=reference, seed=0).power < 1e-3


def test_an_overflow_is_no_tie():
    options = {"reference": lambda x: x.argmax(-1), "gradients": False}
    x = Input(ROWS, Dim("width", 64))
    assert check(lambda x: x.softmax(-1).argmax(-1), x, seed=0, **options).examples
    assert "times larger" in failure(lambda x: x.exp().argmax(-1), x, **options)


def test_frozen_parameters_are_handed_back_trainable():
    seen = set()
    layer = torch.nn.Linear(4, 3)
    layer.register_forward_hook(
        lambda m, x, y: seen.add((x[0].requires_grad, m.weight.requires_grad, m.bias.requires_grad))
    )
    check(layer, Input(ROWS, 4), seed=0)
    assert len(seen) == 7  # Each one frozen, each one alone, and none frozen.
    assert layer.weight.requires_grad
    assert layer.bias.requires_grad


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("declared", [[], [0], ["c"]])
def test_advice_names_every_overwritten_argument(grad, declared):
    def kernel(a, b, c):
        return a.mul_(2) + b + c.mul_(2)

    x = Input(4, 4, grad=grad)
    options = {"kwargs": {"c": x}, "reference": lambda a, b, c: 2 * a + b + 2 * c}
    options["gradients"] = grad
    assert "inplace=[0, 'c']." in failure(kernel, x, x, inplace=declared, **options)
    assert check(kernel, x, x, inplace=[0, "c"], seed=0, **options).examples


def test_advice_covers_both_passes():
    def forward(x, scratch):
        scratch.data.zero_()
        return x * 2

    kernel = custom(forward, lambda g, x, scratch: (g.mul_(2), None))
    message = failure(kernel, Input(4), Input(4, grad=False), reference=lambda x, _: x * 2)
    assert "inplace=[1, 'upstream']." in message


def routed(choose):
    def layer(x, logits, weights):
        gates = logits.masked_fill(~choose(logits), -torch.inf).softmax(-1)
        return torch.einsum("te,tw,ewh->th", gates, x, weights)

    return layer


def at_indices(logits, indices):
    return torch.zeros_like(logits, dtype=torch.bool).scatter(1, indices, True)


first_tied = routed(lambda s: at_indices(s, s.argsort(descending=True, stable=True)[:, :2]))
last_tied = routed(lambda s: at_indices(s, s.argsort(stable=True)[:, -2:]))
all_tied = routed(lambda s: s >= s.topk(2).values[:, 1:])


@pytest.mark.parametrize("seed", range(3))
def test_a_router_may_take_any_of_the_tied_experts_but_not_all_of_them(seed):
    tokens, experts = Dim("tokens", 16), Dim("experts", 8, min=2)
    inputs = Input(tokens, 4), Input(tokens, experts), Input(experts, 4, 3)
    assert check(last_tied, *inputs, reference=first_tied, seed=seed).discarded
    with pytest.raises(CheckFailed, match="output is wrong"):
        check(all_tied, *inputs, reference=first_tied, seed=seed)


@pytest.mark.parametrize(
    "then",
    [lambda y: torch.sin(8 * y), lambda y: F.pad(y, (0, 1), value=-torch.inf)],
    ids=["steep", "masked"],
)
def test_neither_a_slope_nor_a_mask_in_a_routers_output_is_taken_for_a_jump(then):
    def only_in_fp32(layer):
        """As `grouped_mm` is. With a NumPy reference, ties are then broken by larger steps."""

        def kernel(x, logits, weights):
            if x.dtype != torch.float32:
                raise TypeError("only fp32 is supported")
            return then(layer(x, logits, weights))

        return kernel

    def reference(*arrays):
        return then(first_tied(*(torch.from_numpy(array.copy()) for array in arrays))).numpy()

    inputs = Input(32, 4), Input(32, 4), Input(4, 4, 3)
    assert check(only_in_fp32(last_tied), *inputs, reference=reference, seed=0).discarded
    assert "output is wrong" in failure(only_in_fp32(all_tied), *inputs, reference=reference)


def test_a_comparison_of_two_tied_tensors_still_has_one_answer():
    x = Input(Dim("rows", 8), Dim("width", 8))
    with pytest.raises(CheckFailed, match="output is wrong"):
        check(lambda a, b: a * (a > b), x, x, reference=lambda a, b: a * (a >= b), gradients=False)


@pytest.mark.parametrize(
    "kernel",
    [lambda x: x.topk(2, largest=False).indices[:, 1], lambda x: x.clamp(min=200).argmin(-1)],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_wrong_nearest_neighbour_is_not_taken_for_a_weight_that_underflowed(kernel, sign):
    x = Input(
        Dim("rows", 64), 16, **({"low": 0, "high": 1000} if sign > 0 else {"low": -1000, "high": 0})
    )
    with pytest.raises(CheckFailed, match="output is wrong"):
        check(lambda x: kernel(sign * x), x, reference=lambda x: (sign * x).argmin(-1), seed=0)


def test_code_that_needs_an_inputs_gradient_may_refuse_to_have_it_frozen():
    def kernel(x, w):
        if torch.is_grad_enabled():
            x.register_hook(lambda gradient: gradient)
        return x * w

    assert check(kernel, Input(4), Input(4), reference=torch.mul).refused == ["input 0 frozen"]


def test_a_path_for_frozen_inputs_is_tried_beyond_its_first_block():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, upstream):
            x, weight = ctx.saved_tensors
            of_weight = (upstream * x).sum(0)
            if not ctx.needs_input_grad[0]:
                of_weight[128:] = 0
            return upstream * weight, of_weight

    width = Dim("width", 1024)
    assert "frozen" in failure(Product.apply, Input(ROWS, width), Input(width), reference=torch.mul)


def test_one_index_that_no_tie_explains_fails_in_fp32_without_recurring():
    def kernel(x):
        indices = x.argmax(-1)
        if x.shape == (32, 40) and not seen:
            seen.append(x)
            indices[0] = x[0].argmin()
        return indices

    seen = []
    options = {"reference": lambda x: x.argmax(-1), "gradients": False}
    assert "no way of breaking ties" in failure(kernel, Input(ROWS, Dim("width", 40)), **options)


def test_a_derived_dtype_is_passed_on_as_it_is():
    widened = check(
        lambda x, dtype: x.to(dtype).sin().to(x.dtype),
        Input(ROWS),
        Derived(lambda: torch.float64),
        reference=lambda x, dtype: x.sin(),
    )
    assert widened.worst_error < 1e-6
