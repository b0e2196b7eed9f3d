"""Makes model files for the readers' tests, and checks their errors."""

import json
from contextlib import contextmanager

import gguf
import pytest

from forerun.contracts.errors import ModelError


@contextmanager
def refused(*phrases):
    """The block must raise a `ModelError` of one printable line that has these phrases."""
    with pytest.raises(ModelError) as caught:
        yield
    message = str(caught.value)
    assert message.isprintable()
    for phrase in phrases:
        assert str(phrase) in message


def write_gguf(path, tensors, keys=None, architecture="llama", **options):
    """Written by the `gguf` package. A tensor is an array, or a type's name and its bytes."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (keys or {}).items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[1], raw_dtype=gguf.GGMLQuantizationType[tensor[0]])
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def shard_folder(folder):
    """Replace a folder's one safetensors file with two and an index."""
    from safetensors.numpy import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    places = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(weights)}
    for shard in set(places.values()):
        save_file({name: weights[name] for name in weights if places[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder
