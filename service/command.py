"""`convserve serve`. The web stack is imported only once it runs, so the other commands work without it."""

import argparse
import os
import sys

from convserve.service.settings import DEFAULT_MODEL, OPTIONS, Settings, SettingsError, flag, switch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Every option is also a variable: CONVSERVE_MODELS, CONVSERVE_MAX_QUEUE, and so on."
    parser.add_argument(
        "models",
        nargs="*",
        metavar="[NAME=]MODEL",
        help=f"a Hugging Face id, a folder or a file (default: {DEFAULT_MODEL})",
    )
    for option in OPTIONS:
        help = option.metadata["help"]
        if option.metadata["parse"] is switch:
            parser.add_argument(flag(option.name), action="store_const", const="true", help=help)
        else:
            help += "" if option.default is None else f" (default: {option.default})"
            parser.add_argument(flag(option.name), metavar=option.metadata["metavar"], help=help)


def serve(args: argparse.Namespace) -> int:
    """Runs until a signal or a failed start, and returns the exit status."""
    try:
        settings = Settings.read(vars(args), os.environ)
        from convserve.service.lifecycle import run

        return run(settings)
    except SettingsError as error:
        print(f"convserve: error: {error}", file=sys.stderr)
        return 2
