"""`python -m convserve` is the `convserve` command."""

import sys

from convserve.service.cli import main

if __name__ == "__main__":
    sys.exit(main())
