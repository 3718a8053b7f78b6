"""Scans in, masks out. Files are recognised by their content, never by their name."""
