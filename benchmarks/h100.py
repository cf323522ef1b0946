"""Compiling for this machine's GPU or, without one, for an H100 that is not there.

It needs jaxform's "cuda" extra. Import it before JAX first uses a device.
"""

import ctypes
import functools
import importlib.util

import jax
from jax.experimental import topologies

try:
    HAS_GPU = ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
except OSError:
    HAS_GPU = False
if not (HAS_GPU or importlib.util.find_spec("libtpu")):
    jax.config.update("jax_platforms", "cpu")

TARGET = """
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3" core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_block_limit: 65536 registers_per_core_limit: 65536 device_address_bits: 64
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.15.0" cub_version: "3.1.2"
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 15 patch: 0 }
"""


@functools.cache
def devices(count=1):
    if HAS_GPU and jax.device_count() >= count:
        return jax.devices()[:count]
    jax.devices()  # This loads the CUDA plugin.
    described = {"target_config": TARGET, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc(platform="cuda", **described).devices


def compiled(fn, *args, **options):
    """`fn` compiled for one device, given arrays or their types, and XLA's options."""
    mesh = jax.sharding.Mesh(devices(), ("device",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    return jax.jit(fn).lower(*types).compile(options)
