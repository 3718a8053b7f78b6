"""`list`: what a repository holds."""
