"""A quicker way through Jinja's sandbox for the attributes that a chat template reads of every message.

The sandbox finds `message.role` only after an AttributeError, and tests `loop.last` against a dozen types. That is half
of the time that a long chat takes to render.
"""

import contextlib
from typing import Any

from jinja2 import Environment
from jinja2.runtime import LoopContext
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))  # `message.items` is the method, even if there is such a key
_DATA = frozenset({bool, int, str, dict})


def speed_up(source: str) -> None:
    """Changes how long transformers takes to render this template, and nothing of what it renders."""
    with contextlib.suppress(ImportError, AttributeError):  # the name is private, and rendering does not need it
        from transformers.utils.chat_template_utils import _compile_jinja_template

        _shorten_lookups(_compile_jinja_template(source).environment)  # it is cached, and is this template's alone


def _shorten_lookups(sandbox: Environment) -> None:
    checked = type(sandbox).getattr

    def lookup(owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind is dict and name not in _DICT_ATTRIBUTES:
            return owner[name] if name in owner else sandbox.undefined(obj=owner, name=name)
        is_public = (kind is LoopContext or issubclass(kind, Namespace)) and not name.startswith("_")
        if is_public and type(value := getattr(owner, name, None)) in _DATA:
            return value
        return checked(sandbox, owner, name)

    sandbox.getattr = lookup  # type: ignore[method-assign, assignment]
