"""The folder in which isotron caches what it can make again."""

import os
import sys
from pathlib import Path


def cache_root() -> Path:
    if given := os.environ.get("ISOTRON_CACHE"):
        return Path(given).expanduser()
    usual = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}.get(sys.platform, "~/.cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "isotron"
