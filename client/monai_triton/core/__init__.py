"""What the client and the server share: scans, the wire contract, reports, cards and errors."""

VERSION = "0.3.0"  # here, since the packed environment has no package metadata
