"""Network addresses."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Return whether only this machine can reach a program that listens at this host."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
