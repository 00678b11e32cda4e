"""A GGUF's metadata, which remembers what has been read so that the rest can be refused."""

from collections.abc import Mapping
from typing import Any


class NotUnderstood(ValueError):
    """The file holds something that we cannot read as llama.cpp does."""


class Keys:
    """The keys under one prefix, such as `llama.`, by the rest of their names."""

    def __init__(self, metadata: Mapping[str, Any], prefix: str) -> None:
        self.prefix = prefix
        self._values = {
            key.removeprefix(prefix): value
            for key, value in metadata.items()
            if key.startswith(prefix)
        }
        self.unread = dict(self._values)

    def get(self, key: str, default: Any = None) -> Any:
        """`default` is llama.cpp's, and never that of a class in transformers."""
        self.unread.pop(key, None)
        return self._values.get(key, default)

    def need(self, key: str, default: Any = None) -> Any:
        if (value := self.get(key, default)) is None:
            raise NotUnderstood(f"it lacks the key {self.prefix}{key}")
        return value

    def by_block(self, key: str, default: Any = None) -> list[Any]:
        value = self.need(key, default)
        return value if isinstance(value, list) else [value] * self.need("block_count")

    def number(self, key: str, default: Any = None) -> Any:
        """A value that may be listed for each block, and must be the same for all."""
        first, *others = self.by_block(key, default)
        if any(other != first for other in others):
            raise self.refusal(key)
        return first

    def require(self, key: str, *valid: Any) -> None:
        """The key is absent, or has one of these values."""
        if self.get(key, valid[0]) not in valid:
            raise self.refusal(key)

    def skip(self, *keys: str) -> None:
        """These have no effect on what llama.cpp computes."""
        for key in keys:
            self.get(key)

    def refuse_unread(self) -> None:
        if self.unread:
            raise self.refusal(next(iter(self.unread)))

    def refusal(self, key: str) -> NotUnderstood:
        value = str(self._values.get(key))[:60]
        return NotUnderstood(f"{self.prefix}{key}={value} is not understood")
