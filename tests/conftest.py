import contextlib
import gc
import os
from unittest import mock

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
import numpy as np
import pytest
from jax import lax
from jax._src import tree_util  # noqa: TID251
from jax.experimental.compilation_cache import compilation_cache

from jaxform._fuse.loops import online_softmax, rows
from jaxform._fuse.loops.scores import ScoreTile


class _PytreeTypes:
    def __contains__(self, kind):
        return tree_util.default_registry.is_node(kind)


# Flax 0.12.12's NNX imports this private table, which JAX 0.12.2 removed. jaxform does not use it.
if not hasattr(tree_util, "_registry"):
    tree_util._registry = _PytreeTypes()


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
    import gpt2  # Only pytest puts the examples on the path, and a fuzzer runs without it.

    return gpt2.load_params(), jnp.array(gpt2.TOKENS)


@contextlib.contextmanager
def smaller_blocks():
    """Small arrays span several blocks, and the last is often ragged."""
    with (
        mock.patch.multiple(online_softmax, _SIDE=25, _MASKED_SIDE=25, _FEWEST_SCORES_ON_CPU=0),
        mock.patch.multiple(
            rows, _SMALL=0, _ROWS_ON_CPU=0, _BYTES_ON_CPU=2**13, _BYTES_IF_EXPORTED=2**13
        ),
    ):
        yield


@pytest.fixture
def small_blocks():
    with smaller_blocks():
        yield


@pytest.fixture
def visits(monkeypatch):
    """Counts the cells whose scores are computed, with blocks of 16."""
    count, make = [], ScoreTile.__init__

    def counting(self, *args):
        make(self, *args)
        self.scores += 0 * jax.pure_callback(
            lambda _: count.append(1) or np.float32(0),
            jax.ShapeDtypeStruct((), jnp.float32),
            lax.stop_gradient(self.scores),
        )

    monkeypatch.setattr(online_softmax, "_MASKED_SIDE", 16)
    monkeypatch.setattr(ScoreTile, "__init__", counting)
    return count
