"""Records get published, so they name no user, machine or home folder."""

import getpass
import os
import pwd
import re
import socket
from contextlib import suppress
from typing import Annotated

from pydantic import AfterValidator, PlainSerializer


def storable(name: str) -> str:
    """JSON cannot hold the bytes of a file name that is not UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def portable(text: str) -> str:
    """Return a path, a command's word or a traceback with placeholders, which `local` fills in again."""
    home = os.path.expanduser("~").rstrip("/")  # noqa: PTH111
    for folder in (home, os.path.realpath(home)) if home else ():
        text = re.sub(rf"(?<![\w.~/}}-]){re.escape(folder)}(?![\w.@-])", "~", text)
    for placeholder, name in _own_names().items():
        if name in text:
            text = "".join(_replaced(word, name, placeholder) for word in re.split(r"(\s+)", text))
    text = re.sub(r"(?:(?<=/home/)|(?<=/Users/))[\w.@-]+", lambda name: _unless_a_user(name[0]), text)
    return re.sub(r"(mail.user\W+)[^\s\"',}]+@[\w.-]+", r"\1ADDRESS", storable(text))


def local(path: str) -> str:
    """Return the path that a portable one stands for on this machine."""
    for placeholder, name in _own_names().items():
        path = path.replace(placeholder, name)
    return os.path.expanduser(path)  # noqa: PTH111


def _own_names() -> dict[str, str]:
    host, _, domain = socket.gethostname().partition(".")
    names = {"${DOMAIN}": domain, "${HOSTNAME}": host}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names["${USER}"] = getpass.getuser()
    return {placeholder: name for placeholder, name in names.items() if name}


def _replaced(word: str, name: str, placeholder: str) -> str:
    """A name such as "test" or "lr" is left where it stands alone, as a plain word, a flag or a key."""
    if name.isalpha() and re.fullmatch(rf"[^\w/]*{name}([^\w/]*|=.*)", word):
        return word
    return re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", placeholder, word)


def _unless_a_user(name: str) -> str:
    """Shared data often lives in a folder such as /home/datasets, which names nobody."""
    try:
        pwd.getpwnam(name)
    except KeyError:
        return name
    return "SOMEONE"


# The types of a record's fields. Each is made portable as it is written.
PortableText = Annotated[str, PlainSerializer(portable, when_used="json")]
PortablePath = Annotated[PortableText, AfterValidator(local)]
