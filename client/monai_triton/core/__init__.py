"""What the client and the server share: scans, the wire contract, reports, cards and errors."""
