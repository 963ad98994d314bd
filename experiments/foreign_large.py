"""Other people's operators at about eight million elements, with `Dim`s and with plain ints.

    python -m experiments.foreign_large [--only REGEX] [--seconds N]

Every one is correct, so each should pass, and within so many seconds. It needs transformers.
"""

import argparse
import re
import signal
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from pytest_dlbench import Dim, Input, check

Size = Callable[[str, int], Any]
# A name, the operator, its reference, its inputs and any options.
Operator = tuple[str, Any, Any, list[Any], dict[str, Any]]


def _torch(size: Size) -> Iterator[Operator]:
    import torch
    import torch.nn.functional as F
    from transformers import activations
    from transformers.loss.loss_utils import ForCausalLMLoss
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama import modeling_llama as llama

    batch, length, width = size("batch", 2), size("length", 1024), size("width", 4096)
    x = Input(batch, length, width)
    fixed = Input(batch, length, 4096)
    bf16 = {"precision": "bf16"}
    yield "LlamaRMSNorm", llama.LlamaRMSNorm(4096), torch.nn.RMSNorm(4096, 1e-6), [fixed], bf16
    yield "GemmaRMSNorm", GemmaRMSNorm(4096), GemmaRMSNorm(4096), [fixed], {}
    yield (
        "gelu_new",
        activations.NewGELUActivation(),
        lambda x: F.gelu(x, approximate="tanh"),
        [x],
        {},
    )
    yield "relu2", activations.ReLUSquaredActivation(), lambda x: x.clamp(min=0) ** 2, [x], bf16

    heads = Input(batch, size("heads", 16), length, 128)
    table = Input(batch, length, 128, grad=False)

    def rotated(q: Any, k: Any, cos: Any, sin: Any) -> Any:
        halves = [torch.cat([-one[..., 64:], one[..., :64]], -1) for one in (q, k)]
        return tuple(
            a * cos[:, None] + b * sin[:, None] for a, b in zip((q, k), halves, strict=True)
        )

    yield "rope", llama.apply_rotary_pos_emb, rotated, [heads, heads, table, table], bf16
    yield (
        "repeat_kv",
        lambda x: llama.repeat_kv(x, 2),
        lambda x: x.repeat_interleave(2, 1),
        [heads],
        {},
    )

    def shifted(logits: Any, labels: Any) -> Any:
        labels = F.pad(labels[:, 1:], (0, 1), value=-100)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    tokens = [Input(size("batch", 4), 64, 32_000), Input(size("batch", 4), 64, integers=32_000)]
    yield "causal loss", lambda x, y: ForCausalLMLoss(x, y, 32_000), shifted, tokens, bf16
    yield "log_softmax", lambda x: x.log_softmax(-1), lambda x: x - x.logsumexp(-1, True), [x], bf16
    yield "mse_loss", F.mse_loss, lambda a, b: (a - b).square().mean(), [x, x], {}
    yield "cumsum", lambda x: x.cumsum(1), lambda x: x.mT.cumsum(-1).mT, [x], {}
    yield (
        "topk",
        lambda x: x.topk(8).values,
        lambda x: x.sort(descending=True)[0][..., :8],
        [fixed],
        {},
    )
    yield "dropout", lambda x: F.dropout(x, 0.1), lambda x: F.dropout(x, 0.1), [x], {}
    rows = size("vocabulary", 8192)
    lookup = [Input(batch, length, integers=rows), Input(rows, size("width", 1024))]
    yield "embedding", F.embedding, lambda index, table: table[index], lookup, {}
    narrow = [Input(size("rows", 32_768), 256), Input(64, 256)]
    yield (
        "linear and relu",
        lambda x, w: F.linear(x, w).relu(),
        lambda x, w: (x @ w.T).relu(),
        narrow,
        {},
    )
    images = Input(size("batch", 16), 32, 128, 128)
    yield "BatchNorm2d", torch.nn.BatchNorm2d(32), torch.nn.BatchNorm2d(32), [images], {}
    yield "GroupNorm", torch.nn.GroupNorm(8, 32), torch.nn.GroupNorm(8, 32), [images], {}
    yield "max_pool2d", lambda x: F.max_pool2d(x, 2), lambda x: F.max_pool2d(x, 2), [images], bf16
    yield "softplus alone", F.softplus, None, [x], {}


def _others(size: Size) -> Iterator[Operator]:
    import jax
    import jax.numpy as jnp
    import optax
    import tensorflow as tf

    x = Input(size("rows", 2048), size("width", 4096))
    in_jax = {"framework": "jax"}

    def softmax(x: Any) -> Any:
        return jnp.exp(x - jax.nn.logsumexp(x, -1, keepdims=True))

    def losses(x: Any, y: Any) -> Any:
        return -jnp.take_along_axis(jax.nn.log_softmax(x), y[:, None], 1)[:, 0]

    yield "jax softmax", jax.jit(jax.nn.softmax), softmax, [x], in_jax
    labels = Input(x.dims[0], integers=x.dims[1])
    yield "optax loss", optax.softmax_cross_entropy_with_integer_labels, losses, [x, labels], in_jax
    yield "tf silu", tf.nn.silu, lambda x: x * tf.sigmoid(x), [x], {"framework": "tensorflow"}


class _TooSlow(BaseException):
    """Not an `Exception`, which the check would take for the operator's own."""


def _outcome(operator: Operator, seconds: int) -> tuple[str, str]:
    def interrupt(*_: Any) -> None:
        raise _TooSlow

    _, fn, reference, inputs, options = operator
    signal.signal(signal.SIGALRM, interrupt)
    signal.alarm(seconds)
    try:
        check(fn, *inputs, reference=reference, **options)
    except _TooSlow:
        return "too slow", ""
    except Exception as error:
        return "rejected", f"{type(error).__name__}: {error}"
    finally:
        signal.alarm(0)
    return "passed", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the operators' names")
    parser.add_argument("--seconds", type=int, default=10)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    sizes: dict[str, Size] = {"Dims": Dim, "ints": lambda _, size: size}
    for form, size in sizes.items():
        counts: Counter[str] = Counter()
        for operator in (*_torch(size), *_others(size)):
            if re.search(options.only, operator[0]):
                start = time.perf_counter()
                outcome, why = _outcome(operator, options.seconds)
                counts[outcome] += 1
                seconds = time.perf_counter() - start
                print(f"{operator[0]}, {form}: {outcome}, {seconds:.1f} s {why}", flush=True)
        print(f"With {form}: {dict(counts)}")


if __name__ == "__main__":
    main()
