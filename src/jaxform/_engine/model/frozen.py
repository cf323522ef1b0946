"""Base classes whose subclasses become frozen dataclasses by themselves."""

import dataclasses
from typing import Any


class Frozen:
    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(
            f"{type(self).__name__} is frozen, so {name!r} cannot be assigned. "
            "A rule keeps what changes in op.state."
        )

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot delete field {name!r}")


def make_dataclass(cls: type, *, eq: bool) -> None:
    dataclasses.dataclass(frozen=True, eq=eq)(cls)
    # `Frozen` guards the fields, and without these a redundant @dataclass decorator is harmless.
    del cls.__setattr__, cls.__delattr__
