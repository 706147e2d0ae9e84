"""URLs, and their form that is safe to publish."""

from __future__ import annotations

import hashlib
import re

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(::[A-Za-z0-9+.-]+)*://")
_URL_IN_TEXT = re.compile(r"\b[A-Za-z][A-Za-z0-9+.-]{1,20}://[^\s\"<>]+")
# Half of AWS's secrets hold a slash, so what follows a colon is a password unless it is a port.
_CREDENTIALS = re.compile(r"://(?:[^/?#]*|[^/:@?#\[]+:(?!\d*[/?#])[^@?#]*)@")
# Azure's `container@account` is an address. Its keys and tokens are longer, or hold other characters.
_CONTAINER = re.compile(r"(?:[\w+.-]+::)*(?:abfss?|az|wasbs?)://\$?[\w-]{1,63}@[\w.-]+(?::\d+)?(?=[/?#]|$)", re.I)


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def has_credentials(url: str) -> bool:
    return _without_credentials(url) != url


def names_container(url: str) -> bool:
    return _CONTAINER.match(url) is not None


def _without_credentials(url: str) -> str:
    start = container.end() if (container := _CONTAINER.match(url)) else 0
    return url[:start] + _CREDENTIALS.sub("://", url[start:], count=1)


def public_url(text: str) -> str:
    """A URL without its credentials, and with a digest in place of its query. Other text is returned as it is."""
    if not is_url(text):
        return text
    address, *query = re.split(r"[?#]", _without_credentials(text), maxsplit=1)
    if not any(query):
        return address
    return f"{address}?{hashlib.sha256(query[0].encode(errors='replace')).hexdigest()[:16]}"


def without_secrets(text: str) -> str:
    """`text` with each URL in it made public."""
    return _URL_IN_TEXT.sub(lambda match: public_url(match.group()), text) if "://" in text else text
