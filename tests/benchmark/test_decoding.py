"""Prefill and decode as benchmarks."""

import shutil
from dataclasses import replace

import pytest

from pytest_dlbench.results.records import Result, from_json
from pytest_dlbench.workers.merging import merge
from tests import causal_model
from tests.causal_model import VOCABULARY, WIDTH

HEADER = """
from causal_model import VOCABULARY, CausalModel
pytestmark = pytest.mark.dlbench(phases=["prefill", "decode"])
TOKENS = Input(Dim("batch", 2), Dim("seq", 12), integers=VOCABULARY)
"""
PLAIN = """
def test_it(dlbench):
    dlbench(CausalModel(), TOKENS)
"""
# Two layers of keys and values, for two rows of twelve tokens in fp32.
CACHE_BYTES = 2 * 2 * 2 * 12 * WIDTH * 4


@pytest.fixture
def project(project):
    shutil.copy(causal_model.__file__, project.path)
    return project


def by_phase(project):
    return {result["identity"]["phase"]: result for result in project.results.values()}


def test_the_figures_are_saved_and_shown(project):
    run = project.run(HEADER + PLAIN)
    run.assert_outcomes(passed=2)
    run.stdout.fnmatch_lines(
        [
            "*s to the first token after 12, * tokens/s at batch 2, cache 6.1 kB",
            "*s a token at depth 12, * tokens/s at batch 2, cache 6.1 kB",
        ]
    )
    results = by_phase(project)
    for phase, tokens in (("prefill", 24), ("decode", 2)):
        seconds = results[phase]["timing"]["median"]["value"]
        assert results[phase]["decoding"] == {
            "batch": 2,
            "depth": 12,
            "tokens": tokens,
            "cache_bytes": CACHE_BYTES,
            "tokens_per_second": tokens / seconds,
            "time_to_first_token": seconds if phase == "prefill" else None,
            "time_per_token": seconds if phase == "decode" else None,
        }
        assert results[phase]["timing"]["items_per_second"] == tokens / seconds
        assert results[phase]["roofline"]["share"] > 0
        assert results[phase]["identity"]["outputs"] == {"output": f"fp32[2, {VOCABULARY}]"}
    weights = 2 * 5 * WIDTH**2 + WIDTH * VOCABULARY
    assert results["decode"]["flops"] == 2 * 2 * (weights + 2 * 2 * 13 * WIDTH)

    first = from_json(Result, results["decode"])
    median = replace(first.timing.median, value=3 * first.timing.median.value)
    slower = replace(first, timing=replace(first.timing, median=median))
    assert merge([first, slower, slower]).decoding.time_per_token == median.value


def test_quantised_weights_count_as_they_are_stored(project):
    source = """
class Int8(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.register_buffer("codes", (layer.weight.detach() * 256).to(torch.int8))

    def forward(self, x):
        return x @ self.codes.to(x.dtype).T / 256

@pytest.mark.filterwarnings("ignore")
def test_it(dlbench):
    model = CausalModel()
    model.head = Int8(model.head)
    model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    dlbench(model, TOKENS, check=False)
"""
    project.run(HEADER + source, "--dl-phase=decode").assert_outcomes(passed=1, deselected=1)
    result = from_json(Result, by_phase(project)["decode"])
    weights = 2 * 5 * WIDTH**2 + WIDTH * VOCABULARY
    # A lone token's attention has two products with a vector in each of the two layers.
    in_fp32 = 4 * (2 * 2 * WIDTH + 2 * VOCABULARY)
    moved = result.timing.bytes_per_second * result.timing.median.value
    assert moved == pytest.approx(weights + CACHE_BYTES + in_fp32)
    assert result.flops == 2 * 2 * (weights + 2 * 2 * 13 * WIDTH)


def test_every_timed_call_starts_at_the_same_depth(project):
    source = """
from pytest_dlbench.timing import Engine

def test_it(dlbench, dl_phase, monkeypatch):
    model, calls, timed = CausalModel(), [], set()

    def note(module, args, kwargs):
        cache = kwargs.get("past_key_values")
        calls.append((cache.get_seq_length() if cache else 0, args[0].shape[1]))

    def measure(engine, workloads, measure=Engine.measure):
        calls.clear()
        measurements = measure(engine, workloads)
        timed.update(calls)
        assert len(calls) > 5
        return measurements

    model.register_forward_pre_hook(note, with_kwargs=True)
    monkeypatch.setattr(Engine, "measure", measure)
    dlbench(model, TOKENS)
    assert timed == {(0, 12) if dl_phase == "prefill" else (12, 1)}
"""
    project.run(HEADER + source).assert_outcomes(passed=2)


def test_padding_on_the_right_moves_to_the_left_and_is_not_counted(project):
    source = """
def test_it(dlbench):
    model, prompts = CausalModel(), []
    tokens, mask = torch.tensor([[1, 2, 3], [4, 5, 0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])

    def note(module, args, kwargs):
        if kwargs.get("use_cache"):
            prompts.append([x.tolist() for x in (*args, kwargs["attention_mask"])])

    model.register_forward_pre_hook(note, with_kwargs=True)
    result = dlbench(model, kwargs={"input_ids": tokens, "attention_mask": mask}, check=False)
    assert prompts[0] == [[[1, 2, 3], [0, 4, 5]], [[1, 1, 1], [0, 1, 1]]]
    assert result.decoding.tokens == 5
"""
    project.run(HEADER + source, "--dl-phase=prefill").assert_outcomes(passed=1, deselected=1)


def test_they_run_only_where_they_are_named(project):
    source = """
    @pytest.mark.dlbench(phases="all", devices="cpu")
    def test_all(dlbench): ...

    @pytest.mark.dlbench(phases=["all", "decode"], devices="cpu")
    def test_more(dlbench): ...
    """
    general = ["forward", "backward", "train"]
    ids = project.ids(source)
    assert [name.rpartition("-")[2][:-1] for name in ids] == [*general, *general, "decode"]


def test_a_model_that_goes_wrong_while_it_is_timed_is_named(project):
    source = """
from pytest_dlbench.timing import Engine

@pytest.mark.dlbench(precisions=["fp32", "bf16"])
def test_it(dlbench, monkeypatch):
    model = CausalModel()

    def measure(engine, workloads, measure=Engine.measure):
        model.blocks[1].attention.fault = "stale"
        return measure(engine, workloads)

    monkeypatch.setattr(Engine, "measure", measure)
    dlbench(model, TOKENS)
"""
    run = project.run(HEADER + source, "--dl-phase=decode")
    run.assert_outcomes(failed=2, deselected=2)
    assert run.stdout.str().count("after timing): the first difference is in layer blocks.1.") >= 2
    assert not project.results


def test_a_wrong_rival_is_blamed_and_a_function_is_refused(project):
    source = """
def test_rival(dlbench):
    dlbench(CausalModel(), TOKENS, rival=CausalModel("position"))

def test_function(dlbench):
    model = CausalModel()
    dlbench(lambda tokens: model(tokens).logits, TOKENS)

@pytest.mark.dlbench(models=["fcn5"])
def test_zoo(dlbench, dl_model):
    dlbench(dl_model)
"""
    run = project.run(HEADER + source, "--dl-phase=decode")
    run.assert_outcomes(failed=2, skipped=1, deselected=3)
    run.stdout.fnmatch_lines(
        [
            "The rival does not compute the same thing: cached decoding differs*",
            "<lambda> cannot be decoded as a causal language model*Give the module itself*",
            "1 skipped: fcn5 cannot be decoded as a causal language model: it takes no cache.",
        ]
    )


def test_the_work_of_the_zoos_decoder_is_what_torch_counts(project):
    source = """
from pytest_dlbench import zoo
from pytest_dlbench.frameworks import load

@pytest.mark.parametrize("form", ["described", "built"])
def test_it(dlbench, form):
    heads = zoo.Heads(2, causal=True, group=2, rope_base=100.0)
    mlp = zoo.models.swiglu_mlp(16, 24)
    network = zoo.models.llama_like(zoo.Embedding(VOCABULARY, 16), 2, heads, mlp)
    built = load("torch").build(network, [(2, 12)]).fn
    dlbench(network if form == "described" else built, TOKENS, check=False)
"""
    project.run(HEADER + source).assert_outcomes(passed=4)
    flops = {}
    for result in project.results.values():
        flops.setdefault(result["identity"]["phase"], set()).add(result["flops"])
    assert [len(counts) for counts in flops.values()] == [1, 1]
