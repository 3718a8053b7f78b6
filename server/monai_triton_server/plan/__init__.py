"""The stored formats, and the one compiler that turns them into a typed plan."""
