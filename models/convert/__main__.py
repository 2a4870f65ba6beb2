"""The subprocess of an automatic conversion: `SOURCE FOLDER [CHANNELS HEIGHT WIDTH]`. It unpickles nothing.

It ends as soon as its standard input closes, so that it does not outlive a server that is stopped meanwhile.
"""

import os
import sys
import threading
from pathlib import Path

from convserve.engine.errors import ModelError


def _end_with_input() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    if os.name == "posix":  # on Windows, a read of the standard input blocks the loading of libraries
        threading.Thread(target=_end_with_input, daemon=True).start()
    from convserve.models.convert.export import export
    from convserve.models.convert.sources import read_original

    source, folder, *sizes = sys.argv[1:]
    size = (int(sizes[0]), int(sizes[1]), int(sizes[2])) if sizes else None
    try:
        export(read_original(source, input_size=size, pickles=False), Path(folder))
    except (ModelError, OSError) as error:
        sys.exit(" ".join(str(error).split()))
