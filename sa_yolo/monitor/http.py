"""The HTTP session of snapshot sources and the webhook, and descriptions of network errors that contain no URL."""

import os
import socket
import ssl
from http.client import responses

import aiohttp


def create_session(timeout: float) -> aiohttp.ClientSession:
    """Return a session in which each request, including the response body, may take `timeout` seconds."""
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=timeout), headers={"User-Agent": "sa-yolo"})


def describe_status(status: int) -> str:
    """Use the standard reason phrase, because the server's own could echo the URL."""
    return f"HTTP {status} {responses.get(status, '')}".rstrip()


def describe_network_error(error: BaseException) -> str:
    """Describe `error` without its message, which may contain the URL."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        error = error.certificate_error
    elif isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"TLS certificate rejected: {error.verify_message}; SSL_CERT_FILE selects the trusted certificates"
    if isinstance(error, ssl.SSLError):
        return "TLS handshake failed"
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, socket.gaierror):
        return "host name not found"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return f"connection failed: {type(error).__name__}"
