"""Helpers for keeping a run's sockets on the loopback interface, where other machines cannot reach them."""

import ipaddress
import sys

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def loopback_variables() -> dict[str, str]:
    """Return the environment variables that confine gloo and NCCL to the loopback interface."""
    interface = "lo" if sys.platform == "linux" else "lo0"
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
