"""The local file that a cell names, though it was typed on another system."""

from __future__ import annotations

import errno
import os
import re
import stat
import unicodedata
from dataclasses import dataclass, field
from functools import cached_property

from mm_assets.errors import BadSample
from mm_assets.sources.files import stat_signature

_ABSOLUTE = re.compile(r"\s*([A-Za-z]:)?[/\\]")


def is_absolute(typed: str) -> bool:
    """On any system. Such a path is of the machine that made the table, so its folders say nothing here."""
    return _ABSOLUTE.match(typed) is not None


@dataclass(frozen=True)
class LocalFolder:
    path: str
    confined: bool  # the table is remote, so its paths may not leave this folder
    by_base_name: bool
    _listings: dict[str, dict[str, str]] = field(default_factory=dict)

    def find(self, typed: str) -> tuple[str, str] | BadSample:
        """The file's path and signature, which is "missing" if it is not there; a fault if it cannot be a file."""
        found = self._try(typed)
        if isinstance(found, tuple) and found[1] != "missing":
            return found
        tidy = typed.strip().replace("\\", "/")
        spellings = [tidy, tidy if tidy.isascii() else self._respelled(tidy)]
        # Text pasted from a page has no-break spaces, and a fixed-width export pads with NULs.
        spellings.append(tidy.replace("\xa0", " ").rstrip("\0"))
        if self.by_base_name and is_absolute(tidy):
            name = tidy.rpartition("/")[2]
            if unicodedata.normalize("NFC", name) not in self._names_in_subfolders:
                spellings.append(self._respelled(name))
        for spelling in dict.fromkeys(spellings):
            if spelling != typed and isinstance(other := self._try(spelling), tuple) and other[1] != "missing":
                return other
        return found

    @cached_property
    def _names_in_subfolders(self) -> set[str]:
        below = (names for folder, _, names in os.walk(self.path) if folder != self.path)
        return {unicodedata.normalize("NFC", name) for names in below for name in names}

    def _try(self, typed: str) -> tuple[str, str] | BadSample:
        path = typed if typed[:1] == "/" else f"{self.path}/{typed}"
        if self.confined:
            path = os.path.normpath(path)
            if typed[:1] == "/" or not path.startswith(os.path.join(self.path, "")):
                return BadSample(
                    "missing", f"A remote table may not name {_shown(typed)}, which is outside source.root."
                )
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return path, "missing"
        except ValueError:
            return BadSample("missing", f"{_shown(typed)} cannot be the name of a file.")
        except OSError as error:
            if error.errno in (errno.ENAMETOOLONG, errno.ENOTDIR, errno.ELOOP):
                return BadSample("missing", f"There is no file {_shown(typed)}: {error.strerror}.")
            return BadSample("unreadable", f"{_shown(typed)} cannot be read: {error.strerror}.", lasting=False)
        if not stat.S_ISREG(status.st_mode):
            kind = "folder" if stat.S_ISDIR(status.st_mode) else "pipe or a device"
            return BadSample("unreadable", f"{_shown(typed)} is a {kind}, not a file.")
        return path, stat_signature(status)

    def _respelled(self, typed: str) -> str:
        """Each part of the path with its accents composed or not, as the folder has it. macOS decomposes them."""
        parts: list[str] = []
        for part in typed.split("/"):
            if not part.isascii():
                folder = os.path.join(self.path, "".join(f"{earlier}/" for earlier in parts))
                part = self._listing(folder).get(unicodedata.normalize("NFC", part), part)
            parts.append(part)
        return "/".join(parts)

    def _listing(self, folder: str) -> dict[str, str]:
        if folder not in self._listings:
            try:
                names = os.listdir(folder)
            except (OSError, ValueError):
                names = []
            self._listings[folder] = {unicodedata.normalize("NFC", name): name for name in names if not name.isascii()}
        return self._listings[folder]


def read_local(path: str, typed: str) -> bytes | BadSample:
    try:
        with open(path, "rb") as stream:
            return stream.read()
    except FileNotFoundError:
        return BadSample("missing", f"There is no file {_shown(typed)}.")
    except PermissionError:
        return BadSample("unreadable", f"{_shown(typed)} cannot be read: Permission denied.", lasting=False)


def _shown(typed: str) -> str:
    """Details are published, so an absolute path is shown by its last part."""
    name = os.path.basename(typed.rstrip("/")) if os.path.isabs(typed) else typed
    return repr(name if len(name) <= 120 else f"{name[:117]}...")
