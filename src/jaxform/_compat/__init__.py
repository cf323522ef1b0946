"""The only code that imports `jax._src` or asks which JAX this is."""

from . import (
    constructs,
    derivatives,
    equations,
    fingerprints,
    hijax,
    interception,
    jaxprs,
    primitives,
    sources,
    values,
    version,
)

__all__ = [
    "constructs",
    "derivatives",
    "equations",
    "fingerprints",
    "hijax",
    "interception",
    "jaxprs",
    "primitives",
    "sources",
    "values",
    "version",
]
