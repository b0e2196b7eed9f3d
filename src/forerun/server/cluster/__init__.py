"""Several engines behind one address. Only `deployment.py` imports Ray."""

from importlib.util import find_spec

from forerun.contracts.errors import SettingsError

# Ray itself installs without the packages that Ray Serve needs.
_PACKAGES = ("ray", "aiohttp", "grpc", "mmh3")


def require_ray() -> None:
    if not all(map(find_spec, _PACKAGES)):
        raise SettingsError("--replicas needs Ray Serve: pip install '.[cluster]' in Forerun's folder")
