"""`make soak`: load, kills, full disks, odd files and long scans, on loopback, with the demo network."""


class SoakError(Exception):
    """The server or the client broke a promise."""


def require(holds: object, promise: str) -> None:
    """Fail the soak unless the promise holds."""
    if not holds:
        raise SoakError(f"not so: {promise}")
