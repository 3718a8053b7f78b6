"""A manifest: a spreadsheet of cases. `sheet` reads its cells, and `cases` says what they mean."""
