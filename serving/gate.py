"""What every request passes before its body is read: access, limits, and being counted."""

import asyncio
import time

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartParser
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dermray.serving.access import require_access
from dermray.serving.backlog import unavailable
from dermray.serving.service import Service

MAX_REQUEST_BYTES = 64 * 10**6
_MAX_BYTES_HELD = 4 * MAX_REQUEST_BYTES  # by all requests together
_BODY_SECONDS = 60  # for all of it, or an upload that trickles in could keep its bytes for ever
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

MultiPartParser.spool_max_size = MAX_REQUEST_BYTES  # or larger uploads would pass through the disk


class Gate:
    """`public` paths hold nothing of the model's or a patient's. All others need access, whether
    they are among the `guarded` routes or not."""

    def __init__(
        self, app: ASGIApp, service: Service, token: str | None, public: set[str], guarded: set[str]
    ) -> None:
        self._app, self._service, self._token = app, service, token
        self._public, self._guarded = public, guarded
        self._bytes_held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        started, status, received = time.perf_counter(), 500, 0
        deadline = asyncio.get_running_loop().time() + _BODY_SECONDS

        async def limited_receive() -> Message:
            nonlocal received
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                cause = f"The upload took more than {_BODY_SECONDS} seconds."
                raise HTTPException(408, cause, {"Connection": "close"}) from None
            received += (size := len(message.get("body", b"")))
            self._bytes_held += size
            _require_within_limit(received)
            if self._bytes_held > _MAX_BYTES_HELD:
                raise unavailable("Too many large uploads are in progress.")
            return message

        async def marked_send(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        try:
            self._admit(Request(scope), path)
            await self._app(scope, limited_receive, marked_send)
        except HTTPException as refusal:
            reply = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            await reply(scope, receive, marked_send)
        finally:
            self._bytes_held -= received
            # A caller's own path would let anyone add labels without end.
            route = path if path in self._public or path in self._guarded else "other"
            self._service.metrics.count_request(route, status, time.perf_counter() - started)

    def _admit(self, request: Request, path: str) -> None:
        if path not in self._public:
            require_access(request, self._token)
        if path in self._guarded and request.method == "POST":
            if (declared := request.headers.get("content-length", "")).isdecimal():
                _require_within_limit(int(declared))
            if not request.headers.get("content-type", "").lower().startswith("multipart/form-"):
                raise HTTPException(
                    415, "Send multipart/form-data, as `curl -F image=@a.jpg` does."
                )
            self._service.require_warm()
            self._service.backlog.require_room()


def _require_within_limit(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise HTTPException(413, f"A request may hold at most {MAX_REQUEST_BYTES // 10**6} MB.")
