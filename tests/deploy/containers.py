"""Builds the Dockerfile and runs the result, with no container engine and no registry. It needs root."""

import json
import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from tests.deploy.tools import run
from tests.service.servers import ROOT

_NETWORK_SETTINGS = (
    *("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "PIP_DEFAULT_TIMEOUT"),
    *("HF_ENDPOINT", "HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT"),
)

# What `docker run --read-only` does to the file system. The mounts end with their namespace.
_ENTER = """
mount --bind "$root" "$root"
mount -o remount,bind,ro "$root"
mount -t proc proc "$root/proc"
mount --rbind /dev "$root/dev"
mount --rbind /sys "$root/sys"
mount --bind "$cache" "$root/cache"
# A change of user undoes unshare's --kill-child, so setpriv asks for that again.
exec chroot --userspec "$user" --groups "" "$root" /usr/bin/setpriv --pdeathsig KILL /usr/bin/env -i "$@"
"""


@dataclass(frozen=True)
class Image:
    root: Path
    config: dict
    unpacked_bytes: int

    @property
    def environment(self):
        return dict(entry.split("=", 1) for entry in self.config["Env"])

    def command(self, cache, *arguments, **environment):
        """Runs `arguments` as process 1 and as the image's user, with only the folder `cache` to write to."""
        volume = (self.root / "cache").stat()
        os.chown(cache, volume.st_uid, volume.st_gid)  # as Docker does to a new volume
        cache.chmod(volume.st_mode)
        return [
            *("env", f"root={self.root}", f"cache={cache}", f"user={self.config['User']}"),
            *("unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", _ENTER, "sh"),
            *(f"{name}={value}" for name, value in {**self.environment, **environment}.items()),
            *arguments,
        ]


class Builder:
    def __init__(self, folder):
        self._folder = folder
        self._secrets = self._network_secrets()
        self.base = os.environ.get("TEST_IMAGE_BASE") or self._bootstrap()

    def buildah(self, *arguments):
        storage = ("--root", self._folder / "storage", "--runroot", self._folder / "state")
        return run("buildah", *storage, *arguments, timeout=1200).strip()

    def build(self, tag, **arguments):
        self.buildah(
            *("build", "--isolation=chroot", "--layers", "--format=docker", f"--tag={tag}", *self._secrets),
            *(f"--build-arg={name}={value}" for name, value in {"BASE": self.base, **arguments}.items()),
            ROOT,
        )
        description = json.loads(self.buildah("inspect", "--type=image", tag))
        # Layers in local storage are plain tar files. Their sum counts what a later layer hides, too.
        size = sum(layer["size"] for layer in json.loads(description["Manifest"])["layers"])
        root = self.buildah("mount", self.buildah("from", "--pull-never", tag))
        return Image(Path(root), description["Docker"]["config"], size)

    def close(self):
        self.buildah("rm", "--all")
        shutil.rmtree(self._folder / "storage")  # gigabytes, which pytest would keep

    def _bootstrap(self):
        """Debian 12 with apt, its Python 3.11 and nothing else, in place of python:3.11-slim."""
        archive = self._folder / "base.tar"
        run(
            *("mmdebstrap", "--variant=essential", "--include=apt,python3-venv,ca-certificates,libstdc++6"),
            *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "man", "locale")),
            *("--dpkgopt=force-unsafe-io", "bookworm", archive),
            timeout=1200,
        )
        container = self.buildah("from", "scratch")
        self.buildah("add", container, archive, "/")
        self.buildah("config", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin", container)
        self.buildah("commit", "--format=docker", container, "debian-python")
        archive.unlink()
        return "localhost/debian-python"

    def _network_secrets(self):
        """Lets the build reach the index and the hub as this process would."""
        settings = {name: os.environ[name] for name in _NETWORK_SETTINGS if name in os.environ}
        secrets = [f"--secret=id=environment,src={self._folder / 'environment'}"]
        if certificates := os.environ.get("PIP_CERT") or os.environ.get("SSL_CERT_FILE"):
            secrets.append(f"--secret=id=certificates,src={certificates}")
            settings["PIP_CERT"] = settings["SSL_CERT_FILE"] = "/run/secrets/certificates"
        lines = (f"{name}={shlex.quote(value)}\n" for name, value in settings.items())
        (self._folder / "environment").write_text("".join(lines))
        return secrets
