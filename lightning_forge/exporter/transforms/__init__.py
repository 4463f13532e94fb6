"""From a verified file to another file."""
