"""The parts of the experiment, the most valuable first. Each is one run of pytest."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    """Some test files, and the options that choose among their tests.

    Attributes:
        rehearsed_on: "simulated" or "cpu": where it runs without a GPU.
        in_rehearsal: Further options there, which leave little more than one test of each kind.
    """

    about: str
    files: tuple[str, ...]
    options: tuple[str, ...] = ("--dl-framework=torch",)
    rehearsed_on: str = "simulated"
    in_rehearsal: tuple[str, ...] = ()
    gpus: int = 1


# The simulated device has no nested tensors.
_WITHOUT_NESTED = ("-k", "not varlen")
# The language layers are by far the dearest to check, so they come last.
_LAYERS = tuple(
    f"benches/layers/test_{name}.py" for name in ("deep500", "deepbench", "modern", "language")
)
# JAX compiles every drawn shape, so its whole suite would not fit in a part.
_FEW_FOR_JAX = "test_memory or softmax or square"
PARTS = {
    "timers": Part("the timers, beside do_bench and CUPTI", ("experiments/gpu/timers.py",)),
    "triton": Part(
        "right and wrong Triton kernels, and one that loses the context",
        ("experiments/gpu/triton_kernels.py",),
        rehearsed_on="cpu",
    ),
    "layers": Part(
        "the layer suite at full size, in fp32",
        _LAYERS,
        ("--dl-framework=torch", "--dl-precision=fp32"),
        in_rehearsal=_WITHOUT_NESTED,
    ),
    "large": Part("the check at a language model's size", ("experiments/gpu/large.py",)),
    "gate": Part("a gate with a planted wait, and its false alarms", ("experiments/gpu/gate.py",)),
    "decoding": Part(
        "prefill and decode",
        ("benches/models/test_zoo.py::test_generation",),
        ("--dl-framework=torch", "--dl-model=llama", "--dl-precision=bf16"),
        in_rehearsal=("-k", "short"),
    ),
    "readings": Part(
        "NVML, energy, throttling and transfers",
        ("experiments/gpu/readings.py", "benches/devices"),
        ("--dl-framework=torch", "--dl-precision=fp32", "--dl-energy", "--dl-sustain=10"),
        in_rehearsal=("-k", "readings or matmul_rate"),
    ),
    "jax": Part(
        "JAX's layers, memory and threads",
        ("experiments/gpu/in_jax.py", "benches/layers/test_deep500.py"),
        ("--dl-framework=jax", "--dl-precision=fp32,bf16", "--dl-threads=1", "-k", _FEW_FOR_JAX),
        rehearsed_on="cpu",
        in_rehearsal=("-k", "test_memory"),
    ),
    "half-layers": Part(
        "the layer suite at full size, in bf16",
        _LAYERS,
        ("--dl-framework=torch", "--dl-precision=bf16"),
        in_rehearsal=("-k", "test_add"),
    ),
    "graphs": Part(
        "layers replayed as CUDA graphs",
        _LAYERS,
        ("--dl-framework=torch", "--dl-precision=bf16", "--dl-phase=forward", "--dl-cache=graph"),
        in_rehearsal=("-k", "test_add"),
    ),
    "models": Part(
        "a model in every phase, and a contest of its modes",
        (
            "benches/models/test_zoo.py::test_model",
            "benches/frameworks/test_contests.py::test_modes",
        ),
        ("--dl-framework=torch", "--dl-model=alexnet_cifar", "--dl-precision=fp32"),
        in_rehearsal=("-k", "(test_model and train) or (test_modes and forward)"),
    ),
    "ranks": Part(
        "collectives over NCCL",
        ("benches/distributed/test_collectives.py::test_collective",),
        rehearsed_on="cpu",
        in_rehearsal=("-k", "broadcast and 16kB"),
        gpus=2,
    ),
}
