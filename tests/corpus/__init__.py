"""Stress programs for transformations that must see through higher-order primitives.

Each program applies ``marker`` to a matmul at the innermost place of some construct
and uses ``sin`` nowhere else. A transformation that replaces ``sin`` with ``cos``
is therefore right when it agrees with ``fn(*args, marker=jax.lax.cos)``, in value
and under an outer ``jit``, ``grad`` or ``vmap``.

Custom derivative and batching rules are wrong on purpose, so losing one changes
the result. Their tangents never depend on ``marker``; their primal outputs do.
Where a library's own rule differentiates user code (``custom_root``, ``odeint``), the
marker does not depend on ``args[0]``: a derivative taken inside a rule has already
turned ``sin`` into other primitives before any transformation can see it.
Programs with host effects append to ``EVENTS``.
"""

from . import (  # noqa: F401
    calls,
    combiners,
    custom_rules,
    devices,
    effects,
    loops,
    nestings,
    remat,
    solvers,
    types,
)
from .base import EVENTS, PROGRAMS

__all__ = ["EVENTS", "PROGRAMS"]
