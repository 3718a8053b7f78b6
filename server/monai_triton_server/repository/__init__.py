"""The folders that Triton serves: their configs, their health, and how they are changed."""
