"""This host's addresses, and its limit on open sockets."""

import fcntl
import ipaddress
import logging
import os
import resource
import socket
import struct
from contextlib import suppress

log = logging.getLogger(__name__)

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915  # Linux's request for the IPv4 address of an interface
_SPARE_FILES = 512  # for the rest of the process


def own_address(master: str) -> str:
    """The address of the interface that the user has named for gloo, or else of the one that reaches the master.

    The host's name is of no use, because Debian and Ubuntu resolve it to 127.0.1.1.
    """
    if named := os.environ.get(INTERFACE_VARIABLE):
        return _interfaces().get(named.split(",")[0]) or _address_toward(master)
    return _address_toward(master)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def choose_gloo_interface(master: str) -> None:
    """Before gloo connects several nodes: name an interface for it, if it would otherwise listen on loopback."""
    if INTERFACE_VARIABLE in os.environ:
        return
    with suppress(OSError):
        if not is_loopback(_address_toward(socket.gethostname())):
            return
    with suppress(OSError):  # torch reports a master that cannot be reached.
        address = _address_toward(master)
        external = {name: own for name, own in _interfaces().items() if not is_loopback(own)}
        # On the master's own node, its name may resolve to loopback too. Then the first interface is the best guess.
        chosen = [name for name, own in external.items() if own == address or is_loopback(address)]
        if chosen and not master.startswith(("127.", "::1", "localhost")):
            log.warning("This host's name resolves to loopback, so YaFSDP sets %s=%s.", INTERFACE_VARIABLE, chosen[0])
            os.environ[INTERFACE_VARIABLE] = chosen[0]


def allow_open_files(count: int) -> bool:
    """Raise the soft limit to make room for this many more files or sockets. Return False if the hard one is lower."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = len(os.listdir("/dev/fd")) + count + _SPARE_FILES
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
    return not 0 <= hard < wanted


def _address_toward(host: str) -> str:
    """Connecting a datagram socket sends nothing. It only chooses a route."""
    family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 comes first.
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def _interfaces() -> dict[str, str]:
    """The IPv4 address of each interface that has one."""
    found = {}
    for _, name in socket.if_nameindex():
        with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            found[name] = socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))[20:24])
    return found
