"""Test cases, and comparing an exported model with the eager one on them."""
