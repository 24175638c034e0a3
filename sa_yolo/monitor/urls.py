"""Expand and validate URLs that may contain secrets. No message of this module contains more than scheme and host."""

import os
import re
from collections.abc import Collection
from urllib.parse import quote, unquote, urlsplit

from sa_yolo.core.errors import UserError
from sa_yolo.io.streams import redact_address

HTTP_SCHEMES = ("http", "https")
MQTT_SCHEMES = ("mqtt", "mqtts")
STREAM_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "srt")
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def expand_variables(text: str, setting: str) -> str:
    """Replace each ${NAME} with that environment variable, percent-encoded in a URL's userinfo and query values.

    Args:
        text: A URL or a path.
        setting: The flag or key to name in an error.
    """

    def substitute_variable(match: re.Match[str]) -> str:
        value = os.environ.get(match[1])
        if not value:
            raise UserError(f"{setting} uses the environment variable {match[1]}, which is not set. Set it.")
        before, after = text[: match.start()], text[match.end() :]
        is_userinfo = re.fullmatch(r"\w+://[^/]*", before) and re.match(r"[^/]*@", after)
        is_query_value = re.search(r"://.*[?&][^=&]+=$", before)
        return quote(value, safe="") if is_userinfo or is_query_value else value

    return _VARIABLE.sub(substitute_variable, text)


def parse_url(text: str, schemes: Collection[str], setting: str) -> str:
    """Return the URL `text` with its variables expanded. Raise a UserError that names `setting` if it is invalid."""
    url = expand_variables(text, setting).strip()
    scheme = re.match(r"([a-zA-Z][\w+.-]*)://", url)
    if not scheme or scheme[1].lower() not in schemes:
        expected = ", ".join(f"{name}://" for name in schemes)
        raise UserError(f"{setting} must start with one of {expected}, got {scheme[0] if scheme else 'no scheme'}.")
    try:
        parts = urlsplit(url)
        # Userinfo that contains one of / ? # would be parsed as the host.
        is_valid = bool(parts.hostname) and parts.port != 0 and "@" not in parts.fragment and url.isprintable()
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UserError(
            f"{setting} has no valid host and port. Write a password as ${{NAME}}, for an environment variable, or "
            "percent-encode it."
        )
    return parts.scheme + url[len(parts.scheme) :]


def split_credentials(url: str) -> tuple[str, tuple[str, str] | None]:
    """Return `url` without its userinfo, and the decoded user name and password if it has any."""
    parts = urlsplit(url)
    if parts.username is None:
        return url, None
    credentials = unquote(parts.username), unquote(parts.password or "")
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), credentials


def redact_urls(text: str) -> str:
    """Reduce every URL in `text` to its scheme and host."""
    return re.sub(r"\w+://[^\s,]\S*", lambda match: redact_address(match[0]), text)
