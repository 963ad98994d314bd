"""The least work that a language model's prefill or decode step has to do."""

import math

from pytest_dlbench.adapter import SupportsFlopCounting, supports
from pytest_dlbench.benchmark import batches
from pytest_dlbench.benchmark.subject import Work
from pytest_dlbench.checks import Case, DecodingChecker
from pytest_dlbench.zoo import Network

# A plain matrix of these holds quantised weights.
_QUANTISED_DTYPES = ("int8", "uint8")


def tokens_of(checker: DecodingChecker) -> int:
    """Those of one call, without padding."""
    prompts = checker.prompts
    if checker.phase == "decode":
        return prompts.batch
    return prompts.batch * prompts.depth - int(prompts.padding.sum())


def least_work(checker: DecodingChecker, network: Network | None) -> Work:
    """`network` is the model's description, if it is of the zoo. The model has to be loaded.

    The bytes are those of the cache, of the logits, and of the weights that one token is multiplied
    with. That leaves out a table that is only looked up, and the experts that the token skips.
    """
    flops, flops_of_one = _described(checker, network) if network else _counted(checker)
    if not flops_of_one:
        return Work(tokens_of(checker))
    weights = _stored_bytes(checker.model.case, flops_of_one // 2)
    return Work(tokens_of(checker), flops, weights + checker.cache_bytes + checker.logits.nbytes)


def _stored_bytes(case: Case, count: int) -> int:
    """What this many weights of products take, as they are stored.

    The quantised ones are counted first. So where a token skips some, this is a lower bound.
    """
    tensors = [variable.tensor for _, variable in case.kernel.variables]
    quantised = [(one.multiplied, one.nbytes) for one in case.packed.values() if one.multiplied]
    plain = []
    for tensor in tensors:
        info = case.adapter.describe(tensor)
        if info.dtype in _QUANTISED_DTYPES and len(info.shape) > 1:
            quantised.append((math.prod(info.shape), info.nbytes))
        else:
            plain.append(tensor)
    quantised_count = sum(size for size, _ in quantised)
    quantised_bytes = sum(nbytes for _, nbytes in quantised)
    if count < quantised_count:
        return quantised_bytes * count // quantised_count
    plain_bytes = (count - quantised_count) * case.cell.element_bytes
    return quantised_bytes + min(plain_bytes, batches.bytes_of(case.adapter, plain))


def _described(checker: DecodingChecker, network: Network) -> tuple[int, int]:
    """The FLOPs of the call, and of a lone token."""
    batch, depth = checker.prompts.batch, checker.prompts.depth
    *body, head = network.products((1, 1))
    # Attention costs the same for each pair of tokens, and all else the same for each token.
    per_pair = (sum(network.products((1, 2))) - 2 * (sum(body) + head)) // 2
    per_token = sum(body) - per_pair
    if checker.phase == "decode":
        products = per_token + per_pair * (depth + 1) + head
    else:
        products = per_token * depth + per_pair * depth**2 + head
    return 2 * batch * products, 2 * (per_token + head)


def _counted(checker: DecodingChecker) -> tuple[int, int]:
    """The same, or zeros if the framework cannot count."""
    model, prompts = checker.model, checker.prompts
    adapter = model.case.adapter
    if not supports(adapter, SupportsFlopCounting):
        return 0, 0
    with model.eagerly():
        run = model.eager_run(prompts)
        run.prepared(prompts, checker.phase)
        of_call = adapter.products(run.call_for(prompts, checker.phase))
        of_one = adapter.products(lambda: model.forward(prompts.tokens[0, -1:]))
    return sum(of_call or []), sum(of_one or []) // model.fewest_rows
