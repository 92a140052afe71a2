"""Where a running server's settings came from, so that it can read them again."""

from collections.abc import Iterator
from pathlib import Path
from typing import Self

from pydantic import BaseModel, JsonValue

from radixkv.config.document import Document
from radixkv.config.errors import ConfigError
from radixkv.config.flags import canonical
from radixkv.config.settings import Settings

# The sections that a running server can take on.
LIVE = {"tenants", "prices", "pins"}


class Origin(BaseModel):
    file: Path | None = None
    written: dict[str, JsonValue] = {}  # the other sections as they were given, by dotted key
    overrides: list[tuple[str, JsonValue, str]] = []  # each key set outside the file, its value and its place

    @classmethod
    def of(cls, document: Document) -> Self:
        return cls(
            file=document.path and document.path.absolute(),  # a ConfigMap's links move, so they stay links
            written=_written(document),
            overrides=[(key, document.get(key), place) for key, place in document.overridden.items()],
        )

    def read(self) -> Document:
        """The file as it is now, under the same command line. Raises ConfigError."""
        if self.file is None:
            raise ConfigError("this server was started without a settings file")
        document = Document(self.file)
        in_file = document.get("sglang")
        typed = {key for key, _, _ in self.overrides}
        for name in list(in_file) if isinstance(in_file, dict) else ():
            if f"sglang.{canonical(name)}" in typed:
                document.remove(f"sglang.{name}")
        for override in self.overrides:
            document.override(*override)
        return document

    def needing_restart(self, running: Settings, wanted: Settings, document: Document) -> list[str]:
        """The keys outside `LIVE` that the file changes.

        A key counts only if both its text and its meaning differ, since defaults such as the disk's size
        change by themselves.
        """
        before, after = (
            dict(_flat(settings.model_dump(mode="json", by_alias=True, exclude=LIVE)))
            for settings in (running, wanted)
        )
        written = _written(document)
        edited = [key for key in self.written | written if self.written.get(key) != written.get(key)]
        return sorted(key for key in edited if _under(key, before) != _under(key, after))


def _written(document: Document) -> dict[str, JsonValue]:
    pairs = _flat({name: value for name, value in document.data.items() if name not in LIVE})
    return {key.removeprefix("release."): value for key, value in pairs}


def _flat(section: dict[str, JsonValue], prefix: str = "") -> Iterator[tuple[str, JsonValue]]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value


def _under(key: str, flat: dict[str, JsonValue]) -> dict[str, JsonValue]:
    return {name: value for name, value in flat.items() if f"{name}.".startswith(f"{key}.")}
