"""What the whole check of a large tensor moves to the host, counted on the simulated GPU.

    python -m experiments.transfers

It needs about 12 GB of memory.
"""

import torch.nn.functional as F

import tests.simulated_gpu.plugin  # noqa: F401
from pytest_dlbench import Dim, Input, check
from tests.simulated_gpu.card import CARD

ROWS, VOCABULARY = Dim("rows", 4096), Dim("vocabulary", 128_256)


def plain(logits, labels):
    return logits.logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]


def main() -> None:
    CARD.capacity = 2**35
    inputs = Input(ROWS, VOCABULARY), Input(ROWS, integers=VOCABULARY)
    found = check(
        lambda logits, labels: F.cross_entropy(logits, labels, reduction="none"),
        *inputs,
        reference=plain,
        device="cuda0",
        seed=1,
    )
    size = 4 * 4096 * 128_256
    print(*found.compared, sep="\n")
    moved = CARD.bytes_to_host
    print(f"{moved / 1e6:.1f} MB came to the host: {moved / size:.2%} of {size / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
