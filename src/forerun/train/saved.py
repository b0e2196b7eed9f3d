"""A training run's checkpoint: a folder beside the output, whose files are each replaced atomically."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from forerun.contracts.errors import SettingsError
from forerun.train.corpus import Conversation
from forerun.util.files import owner_only, replacing

VERSION = 2
"""Format 1 lacks the drafter's `embedding_scale`, which was 1, and the options that its identity lacks."""
CONVERSATIONS, WEIGHTS = "conversations.pt", "weights.pt"


class Saved:
    def __init__(self, output: Path, identity: dict[str, Any]) -> None:
        """`identity` has what a run must share with the one that it resumes, by the names that users know."""
        self.folder = output.with_name(f"{output.name}.checkpoint")
        self._identity = identity

    def write(self, name: str, content: dict[str, Any]) -> None:
        """Only its owner may read it, since the conversations repeat the user's prompts."""
        with replacing(self.folder / name) as temporary, owner_only(temporary) as stream:
            torch.save({"version": VERSION, "identity": self._identity, "content": content}, stream)
            stream.flush()
            os.fsync(stream.fileno())

    def read(self, name: str) -> dict[str, Any] | None:
        path = self.folder / name
        if not path.exists():
            return None
        try:
            file = torch.load(path, map_location="cpu", weights_only=True)
            version, identity, content = file["version"], dict(file["identity"]), dict(file["content"])
        except Exception:  # torch raises many kinds, depending on where the damage is
            raise SettingsError(f"{path} is damaged; delete it to train without it") from None
        if version not in range(1, VERSION + 1):
            raise SettingsError(
                f"{path} has format {version}, and this Forerun reads up to {VERSION}; choose another -o"
            )
        for key, value in self._identity.items():
            if identity.get(key) != value:
                raise SettingsError(
                    f"{self.folder} is from a run with a different {key}; delete it, or choose another -o"
                )
        return content

    def write_conversations(self, conversations: Sequence[Conversation], seconds: float) -> None:
        content = {
            "seconds": seconds,
            "lengths": torch.tensor([len(each.tokens) for each in conversations]),
            "greedy": torch.tensor([each.greedy for each in conversations]),
            "tokens": torch.from_numpy(np.concatenate([each.tokens for each in conversations])),
            "replies": torch.from_numpy(np.concatenate([each.replies for each in conversations])),
        }
        self.write(CONVERSATIONS, content)

    def read_conversations(self) -> tuple[list[Conversation], float]:
        """With the seconds that they took to write."""
        content = self.read(CONVERSATIONS)
        if content is None:
            return [], 0.0
        cuts = content["lengths"].cumsum(0)[:-1].numpy()
        tokens, replies = (np.split(content[key].numpy(), cuts) for key in ("tokens", "replies"))
        return list(map(Conversation, tokens, replies, content["greedy"].tolist())), content["seconds"]

    def remove(self) -> None:
        """Only what a run wrote, with any part of a file that a kill left."""
        for name in (CONVERSATIONS, WEIGHTS):
            for path in (self.folder / name, *self.folder.glob(f".{name}.*.part")):
                path.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()
