"""Many scans into one results folder, which a second run completes.

`preparing` checks the options against the models, and `memory` says what the folder has of each.
`run` takes a few scans at a time. `to_folder` or `to_file` leads each one through `steps` (find,
read, send, write), and `record` stores what came of it. A step imports only the steps after it.
"""
