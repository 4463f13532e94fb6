"""Keeping the ranks of a distributed run in step."""
