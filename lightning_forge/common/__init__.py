"""Helpers shared by the three cores."""
