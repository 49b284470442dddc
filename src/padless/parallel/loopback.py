"""Helpers for keeping a run's sockets on the loopback interface, where other machines cannot reach them."""

import ipaddress
import socket
import sys
from contextlib import suppress

import psutil

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_this_machine(host: str) -> bool:
    """Return whether a host name or an address belongs to one of this machine's network interfaces."""
    with suppress(OSError, UnicodeError):
        own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
        addresses = (str(entry[4][0]) for entry in socket.getaddrinfo(host, None))
        return any(is_loopback(address) or address in own for address in addresses)
    return is_loopback(host)


def loopback_variables() -> dict[str, str]:
    """Return the environment variables that confine gloo and NCCL to the loopback interface."""
    interface = "lo" if sys.platform == "linux" else "lo0"
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
