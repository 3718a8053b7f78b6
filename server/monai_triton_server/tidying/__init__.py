"""`list` and `remove`: what a repository holds, and taking versions and models out of it."""
