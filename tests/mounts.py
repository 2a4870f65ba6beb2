"""Mount namespaces, in which a test can mount things as a container's runtime does."""

import shutil
import subprocess

import pytest


def with_own_mounts(script, *arguments):
    """The command that runs a shell script in a mount namespace of its own. Skips where none can be made."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespaces")
    return [*unshare, "sh", "-ec", script, "sh", *map(str, arguments)]
