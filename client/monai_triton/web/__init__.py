"""What is served to browsers. It needs the `web` extra."""
