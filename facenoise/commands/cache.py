"""`facenoise cache` shows what the cache holds, and clears it."""

from typing import Any

from facenoise.caching import DOWNLOADS, KINDS, cache_folder, cache_limit, evict, list_entries, size_on_disk
from facenoise.errors import require, suggest


def cache(*, clear: bool = False, kind: str | None = None) -> dict[str, Any]:
    """Measure the cache, after clearing it if asked.

    Args:
        clear: Whether to delete every entry that no running job is using. Downloads and the user's own files are kept.
        kind: The only kind of entry to clear: "crops", "embeddings", "records", "shards" or "trials".

    Returns:
        The cache's `folder`; its size in `bytes` and its `limit`; the bytes `freed` by clearing; the bytes of
        `downloads`, which do not count towards the limit; and for each of the `kinds`, its number of `entries`, their
        `bytes`, and how many of them are `in_use`.

    Raises:
        UserError: If `kind` is unknown, or is given without `clear`.
    """
    require(clear or not kind, "--kind needs --clear: it says what to delete.")
    require(not kind or kind in KINDS, f"The cache has no kind '{kind}' to clear. {suggest(kind or '', KINDS)}")
    entries = list_entries()
    cleared = []
    if clear and entries:
        cleared = evict(lambda found: [entry for entry in found if not kind or entry.kind == kind])
        entries = list_entries()

    kinds = {name: {"entries": 0, "bytes": 0, "in_use": 0} for name in KINDS}
    for entry in entries:
        kinds[entry.kind]["entries"] += 1
        kinds[entry.kind]["bytes"] += entry.size
        kinds[entry.kind]["in_use"] += entry.in_use
    return {
        "folder": str(cache_folder()),
        "bytes": sum(entry.size for entry in entries),
        "limit": cache_limit(),
        "freed": sum(entry.size for entry in cleared),
        "downloads": sum(size_on_disk(cache_folder() / name) for name in DOWNLOADS),
        "kinds": kinds,
    }
