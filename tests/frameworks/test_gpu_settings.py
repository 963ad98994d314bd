"""What torch, Triton and JAX do on a GPU, as far as it shows without one."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pytest_dlbench import frameworks, retirement
from pytest_dlbench.frameworks.torch import triton_precision
from pytest_dlbench.settings import Cell

HINT = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."


@pytest.mark.parametrize(
    ("text", "kind", "is_lost"),
    [
        (f"CUDA error: out of memory{HINT}", "memory", False),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`", "memory", False),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "memory", False),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "memory", False),
        ("Triton Error [CUDA]: out of memory", "memory", False),
        ("out of resource: shared memory, Required: 9, Hardware limit: 8", None, False),
        (f"CUDA error: invalid configuration argument{HINT}", None, False),
        (f"CUDA error: device-side assert triggered{HINT}", None, True),
        ("CUDA error: misaligned address", None, True),
        ("Triton Error [CUDA]: an illegal memory access was encountered", None, True),
        ("INTERNAL: CUDA_ERROR_LAUNCH_FAILED: unspecified launch failure", None, True),
    ],
)
def test_cudas_errors_are_told_apart(text, kind, is_lost):
    error = RuntimeError(text)
    assert frameworks.load("torch").classify(error) == kind
    assert (retirement.lost_device_error(error) is error) == is_lost


def test_a_dot_is_compiled_with_tf32_only_outside_an_fp32_test(monkeypatch, tmp_path):
    # Earlier releases leave the setting out of their cache's key, as docs/timing.md warns.
    triton = pytest.importorskip("triton", minversion="3.3")
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    card = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 80, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", card, raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setitem(globals(), "tl", tl)

    @triton.jit
    def square(x):
        at = x + 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)[None, :]
        tl.store(at, tl.dot(tl.load(at), tl.load(at)))

    def uses_tf32():
        return "inputPrecision = tf32" in square.warmup(torch.float32, grid=(1,)).asm["ttir"]

    seen = [uses_tf32()]
    with triton_precision.without_tf32():
        seen.append(uses_tf32())
    seen.append(uses_tf32())
    assert seen == [True, False, True]
    assert "TRITON_F32_DEFAULT" not in os.environ


@pytest.mark.parametrize(
    ("precision", "timed"), [("fp32", True), ("fp16", False), ("bf16", False), ("autocast", False)]
)
def test_jax_times_half_precisions_with_the_products_that_its_users_get(precision, timed):
    jax = pytest.importorskip("jax")
    adapter = frameworks.load("jax")

    def is_highest():
        square = jax.ShapeDtypeStruct((4, 4), "float32")
        return "HIGHEST" in jax.jit(lambda x: x @ x).lower(square).as_text()

    with adapter.configured(Cell("jax", "cpu", precision, "forward"), None):
        assert is_highest() is timed
        with adapter.exploring("fp32"):
            assert is_highest()


@pytest.mark.parametrize(("limit", "expected"), [(2**30, 2**20), (2**24, None)])
def test_jax_measures_a_call_that_stays_under_an_earlier_peak(monkeypatch, limit, expected):
    jax = pytest.importorskip("jax")
    from pytest_dlbench.frameworks.jax import memory

    stats = {"bytes_in_use": 0, "peak_bytes_in_use": 10 * 2**20, "bytes_limit": limit}

    def allocate(size):
        stats["bytes_in_use"] += size
        stats["peak_bytes_in_use"] = max(stats["peak_bytes_in_use"], stats["bytes_in_use"])

    def zeros(shape, dtype, device):
        array = jax.numpy.zeros(shape, dtype)
        allocate(array.nbytes)
        return array

    card = SimpleNamespace(memory_stats=stats.copy)
    monkeypatch.setattr(memory.tensors, "native_device", lambda _: card)
    monkeypatch.setattr(memory, "jnp", SimpleNamespace(zeros=zeros, uint8="uint8"))
    assert memory.peak_memory("cuda0", lambda: allocate(2**20)) == expected


def test_jax_gets_its_thread_count_although_collection_lists_its_devices(project, monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.setenv("PJRT_NPROC", "2")
    source = """
        import jax
        jax.devices()

        @pytest.mark.dlbench(frameworks="jax", phases="forward")
        def test_it(dlbench):
            assert dlbench(jax.numpy.sin, X, check=False).timing.conditions.threads == 1
        """
    project.run(source, "--dl-threads=1", subprocess=True).assert_outcomes(passed=1)


def test_the_cuda_image_has_a_compiler_for_triton():
    stages = (Path(__file__).parents[2] / "Dockerfile").read_text().split("\nFROM ")
    [cuda] = [stage for stage in stages if stage.startswith("base AS cuda")]
    assert "gcc libc6-dev" in cuda
