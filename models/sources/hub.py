"""Checkpoints on the Hugging Face hub, through its client and its cache.

The client retries an unreachable hub for half a minute, file by file. So we ask the hub once, briefly, which
commit the revision stands at: if it does not answer, the cache serves alone, or the load fails at once.

The client's network errors are those of whichever HTTP library its version uses, hence the broad handlers.
"""

import logging
from copy import copy
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from convserve.engine.errors import ModelError
from convserve.models.sources.repository import Repository

log = logging.getLogger(__name__)

CACHED_PATIENCE = 3.0
"""Seconds to wait for news of a checkpoint that is already in the cache."""


class Hub(Repository):
    def __init__(self, repo_id: str, revision: str | None) -> None:
        self.repo_id = repo_id
        self.revision = revision
        self.source = f"{repo_id}@{revision}" if revision else repo_id
        self._failure: str | None = None
        cached = None
        try:
            url = huggingface_hub.hf_hub_url(repo_id, "config.json", revision=revision)
            cached = self._cached("config.json")
            cached_commit = cached.parent.name if cached else None
            if cached and cached_commit == revision:
                return
            timeout = CACHED_PATIENCE if cached else constants.HF_HUB_ETAG_TIMEOUT
            commit = huggingface_hub.get_hf_file_metadata(url, timeout=timeout).commit_hash
        except Exception as error:
            self._failure = self._explain(error)
            if not cached:
                raise ModelError(f"it is not a local folder, and {self._failure}") from None
            log.info("Using the cached copy of %s: %s", repo_id, self._failure)
            return
        if commit != cached_commit:
            self._download("config.json")  # which points the cache's revision at the new commit

    def find(self, name: str) -> Path | None:
        return self._cached(name) or (None if self._failure else self._download(name))

    def names(self) -> list[str]:
        if self._failure:
            raise ModelError(f"its weights are not in the cache, and {self._failure}")
        try:
            return huggingface_hub.HfApi().list_repo_files(self.repo_id, revision=self.revision)
        except Exception as error:
            raise ModelError(f"there is no {self.weights}, and {self._explain(error)}") from None

    def as_cached(self) -> "Hub":
        offline = copy(self)
        offline._failure = self._failure or "the hub was not asked"
        return offline

    def _cached(self, name: str) -> Path | None:
        path = huggingface_hub.try_to_load_from_cache(self.repo_id, name, revision=self.revision)
        return Path(path) if isinstance(path, str) else None

    def _download(self, name: str) -> Path | None:
        if name.endswith(".safetensors"):
            # The client's own bar shows only on a terminal.
            log.info("Downloading %s from %s", name, self.repo_id)
        try:
            return Path(huggingface_hub.hf_hub_download(self.repo_id, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            raise ModelError(self._explain(error.__cause__ or error)) from None
        except errors.HfHubHTTPError as error:
            raise ModelError(self._explain(error)) from None
        except Exception as error:
            raise ModelError(f"downloading {name} failed: {error}") from None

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
                return f"{hub} answered {error.response.status_code} {error.response.reason_phrase}"
        return f"{hub} cannot be reached ({error})"
