"""What the command line says to a person."""

import difflib
import os
import sys
import traceback
from collections.abc import Iterable


def complain(message: str, severity: str = "error") -> None:
    print(f"pyhalgrad: {severity}: {' '.join(message.split())}", file=sys.stderr)


def describe(error: BaseException, script: str | None = None) -> str:
    """The error's message, led by the line of the user's `script` that it arose in, if any."""
    if isinstance(error, OSError) and error.filename is not None:
        message = f"{error.filename}: {error.strerror}"
    else:
        message = str(error) or type(error).__name__
    frames = traceback.extract_tb(error.__traceback__) if script else []
    for frame in reversed(frames):
        if os.path.realpath(frame.filename) == os.path.realpath(script or ""):
            return f"{script}, line {frame.lineno}: {type(error).__name__}: {message}"
    return message


def unknown(what: str, name: str, known: Iterable[str], otherwise: str = "") -> ValueError:
    names = list(known)
    guesses = difflib.get_close_matches(name, names, 1)
    guess = f"did you mean {guesses[0]!r}? " if guesses else ""
    return ValueError(
        f"{what} {name!r}; {guess}{otherwise or 'expected one of ' + ', '.join(names)}"
    )
