"""Read YAML that may be anyone's. A few lines of aliases can stand for billions of values."""

from typing import Any

import yaml

# For the vocabularies in models. It refuses the escapes that stand for a path's undecodable bytes.
FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
LARGEST_FILE, MAX_NESTING = 8 * 2**20, 50
VALUE_SIZE = 20  # what a value counts for, in characters, beside its own
MAX_VALUES = 500_000
# Aliases and interpolations may make a config this many times as large, and add this much more.
MAX_GROWTH, FREE_GROWTH = 10, 10_000 * VALUE_SIZE


def load_yaml(content: bytes | str, loader: Any = yaml.SafeLoader) -> Any:
    """`yaml.safe_load`, within the limits of `check_yaml`."""
    check_yaml(content, loader)
    try:
        return yaml.load(content, loader)
    except ValueError as error:  # such as the date 2020-13-45
        raise yaml.YAMLError(error) from error


def check_yaml(content: bytes | str, loader: Any = yaml.SafeLoader) -> None:
    """Raise a `YAMLError` if `content` is too large once its aliases are expanded."""
    if len(content) > LARGEST_FILE:
        raise yaml.YAMLError(f"it is over {LARGEST_FILE // 2**20} MiB")
    written = expanded = 0
    sizes: dict[str | None, float] = {}  # by anchor
    unfinished: list[tuple[str | None, float]] = []  # each collection's anchor and start
    for event in yaml.parse(content, loader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unfinished.pop()
            sizes[anchor] = expanded - start
        elif isinstance(event, yaml.NodeEvent):
            size: Any = VALUE_SIZE + len(getattr(event, "value", ""))
            written += size
            if isinstance(event, yaml.AliasEvent):
                size = sizes.get(event.anchor, size)
            elif isinstance(event, yaml.CollectionStartEvent):
                sizes[event.anchor] = float("inf")  # for an alias inside its own anchor
                unfinished.append((event.anchor, expanded))
            else:
                sizes[event.anchor] = size
            expanded += size
            if len(unfinished) > MAX_NESTING:
                raise yaml.YAMLError(f"it nests over {MAX_NESTING} deep")
            if written > MAX_VALUES * VALUE_SIZE:
                raise yaml.YAMLError(f"it is larger than {MAX_VALUES:,} short values")
            if grows_too_much(written, expanded):
                raise yaml.YAMLError(f"its aliases expand it to over {MAX_GROWTH} times its size")


def grows_too_much(written: float, expanded: float) -> bool:
    return expanded > MAX_GROWTH * written + FREE_GROWTH
