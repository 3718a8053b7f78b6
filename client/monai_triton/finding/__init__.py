"""From what a user names (files, folders, zips, lists, a PACS) to the scans in it."""
