"""The `Interpreter` that a frame holds. It is this module, so a call goes straight to its code."""

from .deferred import defer
from .dispatch import check_operands, dispatch
from .lookup import construct_for
from .loop import evaluate, run
from .reach import enters
from .sealing import rewrite
from .tracing import trace

__all__ = [
    "check_operands",
    "construct_for",
    "defer",
    "dispatch",
    "enters",
    "evaluate",
    "rewrite",
    "run",
    "trace",
]
