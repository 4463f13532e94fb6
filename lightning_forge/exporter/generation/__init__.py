"""Exporting a Hugging Face model for decoding, with a key-value cache."""
