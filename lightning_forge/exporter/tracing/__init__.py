"""From a model to a graph. Nothing here knows a file."""
