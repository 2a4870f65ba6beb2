"""The `convserve` command. Each subcommand is imported when it runs, so that `--help` answers at once."""

import os
import pkgutil
import sys
from collections.abc import Sequence

from convserve.engine.errors import InputError, ModelError
from convserve.service.cli import terminal
from convserve.service.cli.arguments import parse

# As a shell reports a process that the signal has killed.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parse(argv)
        with terminal.attached():
            status: int = pkgutil.resolve_name(args.run)(args)
            sys.stdout.flush()  # here, where a closed pipe or a full disk is handled
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return _PIPE_CLOSED
    except (ModelError, InputError, RuntimeError, OSError, MemoryError) as error:
        terminal.notice(f"error: {str(error) or type(error).__name__}")
        return 1
