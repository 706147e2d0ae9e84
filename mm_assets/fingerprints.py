"""Digests of plain data."""

from __future__ import annotations

import hashlib
import json

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def fingerprint(*values: object) -> str:
    """128 bits that stand for JSON-able values, as hexadecimal."""
    return hashlib.sha256(_encode(values).encode()).hexdigest()[:32]


def hash64(data: str | bytes) -> int:
    content = data.encode(errors="surrogatepass") if isinstance(data, str) else data
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
