"""What is served to browsers and viewers. It needs the `web` extra."""
