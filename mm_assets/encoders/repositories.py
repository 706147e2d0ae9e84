"""Where a model's files are: a folder, or one commit on the hub."""

from __future__ import annotations

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from mm_assets.encoders.identity import Identity
from mm_assets.errors import BuildError, RecipeError
from mm_assets.fingerprints import fingerprint

INDEX = "model_index.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_SECONDS = 10


class Repository(Protocol):
    """Files are named by their path within the repository. `memo` is what the next build can start from."""

    name: str
    memo: dict[str, Any]

    def has(self, file: str) -> bool: ...

    def read_json(self, file: str) -> dict[str, Any]: ...

    def pipeline_index(self, subfolder: str) -> dict[str, Any] | None:
        """The model_index.json of the diffusers pipeline that has `subfolder` as a component, if there is one."""

    def path(self, file: str) -> Path:
        """The file on this machine, downloaded if need be."""

    def version(self, files: Sequence[str]) -> dict[str, str]:
        """`{"commit": ...}` or `{"digest": ...}`: it changes when these files do."""

    def digest(self, file: str) -> str:
        """The file's SHA-256. Weights on the hub are not downloaded for it."""

    def lacks(self, what: str, fix: str) -> RecipeError: ...


def open_repository(name: str, revision: str | None, folder: Path, previous: Identity | None, role: str) -> Repository:
    """A folder if there is one of that name, else a hub model. `role` names its part of the identity's memo."""
    memo = previous.memo.get(role, {}) if previous else {}
    place = folder / os.path.expanduser(name)
    if place.is_dir():
        return Folder(name, place, {"digests": dict(memo.get("digests", {}))})
    if place.is_file():
        raise RecipeError(f"The {role} {name} is a file. Name the folder that holds it.")
    if not _HUB_NAME.fullmatch(name):
        raise RecipeError(f"There is no folder {place} for the {role} {name}. Correct the path, or give a hub name.")
    if (memo.get("name"), memo.get("revision")) == (name, revision):
        return HubCommit(name, {**memo, "json": dict(memo["json"])})
    commit = None
    if previous and role == "model" and (previous.model, previous.details.get("revision")) == (name, revision):
        # An identity read back from a manifest has no memo, and still pins its commit.
        commit = previous.details.get("commit")
    return HubCommit(name, {"name": name, "revision": revision, "json": {}, **_listing(name, commit or revision)})


def cached_index(name: str, revision: str | None, folder: Path) -> dict[str, Any] | None:
    """The model_index.json of a hub pipeline, if the hub's cache has it."""
    if (folder / os.path.expanduser(name)).exists() or not _HUB_NAME.fullmatch(name):
        return None
    if revision:
        files = [snapshot / INDEX] if (snapshot := _cached_snapshot(name, revision)) else []
    else:
        files = sorted(_cache(name).glob(f"snapshots/*/{INDEX}"), key=lambda file: -file.lstat().st_mtime_ns)
    return next((_read_json(file, f"{INDEX} of {name}") for file in files if file.is_file()), None)


@dataclass
class Folder:
    name: str
    root: Path
    memo: dict[str, Any]

    def has(self, file: str) -> bool:
        return (self.root / file).is_file()

    def read_json(self, file: str) -> dict[str, Any]:
        return _read_json(self.root / file, f"{file} of {self.name}")

    def pipeline_index(self, subfolder: str) -> dict[str, Any] | None:
        # The root may itself be the component, and either the component or the path to it may be a link.
        for place in (Path(os.path.abspath(self.root / subfolder)), (self.root / subfolder).resolve()):
            file = place.parent / INDEX
            if file.is_file() and place.name in (index := _read_json(file, str(file))):
                return index
        return None

    def path(self, file: str) -> Path:
        return self.root / file

    def version(self, files: Sequence[str]) -> dict[str, str]:
        return {"digest": fingerprint(sorted((Path(file).name, self.digest(file)) for file in files))}

    def lacks(self, what: str, fix: str) -> RecipeError:
        return RecipeError(f"The folder {self.name} has no {what}. {fix}")

    def digest(self, file: str) -> str:
        try:
            stat = self.path(file).stat()
            signature = f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
            if self.memo["digests"].get(file, [None])[0] != signature:
                with self.path(file).open("rb") as stream:
                    if stream.peek().startswith(b"version https://git-lfs"):
                        raise RecipeError(f"{file} of {self.name} is a Git LFS pointer. Run `git lfs pull` there.")
                    self.memo["digests"][file] = [signature, hashlib.file_digest(stream, "sha256").hexdigest()]
        except OSError as error:
            raise RecipeError(f"{file} of {self.name} cannot be read: {error.strerror}.") from error
        return str(self.memo["digests"][file][1])


@dataclass
class HubCommit:
    name: str
    memo: dict[str, Any]

    def has(self, file: str) -> bool:
        return file in self.memo["files"]

    def read_json(self, file: str) -> dict[str, Any]:
        if file not in self.memo["json"]:
            self.memo["json"][file] = _read_json(self.path(file), f"{file} of {self.name}")
        return dict(self.memo["json"][file])

    def pipeline_index(self, subfolder: str) -> dict[str, Any] | None:
        parent, component = posixpath.split(subfolder)
        file = posixpath.join(parent, INDEX)
        # An offline listing has only the cached files, so it cannot show that this is no pipeline.
        is_expected = self.has(file) or (self.memo.get("offline") and component.startswith("text_encoder"))
        if component and is_expected and file not in self.memo["json"] and not self._cached(file).is_file():
            # Without a network a listing fails at once, where a download retries for 20 seconds.
            listing = _listing(self.name, self.memo["commit"])
            if listing.get("offline"):
                raise RecipeError(
                    f"The model hub cannot be reached, and the cached copy of {self.name} has no {file}, which says "
                    "how its T5 is run. Connect to the network for one build, or name a folder."
                )
            self.memo["files"] = listing["files"]
            self.memo.pop("offline", None)
        if component and self.has(file) and component in (index := self.read_json(file)):
            return index
        return None

    def path(self, file: str) -> Path:
        if self._cached(file).is_file():
            return self._cached(file)
        from huggingface_hub import constants, hf_hub_download

        with self._fetching(file):
            where = {"endpoint": constants.ENDPOINT, "cache_dir": constants.HF_HUB_CACHE}
            return Path(hf_hub_download(self.name, file, revision=self.memo["commit"], **where))  # type: ignore[call-overload]

    def version(self, files: Sequence[str]) -> dict[str, str]:
        # A gated model lists its files for anyone. Only asking for one tells whether this user may have it.
        if self.memo.pop("gated", False) and not self._cached(files[-1]).is_file():
            self._etag(files[-1])
        return {"commit": self.memo["commit"]}

    def digest(self, file: str) -> str:
        # The hub's tag of a large file is its SHA-256, and names its copy in the cache. A small one's is git's hash.
        # That copy may be a link itself, to a file that is named by its Xet hash, so only one link is followed.
        if (cached := self._cached(file)).is_file():
            etag = Path(os.readlink(cached)).name if cached.is_symlink() else ""
        else:
            etag = self._etag(file)
        if re.fullmatch("[0-9a-f]{64}", etag):
            return etag
        with self.path(file).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def _etag(self, file: str) -> str:
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self.name, file, revision=self.memo["commit"], endpoint=constants.ENDPOINT)
        with self._fetching(file):
            return get_hf_file_metadata(url, timeout=_HUB_SECONDS).etag or ""

    def lacks(self, what: str, fix: str) -> RecipeError:
        if self.memo.get("offline"):
            return RecipeError(
                f"The model hub cannot be reached, and the cached copy of {self.name} has no {what}. "
                "Connect to the network, or name a folder."
            )
        return RecipeError(f"{self.name} on the model hub has no {what}. {fix}")

    def _cached(self, file: str) -> Path:
        return _cache(self.name) / "snapshots" / str(self.memo["commit"]) / file

    @contextmanager
    def _fetching(self, file: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except (OSError, errors.HTTPError) as error:  # type: ignore[attr-defined]
            raise _refusal(self.name, self.memo["commit"], error) or BuildError(
                f"Downloading {file} of {self.name} failed: {_first_line(error)} "
                "Check the network and the space in the hub's cache, then build again."
            ) from error


def _listing(name: str, revision: str | None) -> dict[str, Any]:
    """The commit that a revision stands for, and its files: from the hub, or failing that from its local cache."""
    from huggingface_hub import HfApi, constants, errors

    try:
        # The branch is named, as in a download. Asked for none, a mirror may give a commit that it does not list.
        info = HfApi(endpoint=constants.ENDPOINT).model_info(name, revision=revision or "main", timeout=_HUB_SECONDS)
    except errors.HFValidationError as error:
        raise RecipeError(f"{name} is no folder beside the recipe, and no hub name: {_first_line(error)}") from error
    except (OSError, errors.HTTPError) as error:  # type: ignore[attr-defined]
        if refusal := _refusal(name, revision, error):
            raise refusal from error
        if snapshot := _cached_snapshot(name, revision):
            files = sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())
            return {"commit": snapshot.name, "files": files, "offline": True}
        raise RecipeError(
            f"The model hub cannot be reached ({_first_line(error)}), and {name} is not in its local cache. "
            "Connect to the network, or name a folder that holds the model."
        ) from error
    ref = _cache(name) / "refs" / (revision or "")
    if revision and revision != info.sha and not ref.exists():
        # As a download by this name would, so that the name is known without a network.
        with suppress(OSError):
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(str(info.sha))
    return {"commit": info.sha, "files": [file.rfilename for file in info.siblings or []], "gated": bool(info.gated)}


def _refusal(name: str, revision: str | None, error: BaseException) -> RecipeError | None:
    """The error for an answer of the hub that asking again will not change."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if not isinstance(error, errors.HfHubHTTPError):
        return None
    log_in = "set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.GatedRepoError):
        return RecipeError(f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then {log_in}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return RecipeError(f"{name} has no revision {revision} on the model hub. Set `revision` to one that it has.")
    if error.response.status_code in (401, 403, 404):
        return RecipeError(
            f"{name} is no folder beside the recipe, and the model hub does not give it "
            f"(HTTP {error.response.status_code}). Check the name; if the model is private, {log_in}."
        )
    return None


def _cache(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    ref, snapshots = _cache(name) / "refs" / (revision or "main"), _cache(name) / "snapshots"
    commit = ref.read_text().strip() if ref.is_file() else revision
    if commit and (snapshots / commit).is_dir():
        return snapshots / commit
    # A download by commit, as ours are, leaves no ref.
    return None if revision else max(snapshots.glob("*"), key=lambda path: path.stat().st_mtime_ns, default=None)


def _read_json(path: Path, label: str) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RecipeError(f"{label} cannot be read as JSON: {_first_line(error)} Get the model again.") from error
    if not isinstance(data, dict):
        raise RecipeError(f"{label} should hold a JSON object. Get the model again.")
    return data


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".") + "."
