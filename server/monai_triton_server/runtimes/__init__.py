"""The formats that a network is served in."""
