"""Several engines behind one address. Only `deployment.py` imports Ray."""

from importlib.util import find_spec

from forerun.config.extras import install_command
from forerun.contracts.errors import SettingsError

# Ray itself installs without the packages that Ray Serve needs.
_PACKAGES = ("ray", "aiohttp", "grpc", "mmh3")


def require_ray() -> None:
    if not all(map(find_spec, _PACKAGES)):
        raise SettingsError(f"--replicas needs Ray Serve: {install_command('cluster')}")
