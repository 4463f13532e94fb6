"""The names of the files that hold the weights of a large model."""

import os
import re

DATA_FILE = re.compile(r"[^/\\]+\.[0-9a-f]{16}\.data")


def data_name(file: str, sha256: str) -> str:
    """Return the name of the data file with that checksum. It is stored in the graph, so it is plain ASCII."""
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', os.path.splitext(os.path.basename(file))[0])}.{sha256[:16]}.data"
