"""Remove local directories from the names and messages of a shareable report."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

PATH_ROOT = r"(?:file://)?(?:~[\w.-]*|\.\.|[A-Za-z]:|\\)?[/\\]"
PATH_SPEC = re.compile(
    rf"(?P<scheme>(?!file:)[\w-]{{2,}}:(?!//))?{PATH_ROOT}(?P<relative>.+)"
)
# In the Hub's cache, a model's directory is named only by its commit hash.
HUB_SNAPSHOT = re.compile(r"models--[\w.-]+?--([\w.-]+)[/\\]snapshots[/\\](\w{7})\w*")
NAME_WORD = r"""[^\s/\\'"`:;,]+"""
PATH_BOUNDARY = r"(?<![\w/\\.<*-])"
# A path up to its last separator. A directory name may contain up to three spaces.
PARENT_DIRECTORIES = re.compile(
    rf"{PATH_BOUNDARY}{PATH_ROOT}"
    rf"(?:{NAME_WORD}(?: {NAME_WORD}){{0,3}}[/\\]+(?=[^\s'\"]))+"
)


def shorten_names(names: Iterable[str]) -> dict[str, str]:
    """Map each path in `names` to its shortest suffix that no other name has."""
    components, schemes = {}, {}
    for name in names:
        if match := PATH_SPEC.fullmatch(name):
            relative = re.sub(r"[/\\]+(?=:|$)", "", match["relative"])
            relative = HUB_SNAPSHOT.sub(r"\1@\2", relative)
            components[name] = tuple(re.split(r"[/\\]+", relative))
            schemes[name] = match["scheme"] or ""
        else:
            components[name] = tuple(name.split("/"))
    suffix_counts = Counter(
        path[start:] for path in set(components.values()) for start in range(len(path))
    )

    def shorten_name(name: str) -> str:
        if name not in schemes:
            return redact_paths(name)
        path = components[name]
        suffixes = (path[start:] for start in reversed(range(len(path))))
        unique = (suffix for suffix in suffixes if suffix_counts[suffix] == 1)
        return schemes[name] + "/".join(next(unique, path[-2:]))

    return {name: shorten_name(name) for name in components}


def redact_paths(text: str, short_names: Mapping[str, str] | None = None) -> str:
    """Replace each path in `text` by its entry in `short_names`, or its base name."""
    short_names = short_names or {}
    for name in sorted(short_names, key=len, reverse=True):
        if short_names[name] != name:
            replacement = short_names[name].replace("\\", r"\\")
            text = re.sub(PATH_BOUNDARY + re.escape(name), replacement, text)
    return PARENT_DIRECTORIES.sub("", text)
