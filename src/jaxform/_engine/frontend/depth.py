"""Room on Python's stack for deeply nested programs.

Transforming a construct takes about three times the frames that tracing it did. So while any
transform is running, Python's recursion limit is raised by enough for what JAX itself can trace.

Python 3.12 has a second limit, on the C stack, which cannot be raised. A call with `*args` counts
towards it unless the callee is a plain function, so the calls made at every level avoid bound
methods and callable objects.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator

from ..model.errors import UnsupportedError

_EXTRA_FRAMES = 3000


class NestingError(UnsupportedError, RecursionError):
    pass


class _Loan:
    lock = threading.Lock()
    users = limit = 0


def _borrow(frames: int) -> None:
    with _Loan.lock:
        _Loan.users += frames
        if (frames, _Loan.users) == (1, 1):
            _Loan.limit = sys.getrecursionlimit()
            sys.setrecursionlimit(_Loan.limit + _EXTRA_FRAMES)
        # A limit that someone else has set in the meantime stays.
        elif not _Loan.users and sys.getrecursionlimit() == _Loan.limit + _EXTRA_FRAMES:
            sys.setrecursionlimit(_Loan.limit)


@contextlib.contextmanager
def headroom() -> Iterator[None]:
    _borrow(1)
    try:
        yield
    except RecursionError as error:
        if isinstance(error, NestingError):
            raise
        raise NestingError(
            "The program is nested too deeply for Python's stack, or calls itself without end. "
            "Nest fewer calls and loops, for instance with one jax.lax.scan over the layers, or "
            "raise the limit with sys.setrecursionlimit."
        ) from None
    finally:
        _borrow(-1)
