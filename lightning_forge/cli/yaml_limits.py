"""Refusing YAML that would exhaust the time, the memory or the stack of whatever loads it."""

import yaml

_MAX_DEPTH = 50
_MAX_VALUES = 1_000_000


def check_size(text: str) -> None:
    """Raise `ValueError` if `text` is nested too deeply, or holds too many values once its aliases are expanded."""
    values = 0
    open_collections: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        values += anchored.get(event.anchor, _MAX_VALUES) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            anchored[anchor] = values - before
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1
        if len(open_collections) > _MAX_DEPTH:
            raise ValueError(f"it is nested more than {_MAX_DEPTH} levels deep")
        if values > _MAX_VALUES:
            raise ValueError(f"it expands to more than {_MAX_VALUES:,} values, or an alias names no finished value")
