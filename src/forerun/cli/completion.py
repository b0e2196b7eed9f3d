"""What a shell offers for a model's name. Where nothing matches, the shell offers files."""

import re

_PLAIN_NAME = re.compile(r"[\w.:/+-]+")  # some shells evaluate what they are offered


def stored_names() -> list[str]:
    from forerun.weights.store import stored_models

    return sorted({model.name for model in stored_models() if _PLAIN_NAME.fullmatch(model.name)})


def model_names() -> list[str]:
    """Also those that are known but not yet downloaded."""
    from forerun.weights.catalogue import short_names

    return list(dict.fromkeys([*stored_names(), *short_names()]))
