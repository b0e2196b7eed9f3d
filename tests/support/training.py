"""Drafters as the trainer has them."""

from forerun.drafters.dspark.files import read_dspark
from forerun.train.importing import import_drafter, read_whole
from forerun.weights.source import open_checkpoint


def read_drafter(path, source, whole=False):
    """As the engine reads it or, if `whole`, as `--from` does."""
    file = (read_whole if whole else read_dspark)(open_checkpoint(path, quant="none"), source.architecture)
    return import_drafter(file, source.architecture, path.name)
