"""The live model: what is exported from it, and how it is run without being changed."""
