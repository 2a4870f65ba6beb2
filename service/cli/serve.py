"""`convserve serve`: the only command that imports the web stack."""

import os
import sys
from argparse import Namespace

from convserve.service.settings import Settings, SettingsError


def serve(args: Namespace) -> int:
    """Runs until a signal or a failed start, and returns the exit status."""
    try:
        settings = Settings.read(vars(args), os.environ)
        from convserve.service.server import run  # only now, so that a bad option is refused at once

        return run(settings)
    except SettingsError as error:
        print(f"convserve: error: {error}", file=sys.stderr)
        return 2
