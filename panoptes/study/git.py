"""A study under git: logs that merge by themselves, and keys that stay out of commits."""

import subprocess
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from panoptes.study.dotenv import secrets_of
from panoptes.study.logs.durable import write_whole

# Git reads these in any folder, so they serve a study that was written by hand too.
_LOG_SETTINGS = {
    ".gitattributes": (
        b"# Keep both sides' lines in a merge, and every byte as it was written.\n"
        b"* -text\n*.jsonl merge=union\n"
    ),
    ".gitignore": b"# Locks and this copy's own state.\n.*\n!.gitattributes\n!.gitignore\n",
}


def prepare_logs(folder: Path) -> None:
    """Tell git how to treat a folder of logs, unless it has been told."""
    for name, content in _LOG_SETTINGS.items():
        if not (folder / name).exists():
            with suppress(OSError):  # a full disk is reported by whatever matters more
                write_whole(folder / name, content)


def exposure_warnings(folder: Path) -> Iterator[str]:
    """A warning if the folder's `.env` has a key, and git has it or would take it."""
    if not secrets_of(folder):
        return
    path, ignore = folder / ".env", f"add the line .env to {folder / '.gitignore'}"
    if _git(folder, "ls-files", "--error-unmatch", ".env") == 0:
        yield (
            f"{path} holds keys, and git tracks it. Run `git rm --cached .env` there, {ignore}, "
            "and replace any key that has been pushed."
        )
    elif not _is_ignored(folder):
        yield f"{path} holds keys, and git would commit it. To prevent that, {ignore}."


def _is_ignored(folder: Path) -> bool:
    if (answer := _git(folder, "check-ignore", "-q", ".env")) in (0, 1):
        return answer == 0
    # There is no repository yet. One made here would have only this file to go by.
    path = folder / ".gitignore"
    patterns = path.read_text(encoding="utf-8", errors="replace").split() if path.is_file() else ()
    return any(fnmatchcase(".env", one.removeprefix("**").lstrip("/")) for one in patterns)


def _git(folder: Path, *arguments: str) -> int | None:
    """The exit code, or None without git. A folder from elsewhere must not name a hook to run."""
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, timeout=10).returncode
    except (OSError, subprocess.TimeoutExpired):
        return None
