"""A scan's way, in order: find its record, read its earlier result, send it, write its files."""
