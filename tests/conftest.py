import gc
import os

# Four devices and quick compiles. XLA may skip a rounding, as it may for users.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0 "
    f"--xla_cpu_parallel_codegen_split_count=1 {os.environ.get('XLA_FLAGS', '')}"
)
# A GPU would otherwise run the float32 oracles in TensorFloat-32.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
os.environ.setdefault("MPLBACKEND", "Agg")

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.compilation_cache import compilation_cache

import gpt2
from jaxform._tiling import rows, running


def pytest_collection_finish():
    """Spare the garbage collector from walking the imported libraries again and again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(autouse=True, scope="session")
def _share_compiled_code(tmp_path_factory):
    """Compile equal programs once. JAX takes no lock on the folder, so each worker has its own."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.set_cache_dir(str(tmp_path_factory.mktemp("compiled")))
    compilation_cache.reset_cache()  # Collection has already compiled, without a folder.


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    yield
    jax.clear_caches()


@pytest.fixture(scope="module")
def distilgpt2():
    return gpt2.load_params(), jnp.array(gpt2.TOKENS)


@pytest.fixture
def small_blocks(monkeypatch):
    """Small arrays span several blocks, and the last is often ragged."""
    monkeypatch.setattr(running, "_SIDE", 25)
    monkeypatch.setattr(running, "_MASKED_SIDE", 25)
    for name in ("_SMALL", "_ROWS_ON_CPU"):
        monkeypatch.setattr(rows, name, 0)
    for name in ("_ON_CPU", "_EXPORTED"):
        monkeypatch.setattr(rows, name, 2**13)
