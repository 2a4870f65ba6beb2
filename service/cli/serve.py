"""`convserve serve`: the only command that imports the web stack."""

import os
import sys
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from convserve.service.settings import DEFAULT_MODEL, Settings, SettingsError, given


def serve(args: Namespace) -> int:
    """Runs until a signal or a failed start, and returns the exit status."""
    try:
        settings = read_settings(vars(args), os.environ)
        from convserve.service.supervisor.server import run  # slow, so options are checked first

        return run(settings)
    except SettingsError as error:
        print(f"convserve: error: {error}", file=sys.stderr)
        return 2


def read_settings(flags: Mapping[str, Any], environment: Mapping[str, str]) -> Settings:
    """Precedence: flags, then environment variables, then a model's entry in the file, then the rest of the file."""
    values = given(flags, environment)
    if "config" in values:
        from convserve.service.cli.config_file import merge_config_file  # it imports the model readers

        values = merge_config_file(values)
    if not (values.get("models") or "model_dir" in values):
        values["models"] = [DEFAULT_MODEL]
    return Settings(**values)
