"""Media whose server opts out of AI training with an `X-Robots-Tag` header."""

from __future__ import annotations

import re
from collections.abc import Iterable

USER_AGENT = "mm-assets"

_DIRECTIVES = frozenset({"noai", "noimageai"})
# A few directives take a value after a colon, and so look like the name of an agent.
_ADDRESSED = re.compile(r"\s*(?!max-|unavailable_after)([^:,]+?)\s*:(.*)")


class OptedOut(bytes):
    """A downloaded body that its server asks not to be used for AI training."""


def opts_out(tags: Iterable[str], user_agent: str) -> bool:
    """Whether an `X-Robots-Tag` header has `noai` or `noimageai` for everyone, for mm-assets or for `user_agent`."""
    for tag in map(str.lower, tags):
        addressed = _ADDRESSED.fullmatch(tag)
        agent, directives = addressed.groups() if addressed else ("*", tag)
        is_ours = agent in ("*", USER_AGENT, *re.findall(r"[\w.-]+", user_agent.lower()))
        if is_ours and not _DIRECTIVES.isdisjoint(map(str.strip, directives.split(","))):
            return True
    return False
