"""Masks and previews: how they are written, known as ours, and read back after an edit."""
