"""The replicas as a Ray Serve deployment, which places them, routes to them, and replaces those that fail."""

import logging
import os
import re
import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from starlette.types import Message

from forerun.config.settings import Settings
from forerun.contracts.errors import BackendError, SettingsError
from forerun.server.cluster.front import Ask
from forerun.server.cluster.replica import Call, Replica
from forerun.server.guards import is_loopback
from forerun.server.service import Report

ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
HEALTH_CHECK_SECONDS = 2
STORE_BYTES = 256 << 20
"""Ray's shared memory, which holds only large request bodies. Its default is 30% of the machine's."""

_LOCAL_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this means loopback on any system
    "RAY_COLOR_PREFIX": "0",
}
_QUIET = {"log_level": "ERROR", "enable_access_log": False}


class RayReplica(Replica):
    def __init__(self, settings: Settings, report: Report) -> None:
        import ray
        from ray.serve._private import replica

        # Ray Serve is about to open a port for this replica on every interface, even on a loopback node.
        if is_loopback(node := ray.util.get_node_ip_address()):
            bind, address = (
                vars(replica)["add_port_to_grpc_server"],
                f"[{node}]:0" if ":" in node else f"{node}:0",
            )
            vars(replica)["add_port_to_grpc_server"] = lambda server, _: bind(server, address)
        super().__init__(settings, report)


def _start_local(cores: int | None) -> None:
    os.environ.update(_LOCAL_VARIABLES)  # Ray reads some as it is imported
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Ray warns of its own calls
    import ray

    # Even with the dashboard and usage reports off, the dashboard's process would start, and ask the clouds'
    # metadata addresses where it runs. Ray has no switch for that. Its search for TPUs would ask too.
    with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
        ray.init(
            "local",
            num_cpus=cores,
            resources={"TPU": 0},
            object_store_memory=STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
        )


@contextmanager
def cluster(settings: Settings) -> Iterator[None]:
    """Joins the one at `ray_address`, or starts one on this machine and stops it afterwards."""
    if not settings.ray_address:
        _start_local(settings.threads and settings.threads * (settings.replicas or 1))
    import ray

    try:
        if settings.ray_address:
            try:
                ray.init(settings.ray_address, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as problem:
                none = settings.ray_address == "auto" and "Could not find" in str(problem)
                cause = "none runs on this machine; leave out --ray-address to start one" if none else problem
                raise SettingsError(f"cannot join Ray at {settings.ray_address}: {cause}") from None
        yield
    finally:
        ray.shutdown()


def share(settings: Settings, nodes: list[dict[str, float]]) -> dict[str, int]:
    """What each replica reserves of nodes with these resources: a GPU, or else an equal part of the cores."""
    count, gpus = settings.replicas or 1, int(sum(node.get("GPU", 0) for node in nodes))
    if settings.backend in ("cuda", "rocm") or (settings.backend == "auto" and gpus):
        if gpus < count and not settings.ray_address:  # an existing cluster may grow
            raise SettingsError(f"{count} replicas need a GPU each, but there are {gpus}; or use --cpu")
        return {"num_gpus": 1, "num_cpus": 0}
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
    threads = settings.threads or min(cores) // -(-count // len(cores))
    if not threads and not settings.ray_address:
        raise SettingsError(f"{count} replicas need a core each, but there are {sum(cores)}")
    return {"num_cpus": threads or 1}


def _for_replicas(settings: Settings, cores: int) -> Settings:
    """The guards' settings stay with the front, and paths do not depend on a worker's folder."""
    paths: dict[str, Any] = {
        name: str(Path(path).absolute())
        for name in ("model", "draft_model", "kv_disk_dir", "record")
        if (path := getattr(settings, name)) and (name in ("kv_disk_dir", "record") or Path(path).exists())
    }
    return replace(settings, api_key=None, allow_origin=(), threads=cores or settings.threads, **paths)


async def _ask(handle: Any, call: Call, conversation: str | None) -> AsyncGenerator[list[Message], None]:
    from ray.exceptions import RayActorError
    from ray.serve.exceptions import DeploymentUnavailableError

    response = handle.options(stream=True, session_id=conversation or "").answer.remote(call)
    try:
        async for batch in response:
            yield batch
    except (RayActorError, DeploymentUnavailableError) as loss:
        raise ConnectionError(type(loss).__name__) from None
    except BaseException:
        response.cancel()
        raise


@contextmanager
def deployed(settings: Settings, report: Report, kind: type[RayReplica] = RayReplica) -> Iterator[Ask]:
    """Within `cluster`. Waits until every replica has loaded its model."""
    import ray
    from ray import serve
    from ray.serve.config import RequestRouterConfig

    resources = share(settings, [node["Resources"] for node in ray.nodes() if node["Alive"]])
    deployment: Any = serve.deployment(
        kind,
        name="engine",
        num_replicas=settings.replicas,
        ray_actor_options=resources,
        max_ongoing_requests=settings.sequences + settings.max_queue,
        request_router_config=RequestRouterConfig(request_router_class=ROUTER),
        health_check_period_s=HEALTH_CHECK_SECONDS,
        graceful_shutdown_wait_loop_s=0.1,  # the front has drained them
        max_constructor_retry_count=2,
        logging_config=_QUIET,
    )
    name = f"forerun-{secrets.token_hex(4)}"
    logging.getLogger("ray.serve").addFilter(
        lambda record: record.levelno >= logging.ERROR
    )  # it resets levels
    serve.start(proxy_location="Disabled", logging_config=None if settings.ray_address else _QUIET)
    with ExitStack() as stack:
        stack.callback(serve.delete, name)
        try:
            engines = deployment.bind(_for_replicas(settings, resources["num_cpus"]), report)
            handle = serve.run(engines, name=name, route_prefix=None)
        except RuntimeError as failure:
            # The failure names only the deployment, whose status ends with the replica's traceback.
            application = serve.status().applications.get(name)
            engine = application and application.deployments.get("engine")
            cause = ((engine and engine.message) or repr(failure)).strip().splitlines()[-1]
            cause = re.sub(r"^forerun\.[\w.]+: ", "", cause)
            raise BackendError(f"the replicas did not start: {cause}") from None
        yield partial(_ask, handle)
