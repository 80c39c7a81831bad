"""Whole CUDA files, cut down to their device code. docs/architecture.md says how."""
