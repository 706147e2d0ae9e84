"""Downloaded bodies that are plainly not the media that was asked for. The decoders judge all others."""

from __future__ import annotations

import re

_PAGE = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*)?<(?:!doctype\s+html|html|head|body|script|title)\b", re.I)
_MARKUP = re.compile(rb"(?:\xef\xbb\xbf)?\s*<")
# Pillow decodes a PNG that lacks only its last checksums.
_PNG_SLACK = 16


def body_problem(body: bytes, content_type: str, has_length: bool) -> str | None:
    """What completes a sentence about the URL. The type alone says nothing: many servers call a picture HTML."""
    if not body:
        return "answered with an empty body"
    if (_MARKUP if "html" in content_type else _PAGE).match(body, 0, 1024):
        return "answered with a web page, not a picture or a video"
    return "answered with a picture that is cut short" if _is_cut_short(body, has_length) else None


def _is_cut_short(body: bytes, has_length: bool) -> bool:
    # A JPEG that lacks only its end marker decodes, so the server's word on the length counts for more.
    if body.startswith(b"\xff\xd8\xff") and not has_length:
        # The metadata is passed over, since a thumbnail there has an end marker of its own.
        start = 2
        while start + 4 <= len(body) and body[start] == 0xFF and 0xE0 <= body[start + 1] < 0xFF:
            start += 2 + int.from_bytes(body[start + 2 : start + 4])
        return body.rfind(b"\xff\xd9", start) < 0
    if body.startswith(b"\x89PNG\r\n\x1a\n") and not body.endswith(b"IEND\xaeB`\x82"):
        start, kind = 8, b""
        while start + 8 <= len(body) and kind != b"IEND":
            kind = body[start + 4 : start + 8]
            start += 12 + int.from_bytes(body[start : start + 4])
        return kind == b"IDAT" and start > len(body) + _PNG_SLACK
    if body.startswith(b"RIFF") and body[8:12] == b"WEBP":
        return int.from_bytes(body[4:8], "little") + 8 > len(body)
    return False
