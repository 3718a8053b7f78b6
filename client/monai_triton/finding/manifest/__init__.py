"""Files that name scans: a list of paths, or a manifest, which is a table of cases."""
