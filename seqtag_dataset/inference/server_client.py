"""The HTTP client for an OpenAI-compatible server.

urllib3 reads no proxy variable and no `.netrc`, and redirects are refused, so requests go only to
the given address.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from typing import Any

import urllib3

from ..errors import ModelError, OptionError, format_option, quote_excerpt

API_KEY_VARIABLE = "SEQTAG_API_KEY"
_BASE_URL_PATTERN = re.compile(r"https?://[^\s/@?#\\]+(/[^\s?#@]*)?")
_ESCAPE_PATTERN = r"(?:\\+u00|%)\w\w|&#?\w+;"
_CONNECT_TIMEOUT_SECONDS = 10
_MAX_IDLE_CONNECTIONS = 256
_MAX_RETRY_AFTER_SECONDS = 600


class _Retry(urllib3.Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """Some servers send a fraction. Zero selects the exponential backoff."""
        try:
            seconds = super().parse_retry_after(retry_after)
        except urllib3.exceptions.InvalidHeader:
            seconds = float(retry_after) if re.fullmatch(r"\d+\.\d+", retry_after) else 0
        if seconds > _MAX_RETRY_AFTER_SECONDS:
            raise urllib3.exceptions.HTTPError(
                f"Retry-After: {retry_after} exceeds {_MAX_RETRY_AFTER_SECONDS} seconds"
            )
        return seconds


_RETRY_POLICY = _Retry(
    total=6,
    connect=2,
    read=2,
    other=0,
    allowed_methods=None,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    backoff_factor=0.5,
    raise_on_status=False,
)


@cache
def _get_pool_manager(process_id: int) -> urllib3.PoolManager:
    """A forked process must not read answers from its parent's connections."""
    return urllib3.PoolManager(maxsize=_MAX_IDLE_CONNECTIONS)


class ServerClient:
    """Sends JSON requests from any thread. A pickled copy has no key, and reads the variable."""

    def __init__(self, base_url: str, api_key: str | None, timeout: float) -> None:
        # These messages omit the values, which may be secret.
        if not isinstance(base_url, str) or not _BASE_URL_PATTERN.fullmatch(base_url):
            raise OptionError(
                f"{format_option('base_url')} must be a URL such as http://localhost:8000/v1, with "
                f"no password or query; put a key in the variable {API_KEY_VARIABLE}"
            )
        api_key = os.environ.get(API_KEY_VARIABLE, "") if api_key is None else api_key
        if not isinstance(api_key, str) or not re.fullmatch("[!-~]*", api_key.strip()):
            raise OptionError("the API key must be a string of ASCII characters without spaces")
        if not isinstance(timeout, int | float) or not 0 < timeout < float("inf"):
            raise OptionError(f"{format_option('timeout', timeout)} must be a positive number")
        self.base_url: str = base_url.rstrip("/")
        self._api_key: str = api_key.strip()
        self._timeout: float = timeout

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.base_url, None, self._timeout)

    def request_json(
        self, path: str, body: object = None, ignored_statuses: Collection[int] = ()
    ) -> Any:
        """POST `body`, or else GET. Return `None` for one of `ignored_statuses`."""
        try:
            response = _get_pool_manager(os.getpid()).request(
                "GET" if body is None else "POST",
                f"{self.base_url}/{path}",
                json=body,
                headers={"Authorization": f"Bearer {self._api_key}"} if self._api_key else {},
                timeout=urllib3.Timeout(connect=_CONNECT_TIMEOUT_SECONDS, read=self._timeout),
                retries=_RETRY_POLICY,
                redirect=False,
            )
        except urllib3.exceptions.HTTPError as error:
            hint = f"check the server, {format_option('base_url')} and {format_option('timeout')}"
            cause = str(getattr(error, "reason", error))
            raise self.make_error(path, "no answer", cause, hint) from None
        if response.status in ignored_statuses:
            return None
        status_text = f"HTTP status {response.status}"
        if response.status in (401, 403):
            # The body may quote a part of the key.
            hint = f"set the variable {API_KEY_VARIABLE}, or api_key, to this server's key"
            raise self.make_error(path, status_text, hint=hint)
        if location := response.get_redirect_location():
            hint = f"redirects are not followed, so change {format_option('base_url')}"
            raise self.make_error(path, f"{status_text} with the location", location, hint)
        if response.status == 200:
            with suppress(ValueError):
                return response.json() or {}
            status_text = "the answer is not JSON"
        hint = f"check {format_option('served_model_name')}, and that the URL ends in /v1"
        body_text = response.data.decode(errors="replace")
        raise self.make_error(path, status_text, body_text, hint if response.status == 404 else "")

    def make_error(self, path: str, reason: str, detail: str = "", hint: str = "") -> ModelError:
        """`detail` is the server's text, from which the key is removed."""
        if self._api_key:
            # JSON, `repr`, URLs and HTML may escape the key's punctuation.
            character_patterns = (
                character
                if character.isalnum()
                else rf"(?:\\*{re.escape(character)}|{_ESCAPE_PATTERN})"
                for character in self._api_key
            )
            detail = re.sub("".join(character_patterns), "[API key]", detail)
        message = f"{self.base_url}/{path}: {reason}"
        message += f": {quote_excerpt(detail, 300)}" if detail else ""
        return ModelError(f"{message}; {hint}" if hint else message)
