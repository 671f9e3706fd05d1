import asyncio
import http.client
import select
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

import dermray
from dermray.errors import UserError
from dermray.serving import backlog, gate, service
from dermray.serving.access import require_access
from dermray.serving.answering import Answerer
from tests.serving.conftest import BLUE, serving, wait_until

FORM = {"content-type": "multipart/form-data; boundary=x"}
FILE_START = b'--x\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'


def test_a_token_guards_all_but_the_probes_and_the_empty_pages(predictor, spots):
    with serving(predictor, spots / "index", token="s3cret") as client:
        for path in ("/healthz", "/readyz", "/", "/docs"):
            assert client.get(path).ok
        for offered in ("", "Bearer wrong", "Basic s3cret", "Bearer s3cré", "Bearer s3cret"):
            headers = {"Authorization": offered}
            replies = [client.get(path, **headers) for path in ("/metrics", "/v1/model")]
            for route in ("classify", "embed", "similar", "explain", "analyze"):
                replies.append(client.post(route, headers=headers, views=1))
            expected = 200 if offered == "Bearer s3cret" else 401
            assert {reply.status_code for reply in replies} == {expected}


def test_without_a_token_another_machine_is_refused_however_the_app_is_deployed(client):
    def ask_from(address):
        scope = {"type": "http", "client": (address, 1), "headers": [(b"host", b"localhost")]}
        require_access(Request(scope), None)

    ask_from("::ffff:127.0.0.1")
    with pytest.raises(HTTPException, match="DERMRAY_TOKEN"):
        ask_from("192.0.2.7")
    assert client.get("/v1/model", Forwarded="for=192.0.2.7").status_code == 401


@pytest.mark.parametrize("token", ["", " "])
def test_serve_opens_no_other_address_without_a_token(monkeypatch, token):
    monkeypatch.setenv("DERMRAY_TOKEN", token)
    with pytest.raises(UserError, match="set DERMRAY_TOKEN"):
        dermray.serve("no model is opened", host="0.0.0.0")


def test_a_port_in_use_is_named_before_ray_starts(client, spots):
    with pytest.raises(UserError, match="--port"):
        dermray.serve(spots / "model", port=int(client.url.rpartition(":")[2]))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "other.example:8000"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_on_loopback_another_sites_page_is_refused(client, headers, status):
    reply = client.get("/v1/model", **headers)
    assert reply.status_code == status
    assert "access-control-allow-origin" not in reply.headers


def begin_upload(client, headers):
    connection = http.client.HTTPConnection(client.url.removeprefix("http://"), timeout=20)
    connection.putrequest("POST", "/v1/classify")
    for header in (FORM | headers).items():
        connection.putheader(*header)
    connection.endheaders()
    return closing(connection)


def test_a_body_declared_too_large_is_refused_unread(client):
    with begin_upload(client, {"content-length": 64_000_001}) as upload:
        assert upload.getresponse().status == 413


def test_a_chunked_body_is_refused_as_it_passes_the_limit_and_never_touches_disk(
    client, monkeypatch
):
    monkeypatch.delattr(tempfile, "TemporaryFile")
    with begin_upload(client, {"transfer-encoding": "chunked"}) as upload:
        for chunk in [FILE_START, *[bytes(10**6)] * 64]:  # and it never ends
            upload.send(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        assert upload.getresponse().status == 413
    assert client.post("classify").ok


def test_stalled_uploads_hold_bounded_memory_for_a_bounded_time(client, monkeypatch):
    monkeypatch.setattr(gate, "_MAX_BYTES_HELD", 50_000)
    monkeypatch.setattr(gate, "_BODY_SECONDS", 0.5)
    with ExitStack() as stack:
        uploads = [
            stack.enter_context(begin_upload(client, {"content-length": 10**6})) for _ in "ab"
        ]
        for upload in uploads:
            upload.send(FILE_START + bytes(30_000))
        assert sorted(upload.getresponse().status for upload in uploads) == [408, 503]
    assert client.post("classify", BLUE + bytes(40_000)).ok


def test_an_upload_that_trickles_in_gives_up_its_place(client, monkeypatch):
    monkeypatch.setattr(gate, "_MAX_BYTES_HELD", 50_000)
    monkeypatch.setattr(gate, "_BODY_SECONDS", 0.5)
    with begin_upload(client, {"content-length": 10**6}) as upload:
        upload.send(FILE_START + bytes(30_000))
        for _ in range(400):
            if select.select([upload.sock], [], [], 0.05)[0]:
                break
            upload.send(b"x")
        else:
            pytest.fail("it was still being read")
        assert upload.getresponse().status == 408
    assert client.post("classify", BLUE + bytes(40_000)).ok


def test_a_failed_warm_up_is_reported_and_tried_again(predictor, monkeypatch, capsys):
    async def broken(_question):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(service, "_WARM_UP_RETRY_SECONDS", 0.01)
    with serving(predictor, ready=False) as client:
        client.service.replicas = broken
        wait_until(lambda: client.service.warm_up_failure)
        assert client.get("/readyz").status_code == 503
        client.service.replicas = Answerer(predictor)
        wait_until(lambda: client.get("/readyz").ok)
    assert capsys.readouterr().err.count("no kernel image") == 1


def test_the_service_is_alive_but_not_ready_until_a_replica_has_answered(predictor):
    with serving(predictor, ready=False) as client:
        for reply in (client.get("/readyz"), client.post("classify")):
            assert (reply.status_code, reply.headers["retry-after"]) == (503, "5")
        client.service.replicas = Answerer(predictor)
        wait_until(lambda: client.get("/readyz").ok)
        assert client.post("classify").ok


def test_without_a_replica_the_service_is_not_ready_but_refuses_no_request(predictor, monkeypatch):
    with serving(predictor) as client:
        with monkeypatch.context() as patch:
            patch.setattr(service, "_PING_SECONDS", 0.01)
            patch.setattr(client.service.replicas, "ping", lambda: asyncio.Event().wait())
            assert [client.get(path).status_code for path in ("/readyz", "/healthz")] == [503, 200]
            assert client.post("classify").ok
        assert client.get("/readyz").ok


def test_a_full_queue_refuses_at_once_and_recovers(predictor, monkeypatch):
    monkeypatch.setattr(backlog, "LONGEST_WAIT", 1e-6)
    release = threading.Event()
    with serving(predictor) as client, ThreadPoolExecutor(4) as pool:
        answerer = client.service.replicas

        async def held_up(question):
            await asyncio.to_thread(release.wait, 30)
            return await answerer(question)

        client.service.replicas = held_up
        accepted = [pool.submit(client.post, "classify") for _ in range(4)]
        wait_until(lambda: client.metric("queue_depth") == 4)
        refused = client.post("classify")
        release.set()
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert all(future.result().ok for future in accepted)
        assert client.post("classify").ok


@pytest.mark.parametrize(
    ("seconds_each", "views", "admitted"),
    [(0.125, 10, 41), (0.5, 10, 11), (8, 10, 4), (0.125, 50, 9), (0.5, 1, 101)],
)
def test_the_queue_holds_about_five_seconds_of_work(monkeypatch, seconds_each, views, admitted):
    clock, queue = [0], backlog.Backlog()
    monkeypatch.setattr(backlog, "monotonic", lambda: clock[0])
    for _ in range(3):
        clock[0] += 100  # idle time says nothing about speed
        with queue.place(10), queue.place(10):
            clock[0] += 2 * seconds_each
    with ExitStack() as stack:
        for _ in range(admitted):
            stack.enter_context(queue.place(views))
        with pytest.raises(HTTPException, match="queue is full"):
            queue.require_room()
