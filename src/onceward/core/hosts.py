"""Which hosts are this machine."""

import functools
import ipaddress


@functools.lru_cache(64)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
