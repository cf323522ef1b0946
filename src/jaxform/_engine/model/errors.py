"""Errors, and how they come to say where they happened."""

from collections.abc import Callable


class UnsupportedError(RuntimeError):
    """A transform cannot be applied to part of a program.

    The message gives the reason and a way forward, then the primitive, its operand types, the
    user's line and the enclosing constructs.
    """

    __module__ = "jaxform"


def append(error: BaseException, text: str) -> None:
    """Add a paragraph to an error's message, keeping its type and traceback."""
    if type(error).__str__ is BaseException.__str__ and len(error.args) <= 1:
        if not error.args:
            error.args = (text,)
            return
        if isinstance(error.args[0], str):
            error.args = (f"{error.args[0]}\n\n{text}",)
            return
    error.add_note(text)


def locate(error: BaseException, describe: Callable[[], str]) -> None:
    """Say where an error happened, unless an operation further in has already done so."""
    if not (isinstance(error, RecursionError) or error.__dict__.get("_jaxform_located")):
        error.__dict__["_jaxform_located"] = True
        append(error, describe())
