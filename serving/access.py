"""Who may call: whoever has the token or, where there is none, only programs on this machine."""

import hmac
import ipaddress
import os
import re

from starlette.exceptions import HTTPException
from starlette.requests import Request

from dermray.errors import UserError

TOKEN_VARIABLE = "DERMRAY_TOKEN"


def configured_token() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()  # a secret's file often ends in a newline
    if token and not re.fullmatch(r"[!-~]+", token):
        raise UserError(f"{TOKEN_VARIABLE} must be ASCII without spaces, to fit in a header.")
    return token or None


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def require_access(request: Request, token: str | None) -> None:
    """Checked on each request, as a Serve config can listen anywhere without telling the app."""
    headers = request.headers
    if token:
        scheme, _, offered = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(offered.strip().encode(), token.encode())
        if scheme.lower() != "bearer" or not is_right:
            raise _unauthorized("Send the service's token as `Authorization: Bearer TOKEN`.")
        return
    is_relayed = any(name in headers for name in ("forwarded", "x-forwarded-for", "x-real-ip"))
    if is_relayed or not request.client or not is_loopback(request.client.host):
        raise _unauthorized(f"To serve other machines, start the service with {TOKEN_VARIABLE}.")
    # Another site's page can make a browser call loopback, even under that site's own host name.
    host = headers.get("host", "")
    is_own_page = headers.get("origin", f"http://{host}").partition("://")[2] == host
    if not is_own_page or not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
        raise HTTPException(
            403, f"Without {TOKEN_VARIABLE}, only localhost and its own page may call the service."
        )


def _unauthorized(cause: str) -> HTTPException:
    return HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})
