"""Scans in, masks out. Each volume format is a module here, and a line in `kinds`."""
