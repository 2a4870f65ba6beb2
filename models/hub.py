"""Checkpoints on the Hugging Face hub, through its client and its cache."""

from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from convserve.engine.errors import ModelError
from convserve.models.repository import Repository


class Hub(Repository):
    def __init__(self, repo_id: str, revision: str | None) -> None:
        self.repo_id = repo_id
        self.revision = revision
        self.timm_source = f"hf-hub:{repo_id}@{revision}" if revision else f"hf-hub:{repo_id}"

    def find(self, name: str) -> Path | None:
        cached = huggingface_hub.try_to_load_from_cache(self.repo_id, name, revision=self.revision)
        if isinstance(cached, str):
            return Path(cached)
        try:
            return Path(huggingface_hub.hf_hub_download(self.repo_id, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise ModelError(f"the hub did not give {name} ({type(error).__name__})") from None

    def names(self) -> list[str]:
        return huggingface_hub.list_repo_files(self.repo_id, revision=self.revision)
