"""What the user asked of autocast: a dtype, and the matmuls to treat specially.

Throughout `amp`, "matmul" includes convolutions, and "half" means bfloat16 or float16.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxform import Op
from jaxform._common import flags, globs
from jaxform._common.sizes import Memory, in_bytes
from jaxform._common.trees import PyTree

HALVES = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16)
FP8 = jnp.dtype(jnp.float8_e4m3fn)

Pattern = str | Callable[[Op], bool]
Patterns = Pattern | Iterable[Pattern]

# The named scopes that ask for float32: the user's, and that of a matmul which `keep` names.
FULL_PRECISION, CHOSEN = "full_precision", "keep[chosen]"


@overload
def full_precision(fn: None = None, /) -> contextlib._GeneratorContextManager[None]: ...
@overload
def full_precision(fn: Callable[..., PyTree], /) -> Callable[..., PyTree]: ...
def full_precision(
    fn: Callable[..., PyTree] | None = None, /
) -> contextlib.AbstractContextManager[None] | Callable[..., PyTree]:
    """Keep the matmuls and convolutions in a block of code in float32 under `autocast`.

    Use it in a `with` statement, or as a decorator. Outside `autocast` it is only a
    `jax.named_scope`.
    """
    return _scope() if fn is None else _scope()(fn)


@contextlib.contextmanager
def _scope() -> Iterator[None]:
    with jax.named_scope(FULL_PRECISION):
        yield


def has_precision(op: Op) -> bool:
    """Whether a matmul's author has said how precise it must be."""
    precision = op.params["precision"]
    parts = precision if isinstance(precision, tuple) else (precision,)
    defaults = None, lax.Precision.DEFAULT, lax.DotAlgorithmPreset.DEFAULT
    return any(part not in defaults for part in parts)


class Reason(enum.Enum):
    """Why a matmul stays in float32."""

    OFF = "autocast has dtype=float32"
    KEEP = "matches keep"
    FULL_PRECISION = "under full_precision"
    PRECISION = "its author set a precision"
    FEW_TERMS = "contracts too few elements to gain"
    THIN = "is too thin to gain"
    FILTER = "filters one channel at a time, or a few"
    LOOKUP = "is a lookup or a stencil"
    LOGARITHM = "is the argument of a logarithm"
    DISTANCE = "is part of a distance that is exponentiated or ranked"
    UPSTREAM = "feeds a cheap matmul that needs float32"
    PHASE = "is a phase"
    ROUTER = "is small, and chooses what happens next"
    RUNNING_SUM = "is a running sum that is exponentiated"
    ADAPTER = "would round away an update to its weight"
    FACTOR = "has a factor from linear algebra"
    EXACT = "is cast to an integer or factorised"
    SOLVER = "inside a linear solver"
    KERNEL = "inside a Pallas kernel"

    @property
    def mark(self) -> str:
        """The named scope that records the decision, for reports and any outer autocast."""
        return f"float32[{self.name.lower()}]"

    @property
    def tag(self) -> str:
        """The named scope that passes a finding on to later passes, which `force` may overrule."""
        return f"autocast[{self.name.lower()}]"


class Half(enum.Enum):
    """Why a matmul runs in bfloat16, though FP8 was asked for."""

    LOGITS = "gives logits, which stay float32"
    NO_WEIGHT = "has no weight to put in FP8"
    SMALL = "too small for FP8 to pay"
    KIND = "has no FP8 kernel"

    @property
    def mark(self) -> str:
        return f"bfloat16[{self.name.lower()}]"


_HALF_MARKS = {reason.mark: reason for reason in Half}
_MARKS = {reason.mark: reason for reason in Reason}
_TAGS = {reason.tag: reason for reason in Reason}
# The scope of a matmul that has been found to be a router.
ROUTER = Reason.ROUTER.tag
# These follow from a matmul's shape and its dataflow. The rest can be read from the code around it.
FOUND_BY_ANALYSIS = frozenset(
    {
        Reason.FEW_TERMS,
        Reason.THIN,
        Reason.FILTER,
        Reason.LOOKUP,
        Reason.PHASE,
        Reason.LOGARITHM,
        Reason.DISTANCE,
        Reason.RUNNING_SUM,
        Reason.EXACT,
        Reason.FACTOR,
        Reason.UPSTREAM,
    }
)
# These also widen a matmul that its author wrote in half.
REQUESTS = Reason.KEEP, Reason.FULL_PRECISION


def requested(scope: str) -> Reason | None:
    """The way in which the user asked for float32 in a named scope, if they did."""
    parts = scope.split("/")
    if CHOSEN in parts:
        return Reason.KEEP
    return Reason.FULL_PRECISION if FULL_PRECISION in parts else None


def tagged_reason(scope: str) -> Reason | None:
    """The reason that an earlier pass left in a named scope, if one did."""
    return next((_TAGS[part] for part in scope.split("/") if part in _TAGS), None)


def marked_reason(scope: str) -> Reason | None:
    """The reason that an autocast recorded in a named scope, if one did."""
    return next((_MARKS[part] for part in scope.split("/") if part in _MARKS), None)


def marked_half(scope: str) -> Half | None:
    """The reason for bfloat16 in place of FP8 that an autocast recorded, if one did."""
    return next((_HALF_MARKS[part] for part in scope.split("/") if part in _HALF_MARKS), None)


def unmarked(scope: str) -> str:
    """A named scope without the parts that autocast added."""
    marks = {*_MARKS, *_HALF_MARKS, *_TAGS, CHOSEN}
    return "/".join(part for part in scope.split("/") if part not in marks)


@dataclasses.dataclass(frozen=True)
class CastPolicy:
    """The arguments of `autocast`. With `fp8`, `dtype` is bfloat16, for the other matmuls."""

    dtype: np.dtype
    keep: tuple[Pattern, ...]
    force: tuple[Pattern, ...]
    recompute: bool
    fuse: bool
    fp8: bool
    memory: int | None

    @classmethod
    def checked(
        cls,
        dtype: DTypeLike,
        keep: Patterns,
        force: Patterns,
        recompute: bool,
        fuse: bool,
        memory: Memory | None = None,
    ) -> CastPolicy:
        """From the arguments as the user gave them. It raises if one is not valid."""
        flags.check(recompute=recompute, fuse=fuse)
        parsed = _checked_dtype(dtype)
        takes = "globs such as '*attention*', or predicates on a jaxform.Op"
        is_fp8 = parsed == FP8
        return cls(
            dtype=jnp.dtype(jnp.bfloat16) if is_fp8 else parsed,
            keep=globs.listed("keep", keep, takes),
            force=globs.listed("force", force, takes),
            recompute=bool(recompute),
            fuse=bool(fuse) and parsed != jnp.float32,
            fp8=is_fp8,
            memory=None if memory is None else in_bytes(memory),
        )

    @property
    def patterns(self) -> tuple[Pattern, ...]:
        """The entries of `keep`, then those of `force`. A set of them is held as a bit mask."""
        return self.keep + self.force

    def matching_path(self, path: str) -> int:
        """The patterns that match an argument's path. A predicate never does."""
        return _bits([isinstance(p, str) and globs.matches(p, path) for p in self.patterns])

    def matching_op(self, op: Op) -> int:
        """The globs that match an operation's scope, and the predicates that accept it."""
        return _bits(
            [globs.matches(p, op.scope) if isinstance(p, str) else p(op) for p in self.patterns]
        )

    def overrule(self, reason: Reason | None, matched: int) -> Reason | None:
        """Apply the user's choices to a matmul that would stay in float32 for `reason`."""
        if self.dtype == jnp.float32:
            return Reason.OFF
        keep_bits = (1 << len(self.keep)) - 1
        if reason is Reason.KEEP or matched & keep_bits:
            return Reason.KEEP
        # Any other match is one of `force`.
        return None if matched else reason

    def written_reason(self, op: Op, *, is_half: bool) -> Reason | None:
        """Why a matmul stays in float32, going by its own settings and its named scopes."""
        if marked := marked_reason(op.scope):
            return marked
        reason = requested(op.scope)
        if reason is None and not is_half:
            reason = Reason.PRECISION if has_precision(op) else tagged_reason(op.scope)
        # `force` would not reach a fused operation, so it does not count here.
        return self.overrule(reason, self.matching_op(op)) or reason


def _checked_dtype(dtype: DTypeLike) -> np.dtype:
    try:
        parsed = None if dtype is None else jnp.dtype(dtype)  # NumPy takes None for float64.
    except TypeError:
        parsed = None
    if parsed is None or parsed not in (*HALVES, FP8, jnp.float32):
        given = dtype if parsed is None else parsed.name
        raise ValueError(
            "autocast's dtype must be jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, or "
            f"jnp.float32 to turn it off, not {given!r}."
        )
    return parsed


def _bits(matches: Sequence[bool]) -> int:
    return sum(1 << i for i, is_match in enumerate(matches) if is_match)
