"""Compares the masks and the scores of two results folders. `run.compare_folders` does all of it."""
