"""Makes every HTTP client, so that all take the same proxy and trust the same authorities.

No library is left to read the environment by itself: aiohttp would also read ~/.netrc, and send
its passwords to servers that the user never chose them for. Each library is imported when used.
"""

import contextlib
import functools
import ipaddress
import logging
import os
import re
import ssl
import sys
import urllib.request
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from onceward.core.hosts import is_loopback

if TYPE_CHECKING:
    import aiohttp

log = logging.getLogger(__name__)

AUTHORITY_FILES = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS")
# Shorter than servers commonly keep an idle connection. A request written to one that the server
# is just closing could not be told from a lost answer.
KEEP_ALIVE = 1.5

# Some servers hold a compressed stream back, or give the length from before compression.
_HEADERS = {"Accept-Encoding": "identity"}
_HTTP = ("http", "https")


class UnusableProxy(ValueError):
    """The text does not quote the proxy's URL, which may hold a password."""


def session_for(
    url: str, timeout: "aiohttp.ClientTimeout", tls: ssl.SSLContext | None = None
) -> "aiohttp.ClientSession":
    """A session for requests to the origin of `url`. Raises UnusableProxy.

    Give credentials with each request: aiohttp shows a session's own headers to the proxy.
    """
    import aiohttp

    proxy = proxy_for(url)
    if tls is None and any(urlsplit(each).scheme == "https" for each in (url, proxy or "")):
        tls = tls_context()
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE, ssl=tls or True),
        timeout=timeout,
        headers=_HEADERS,
        proxy=proxy,
        # A balancer wants its cookie back as it was set, also if it is known by an IP address.
        cookie_jar=aiohttp.CookieJar(unsafe=True, quote_cookie=False),
    )


def httpx_options(url: str) -> dict[str, Any]:
    """The same for an httpx client, which the OAuth and model libraries need."""
    import httpx2

    options = {"trust_env": False, "verify": tls_context(), "headers": _HEADERS}
    socks = ("socks5", "socks5h") if find_spec("socksio") else ()
    if proxy := proxy_for(url, (*_HTTP, *socks)):
        tls = tls_context() if urlsplit(proxy).scheme == "https" else None
        options["proxy"] = httpx2.Proxy(proxy, ssl_context=tls)
    return options


def proxy_for(url: str, kinds: tuple[str, ...] = _HTTP) -> str | None:
    """The proxy that the variables, or else the system's settings, name. Raises UnusableProxy."""
    target = urlsplit(url)
    host = target.hostname or ""
    if is_loopback(host):
        return None
    proxies = urllib.request.getproxies()
    scheme = target.scheme if target.scheme in proxies else "all"
    port = target.port or (443 if target.scheme == "https" else 80)
    if scheme not in proxies or _is_exempt(host, port, proxies.get("no", "")):
        return None
    proxy = proxies[scheme] if "://" in proxies[scheme] else f"http://{proxies[scheme]}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(proxy)
        if parts.scheme in kinds and parts.hostname and parts.port != 0:
            return proxy
    if scheme == "all":  # It often names a SOCKS proxy, for other programs. Node ignores it too.
        return None
    raise UnusableProxy(f"{scheme.upper()}_PROXY is not the URL of an http:// or https:// proxy")


def _is_exempt(host: str, port: int, no_proxy: str) -> bool:
    """The standard library knows names and the system's own list, but no wildcard or network."""
    for entry in filter(None, re.split(r"[,\s]+", no_proxy.lower())):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False):
                return True
        ending = "." + entry.lstrip("*.")
        if entry == "*" or f".{host}".endswith(ending) or f".{host}:{port}".endswith(ending):
            return True
    return bool(urllib.request.proxy_bypass(host))


@functools.cache
def tls_context() -> ssl.SSLContext:
    """Trusts the system's authorities, and those in the files that the variables name."""
    context = _system_context()
    context.set_alpn_protocols(["http/1.1"])
    # Python 3.13 began to refuse the sloppy certificates of many company proxies. Node takes them.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    for name in AUTHORITY_FILES:
        if path := os.environ.get(name):
            try:
                context.load_verify_locations(path)
            except OSError as fault:
                cause = "it is not PEM" if isinstance(fault, ssl.SSLError) else fault.strerror
                log.warning("%s is ignored: no certificate is read from %s (%s)", name, path, cause)
    return context


def _system_context() -> ssl.SSLContext:
    """Where OpenSSL has the system's store, truststore would load it anew for each connection."""
    has_store = sys.platform == "linux" and ssl.get_default_verify_paths().cafile
    if has_store or os.environ.get("SSL_CERT_DIR"):  # Only OpenSSL reads that variable.
        return ssl.create_default_context()
    import truststore

    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
