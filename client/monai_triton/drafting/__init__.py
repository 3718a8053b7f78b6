"""Draft a manifest from an export or from a PACS query, for the user to edit."""
