"""`add`: from a source to a new version in a repository."""
