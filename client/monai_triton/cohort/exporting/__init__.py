"""A training set from a results folder, which is only read."""
