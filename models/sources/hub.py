"""Checkpoints on the Hugging Face hub, through its client and its cache.

The client retries an unreachable hub for half a minute, file by file. So we ask the hub once, briefly, which
commit the revision stands at: if it does not answer, the cache serves alone, or the load fails at once.

Files are then fetched by that commit. Given a branch's name, the client would point the cache's branch at a new
commit before it had that commit's files, and a failed download would leave no model to start from.

The client's network errors are those of whichever HTTP library its version uses, hence the broad handlers.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub import constants, errors

from convserve.engine.atomic import atomic_file
from convserve.engine.errors import ModelError
from convserve.models.sources.model_files import ModelFiles
from convserve.models.sources.weights import weight_files

log = logging.getLogger(__name__)

T = TypeVar("T")

CACHED_TIMEOUT = 3.0
"""Seconds to wait for the hub's latest commit, when the cache already has a usable copy."""
RETRY_WAITS = (1.0, 2.0, 4.0, 8.0, 15.0)
"""Seconds before each retry of a request that the hub answered with 429 or 5xx, unless it asks for longer."""
RETRY_DEADLINE = 60.0
"""No retry starts later than this many seconds after a request's first try."""

_CONFIG, _PROCESSOR, _PICKLED_WEIGHTS = "config.json", "preprocessor_config.json", "pytorch_model.bin"


class _DownloadError(ModelError):
    """The hub did not deliver a file that the commit may well have."""


class Hub(ModelFiles):
    def __init__(self, repo_id: str, revision: str | None) -> None:
        self.repo_id = repo_id
        self.revision = revision
        self.source = f"{repo_id}@{revision}" if revision else repo_id
        self._commit: str | None = None
        """The commit that every file comes from."""
        self._failure: str | None = None
        """Why the hub cannot be used, if only the cache is available."""
        self._missing: set[tuple[str | None, str]] = set()
        """Commits and names of files that the hub does not have."""
        try:
            url = huggingface_hub.hf_hub_url(repo_id, _CONFIG, revision=revision)
            if config := self._cached(_CONFIG):
                self._commit = config.parent.name
                if self._commit == revision:
                    return
            can_start_offline = self._has_cached_weights()
            ask = partial(huggingface_hub.get_hf_file_metadata, url)
            latest = (ask(timeout=CACHED_TIMEOUT) if can_start_offline else _with_retries(ask)).commit_hash
            if not latest:
                raise ValueError("its answer names no commit")
        except Exception as error:
            self._failure = self._explain(error)
            if not self._commit:
                raise ModelError(f"it is not a local folder, and {self._failure}") from None
            log.info("Using the cached copy of %s: %s", repo_id, self._failure)
            return
        if latest == self._commit:
            return
        if can_start_offline:
            self._update_to(latest)
        else:
            self._commit = latest
            self._point_revision_at(self.fetch(_CONFIG).parent)

    def find(self, name: str) -> Path | None:
        if path := self._cached(name):
            return path
        if self._failure or (self._commit, name) in self._missing:
            return None
        if not (path := self._download(name)):
            self._missing.add((self._commit, name))
        return path

    def names(self) -> list[str]:
        if self._failure:
            raise ModelError(f"its weights are not in the cache, and {self._failure}")
        try:
            return _with_retries(
                lambda: huggingface_hub.HfApi().list_repo_files(self.repo_id, revision=self._commit)
            )
        except Exception as error:
            raise _DownloadError(f"there is no {self.weights}, and {self._explain(error)}") from None

    def as_cached(self) -> "Hub":
        offline = copy(self)
        offline._failure = self._failure or "the hub was not asked"
        return offline

    def _has_cached_weights(self) -> bool:
        try:
            return bool(self._cached(_PICKLED_WEIGHTS) or weight_files(self.as_cached()))
        except ModelError:
            return False

    def _update_to(self, latest: str) -> None:
        """Downloads a newer commit, and only then points the revision at it. If that fails, the older one is used."""
        older, self._commit = self._commit, latest
        try:
            config = self.fetch(_CONFIG)
            self.find(_PROCESSOR)
            weight_files(self)
        except _DownloadError as error:
            self._commit, self._failure = older, str(error)
            log.warning("Using the older, cached copy of %s, as its update failed: %s", self.repo_id, error)
        except ModelError:
            pass  # the new commit has no safetensors, which its reader will report
        else:
            self._point_revision_at(config.parent)

    def _point_revision_at(self, snapshot: Path) -> None:
        """Writes the cache's refs/REVISION, by which a start without the hub finds the snapshot."""
        if self.revision != snapshot.name:
            ref = snapshot.parents[1] / "refs" / (self.revision or constants.DEFAULT_REVISION)
            with suppress(OSError):  # the cache may be read-only
                ref.parent.mkdir(parents=True, exist_ok=True)
                with atomic_file(ref) as file:
                    file.write(snapshot.name.encode())

    def _cached(self, name: str) -> Path | None:
        path = huggingface_hub.try_to_load_from_cache(
            self.repo_id, name, revision=self._commit or self.revision
        )
        return Path(path) if isinstance(path, str) else None

    def _download(self, name: str) -> Path | None:
        if name.endswith(".safetensors"):
            # The client's own bar shows only on a terminal.
            log.info("Downloading %s from %s", name, self.repo_id)
        try:
            return Path(
                _with_retries(
                    lambda: huggingface_hub.hf_hub_download(self.repo_id, name, revision=self._commit)
                )
            )
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:  # the client has made its own retries
            cause = error.__cause__ or error
            # A mirror leaves out the header by which the client knows a missing file.
            if _status(cause) == 404:
                return None
            raise _DownloadError(self._explain(cause)) from None
        except errors.HfHubHTTPError as error:
            raise _DownloadError(self._explain(error)) from None
        except Exception as error:
            raise _DownloadError(f"downloading {name} failed: {error}") from None

    def _explain(self, error: BaseException) -> str:
        hub = f"the hub at {constants.ENDPOINT}"
        match error:
            case errors.HFValidationError():
                return "it is not a valid hub id"
            case errors.OfflineModeIsEnabled():
                return "HF_HUB_OFFLINE forbids a download"
            case errors.GatedRepoError():
                return f"it is gated: ask for access at {constants.ENDPOINT}/{self.repo_id} and set HF_TOKEN"
            case errors.RepositoryNotFoundError():
                return f"{hub} has no such model (a private one needs HF_TOKEN)"
            case errors.RevisionNotFoundError():
                return f"{hub} has no revision {self.revision!r} of it"
            case errors.RemoteEntryNotFoundError():
                return f"{hub} has no config.json for it"
            case errors.HfHubHTTPError():
                answer = f"{hub} answered {error.response.status_code} {error.response.reason_phrase}"
                if _status(error) in (401, 403):
                    return f"{answer}: set HF_TOKEN to a token that is valid and may read this model"
                return answer
        return f"{hub} cannot be reached ({error})"


def _status(error: BaseException) -> int:
    """The HTTP status behind an error, or 0."""
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0


def _with_retries(request: Callable[[], T]) -> T:
    """Repeats a request while the hub is limiting its rate, or failing."""
    deadline = time.monotonic() + RETRY_DEADLINE
    for backoff in RETRY_WAITS:
        try:
            return request()
        except errors.HfHubHTTPError as error:
            status, retry_after = _status(error), error.response.headers.get("Retry-After", "")
            wait = max(backoff, float(retry_after) if retry_after.isdecimal() else 0)
            if (status != 429 and status < 500) or time.monotonic() + wait > deadline:
                raise
            log.warning("The hub answered %d: trying again in %g s", status, wait)
            time.sleep(wait)
    return request()
