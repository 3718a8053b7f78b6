"""`remove` and `restore`: take versions and models out of a repository, and put them back."""
