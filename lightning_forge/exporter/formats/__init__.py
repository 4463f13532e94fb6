"""From a graph to a file. A format is one module here, and one line in `registry.py`."""
