"""What the ingress makes of each way in which a call to a replica can end."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayTaskError
from starlette.exceptions import HTTPException

from dermray.cluster import confine_replica
from dermray.serving.deployments import RayReplicas


def ask(*outcomes):
    upcoming = iter(outcomes)

    async def remote(_question):
        if isinstance(outcome := next(upcoming), Exception):
            raise outcome
        return outcome

    return asyncio.run(RayReplicas(SimpleNamespace(remote=remote))(None))


def test_a_request_outlives_one_replica_but_not_two():
    assert ask(ActorDiedError(), "answer") == "answer"
    with pytest.raises(HTTPException, match="503: The model is restarting"):
        ask(OutOfMemoryError("killed"), ActorDiedError(), "answer")


def test_a_fault_in_the_code_is_not_passed_off_as_a_restart():
    with pytest.raises(RayTaskError):
        ask(RayTaskError("__call__", "traceback", KeyError()), "answer")


def test_a_request_that_times_out_is_taken_from_the_replica():
    cancelled = []

    class Response:
        def __await__(self):
            return asyncio.Event().wait().__await__()

        def cancel(self):
            cancelled.append(True)

    asked = RayReplicas(SimpleNamespace(remote=lambda _question: Response()))(None)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(asked, 0.01))
    assert cancelled == [True]


@pytest.mark.parametrize(("clustered", "address"), [(False, "127.0.0.1:0"), (True, "[::]:0")])
def test_a_private_rays_replica_opens_its_port_on_loopback(monkeypatch, clustered, address):
    from ray.serve._private import replica

    monkeypatch.setattr(replica, "add_port_to_grpc_server", replica.add_port_to_grpc_server)
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", clustered)
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    confine_replica()
    server = SimpleNamespace(add_insecure_port=lambda asked: asked)
    assert replica.add_port_to_grpc_server(server, "[::]:0") == address
