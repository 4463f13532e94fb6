"""A model folder: what is written beside the file, so that other people and their loaders can use it."""
