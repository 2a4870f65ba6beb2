"""The `convserve` command. Each subcommand is imported when it runs, so that `--help` answers at once."""

import os
import pkgutil
import sys
from collections.abc import Sequence

from convserve.engine.errors import InputError, ModelError
from convserve.service.cli import terminal
from convserve.service.cli.arguments import parse

# The exit statuses that a shell reports for a process killed by SIGINT and by SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parse(argv)
        with terminal.attached():
            status: int = pkgutil.resolve_name(args.run)(args)
            sys.stdout.flush()  # so that a closed pipe or a full disk raises inside this `try`
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit
        return _PIPE_CLOSED
    except (ModelError, InputError, RuntimeError, OSError, MemoryError) as error:
        terminal.notice(f"error: {str(error) or type(error).__name__}")
        return 1
