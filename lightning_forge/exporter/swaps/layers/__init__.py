"""Portable forms of fused layers, in one file for each library."""
