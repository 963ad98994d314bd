import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from experiments.catalogue.parts import custom, rms_norm, rms_norm_gradients
from pytest_dlbench import CheckFailed, Dim, DlbenchError, Input, check

ROWS, WIDTH = Dim("rows", 32), Dim("width", 200)
X = Input(ROWS, WIDTH)


def failure(*args, **options):
    with pytest.raises(CheckFailed) as caught:
        check(*args, seed=0, **options)
    return caught.value.failure


@pytest.mark.parametrize("seed", range(3))
def test_every_run_covers_each_regime_layout_and_kind_of_size(seed):
    shapes = set()
    passed = check(lambda x: shapes.add(x.shape) or x.sin(), X, reference=torch.sin, seed=seed)
    assert len(passed.regimes) == 10
    for tensor, layout in itertools.product(
        ("input 0", "upstream gradient"), ("transposed", "sliced", "padded", "expanded")
    ):
        assert f"{tensor} {layout}" in passed.layouts
    rows, widths = map(set, zip(*shapes, strict=True))
    assert {1, 17, 31, 32} <= rows
    assert {1, 128, 129, 199, 200} <= widths
    assert widths & {13, 29, 61, 97, 131}
    assert max(widths) == 200


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_drawn_sizes_and_values_stay_within_what_is_declared(precision):
    width = Dim("width", 48, min=16, multiple_of=8)

    def strict(x, index):
        assert x.shape[1] in range(16, 49, 8)
        assert 0.1 <= x.min().item() <= x.max().item() <= 0.7
        assert 0 <= index.min() <= index.max() < x.shape[1]
        return x.log()[:, index]

    inputs = Input(ROWS, width, low=0.1, high=0.7), Input(5, integers=width)
    passed = check(strict, *inputs, precision=precision, seed=0)
    assert (passed.refused, passed.discarded) == ([], 0)


def test_a_failure_is_shrunk_and_says_where_the_errors_lie():
    def backward(g, x):
        dx = g * x.cos()
        dx[:, 16:] = 0
        return dx

    found = failure(custom(torch.sin, backward), X, reference=torch.sin)
    assert (found.tensor, found.sizes) == ("gradient of input 0", {"rows": 1, "width": 17})
    assert found.worst_index == [0, 16]
    assert found.l1 == pytest.approx(found.max, rel=1e-4)
    assert np.argmax(found.error_map) == 15
    assert found.message.endswith("Not timed. Replay: check(..., seed=0)")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("reference", [rms_norm, None], ids=["reference", "alone"])
def test_an_error_a_little_over_the_recorded_power_is_caught(precision, reference):
    def skewed(by):
        return custom(rms_norm, lambda *a: tuple(g * (1 + by) for g in rms_norm_gradients(*a)))

    options = {"reference": reference, "precision": precision}
    passed = check(skewed(0), X, Input(WIDTH), seed=0, **options)
    assert passed.worst_error < passed.power < {"fp32": 2e-4, "fp16": 5e-3, "bf16": 0.03}[precision]
    assert "is wrong" in failure(skewed(1.5 * passed.power), X, Input(WIDTH), **options).message


def only_fp32(fn):
    def strict(x):
        assert x.dtype == torch.float32
        return fn(x)

    return strict


def test_a_check_that_cannot_tell_the_gradient_from_zero_says_what_it_needs():
    drowned = only_fp32(lambda x: 1e7 + x.sin())
    message = failure(drowned, X).message
    assert "cannot tell the gradient of input 0 from zero" in message
    assert "Pass reference=" in message
    assert check(drowned, X, reference=lambda x: 1e7 + x.sin(), seed=0).power < 1e-3


def test_outputs_with_nothing_to_be_compared_with_do_not_pass():
    assert "no reference, no gradient" in failure(only_fp32(torch.sin), X, gradients=False).message


def test_a_kernel_is_not_its_own_reference():
    wrong = custom(torch.sin, lambda g, x: g)
    assert "finite differences" in failure(wrong, X, reference=wrong).message


def refusing(condition):
    def sine(x):
        if condition(x):
            raise ValueError("not this one")
        return x.sin()

    return sine


def test_an_exception_on_a_drawn_shape_fails_unless_the_reference_raises_too():
    odd = lambda x: x.shape[1] % 2  # noqa: E731
    message = failure(refusing(odd), X, reference=torch.sin).message
    assert "the call raised at rows=1, width=1 (fp32): ValueError: not this one" in message
    passed = check(refusing(odd), X, reference=refusing(odd), seed=0)
    assert passed.discarded > 0
    assert len(passed.regimes) == 10


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (lambda x: True, "the reference raised ValueError"),
        (lambda x: x.shape != (32, 200), "every drawn shape was discarded"),
    ],
)
def test_discarding_never_becomes_a_pass(condition, message):
    assert message in failure(torch.sin, X, reference=refusing(condition)).message


def test_values_outside_the_domain_are_not_a_pass():
    assert "Input(..., low=, high=)" in failure(torch.log, X, reference=np.log).message


def test_a_refused_layout_is_recorded():
    passed = check(refusing(lambda x: not x.is_contiguous()), X, reference=torch.sin, seed=0)
    assert passed.refused == [
        "input 0 transposed",
        "input 0 sliced",
        "input 0 padded",
        "input 0 expanded",
    ]


def test_a_given_tensor_keeps_its_strides_and_is_not_touched():
    given, seen = torch.randn(6, 4).T, set()
    before = given.clone()
    check(lambda x: seen.add(x.stride()) or x.sin(), given, reference=torch.sin, seed=0)
    assert (1, 4) in seen
    assert torch.equal(given, before)
    assert not given.requires_grad


def test_a_given_tensor_that_has_a_gradient_is_checked_without_being_asked():
    wrong = custom(torch.mul, lambda g, x, w: (g * w, (g * x).mean(0)))
    assert failure(wrong, Input(ROWS, 4), torch.randn(4)).tensor == "gradient of input 1"
    constant = custom(torch.mul, lambda g, x, w: (g * w, None))
    assert check(constant, Input(ROWS, 4), torch.randn(4), seed=0).gradients == ["input 0"]


class Holder:
    def __init__(self):
        self.weight = torch.randn(4, requires_grad=True)


def test_parameters_are_found_behind_closures_and_objects():
    linear, holder = torch.nn.Linear(4, 3), Holder()
    passed = check(lambda x: linear(x), Input(ROWS, 4), precision="bf16", seed=0)
    assert passed.gradients == ["input 0", "parameter linear.weight", "parameter linear.bias"]
    wrong = custom(torch.mul, lambda g, x, w: (g * w, (g * x).mean(0)))
    named = failure(lambda x: wrong(x, holder.weight), Input(ROWS, 4))
    assert named.tensor == "gradient of parameter holder.weight"
    # Only the recorded graph shows this one.
    assert failure(lambda x: wrong(x, vars(holder)["weight"]), Input(ROWS, 4)).tensor.endswith("#1")


def test_a_reference_may_share_copy_or_receive_the_weights():
    linear = torch.nn.Linear(4, 3)
    weight, bias = linear.weight.detach().clone(), linear.bias.detach().clone()
    for reference in (
        lambda x: F.linear(x, linear.weight, linear.bias),
        lambda x: F.linear(x, weight, bias),
        lambda x, parameters: x @ parameters["weight"].T + parameters["bias"],
        torch.nn.Linear(4, 3),
    ):
        passed = check(linear, Input(ROWS, 4), reference=reference, seed=0)
        is_the_same_code = isinstance(reference, torch.nn.Linear)
        assert ("itself in fp64" if is_the_same_code else "reference in fp64") in passed.against
        assert len(passed.gradients) == 3


def test_a_reference_defines_a_gradient_that_is_no_derivative():
    through = custom(torch.round, lambda g, x: g)
    assert check(through, X, reference=lambda x: x + (x.round() - x).detach(), seed=0).power < 1e-3
    assert "reference" in failure(through, X).message


@pytest.mark.parametrize(
    ("fn", "args", "precision", "message"),
    [
        (lambda x: x.float().sin(), [X], "bf16", "labelled bf16, but the call returned fp32"),
        (lambda x: x.bfloat16().sin(), [X], "fp32", "labelled fp32, but the call returned bf16"),
        (lambda: torch.ones(3), [], "bf16", "no argument, parameter or output is"),
    ],
)
def test_a_label_that_is_not_true_is_refused(fn, args, precision, message):
    with pytest.raises(DlbenchError, match=message):
        check(fn, *args, precision=precision)


def test_another_output_dtype_can_be_declared():
    passed = check(lambda x: x.sin().half(), X, reference=torch.sin, output_dtype="fp16", seed=0)
    assert passed.worst_error < 1e-3


def test_an_output_dtype_that_is_not_returned_allows_no_more_error():
    with pytest.raises(CheckFailed, match="output is wrong"):
        check(lambda x: 1.005 * x.sin(), X, reference=torch.sin, output_dtype="bf16", seed=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Dim(64, "rows"), "takes a name first"),
        (lambda: Dim("rows", 0), "at least 1"),
        (lambda: Dim("rows", 10, multiple_of=4), "multiple of"),
        (lambda: Input((2, 3)), "its own argument"),
        (lambda: Input(2, low=1, high=1), "low below high"),
        (lambda: Input(2, integers=True), "number of possible values"),
        (lambda: Input(2, ignore=-1), "needs integers="),
        (lambda: Input(2, dtype="float16"), "Did you mean 'fp16'"),
        (lambda: check(torch.add, Input(ROWS), Input(Dim("rows", 4))), "both called 'rows'"),
        (lambda: check(torch.ones, ROWS), "bare Dim"),
        (lambda: check(torch.ones(2).sin()), r"not dlbench\(fn\(x\)\)"),
        (lambda: check(torch.sin, X, inplace=[3]), "Unknown argument in inplace="),
        (lambda: check(torch.sin, X, reference=torch.ones(2)), "not its result"),
        (lambda: check(torch.softmax, X, dim=-1), "go in kwargs="),
    ],
)
def test_bad_input_is_explained(make, message):
    with pytest.raises(DlbenchError, match=message):
        make()


class SumsInOrder(torch.autograd.Function):
    """As oneDNN sums a convolution's bias gradient on one thread."""

    @staticmethod
    def forward(ctx, x, bias):
        return x + bias

    @staticmethod
    def backward(ctx, upstream):
        terms = upstream.numpy()
        return upstream, torch.from_numpy(terms.cumsum(0, terms.dtype)[-1].copy())


@pytest.mark.parametrize("seed", range(3))
def test_a_long_sum_of_one_repeated_number_may_round_one_way(seed):
    assert check(SumsInOrder.apply, Input(25_088, 2), Input(2), seed=seed).power < 0.01


@pytest.mark.parametrize("seed", range(4))
def test_a_dropout_too_rare_for_a_small_example_passes_in_every_layout(seed):
    passed = check(lambda x: F.dropout(x, 0.003), Input(Dim("r", 64), Dim("w", 256)), seed=seed)
    assert "input 0 transposed" in passed.layouts


def test_noise_that_two_dtypes_draw_alike_but_for_a_tail_passes():
    passed = check(lambda x: x + torch.randn_like(x), X, precision="bf16", seed=0)
    assert passed.gradients == ["input 0"]


@pytest.mark.parametrize("reference", [None, lambda x, mask: np.tanh(x) + mask])
def test_an_additive_mask_of_infinities_passes_unless_the_gradient_is_wrong(reference):
    arguments = Input(Dim("batch", 2), 8, 8), torch.full((8, 8), -torch.inf).triu(1)
    passed = check(lambda x, mask: x.tanh() + mask, *arguments, reference=reference, seed=1)
    assert passed.power < 0.01

    def wrong(x, mask):
        return (1.05 * x.tanh() - 0.05 * x.tanh().detach()) + mask

    with pytest.raises(CheckFailed, match="finite differences"):
        check(wrong, *arguments, reference=reference, seed=1)
