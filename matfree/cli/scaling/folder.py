"""A study on disk. Each run has a record and a log, and no file is shared, so runs may be separate jobs."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from matfree.cli.report import plain
from matfree.errors import InputError
from matfree.io.atomic import atomic_write

Entry = dict[str, Any]

ENDED = "matfree scaling: "  # starts the last line of a log, which tells how the run ended
_FORMAT = "matfree scaling run 1"
_RECORD = re.compile(r"run-\d+x\d+(-size\d+)?-\d+\.json")
_LOG_TAIL = 2**16


def read(path: Path) -> Entry:
    try:
        entry = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as the record of a run ({error}).") from error
    if not isinstance(entry, dict) or entry.pop("format", None) != _FORMAT:
        raise InputError(f"{path}: not the record of a run of matfree scaling.")
    return entry


def write(path: Path, entry: Entry) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps({"format": _FORMAT, **plain(entry)}, indent=1), encoding="utf-8")


def prepare(place: str, entries: list[Entry], *, keep: bool, overwrite: bool) -> list[Path]:
    """Write the records of the runs that are still to be made, and return their paths."""
    home = Path(place).expanduser().absolute()
    try:
        home.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {place}: {error.strerror}.") from error
    old = _records(home)
    if keep:
        _require_one_study(place, [*map(read, old), *entries])
    elif not overwrite and not all(map(_has_failed, old)):
        raise InputError(
            f"{place} holds a study already. Pass --collect, --resume or --overwrite, or another --folder."
        )
    for path in () if keep else old:
        path.unlink()
        path.with_suffix(".log").unlink(missing_ok=True)
    due = {home / _name(entry): entry for entry in entries}
    due = {path: entry for path, entry in due.items() if not (path.exists() and read(path)["finished"])}
    for path, entry in due.items():
        path.with_suffix(".log").unlink(missing_ok=True)
        write(path, entry)
    return list(due)


def add(place: str, entry: Entry, overwrite: bool, resume: bool) -> list[Path]:
    """The path for one more run of a study; none if it has finished and is to be kept."""
    if (paths := prepare(place, [entry], keep=True, overwrite=False)) or resume:
        return paths
    if not overwrite:
        raise InputError(f"{place} holds this run already. Pass --overwrite to measure it again.")
    return [Path(place).expanduser() / _name(entry)]


def collect(place: str) -> list[Entry]:
    """Every run in a folder. One that did not finish has an `error`."""
    paths = _records(Path(place).expanduser())
    if not paths:
        raise InputError(f"{place} holds no runs of matfree scaling.")
    entries = [read(path) for path in paths]
    _require_one_study(place, entries)
    return [
        entry if entry["finished"] else entry | _failure(path.with_suffix(".log"))
        for path, entry in zip(paths, entries, strict=True)
    ]


def _has_failed(path: Path) -> bool:
    """False also for a run that may yet finish, as in a job that is queued."""
    return not read(path)["finished"] and _failure(path.with_suffix(".log"))["exit_status"] is not None


def _name(entry: Entry) -> str:
    size = f"-size{entry['size']}" if entry["size"] else ""
    return f"run-{entry['groups']}x{entry['group_size']}{size}-{entry['repeat']}.json"


def _records(home: Path) -> list[Path]:
    return sorted(path for path in home.glob("run-*.json") if _RECORD.fullmatch(path.name))


def _require_one_study(place: str, entries: list[Entry]) -> None:
    def options(entry: Entry) -> str:
        size = [f"--size={entry['size']}"] if entry["study"] == "strong" and entry["size"] else []
        return shlex.join([f"--study={entry['study']}", *entry["arguments"], *size, f"--threads={entry['threads']}"])

    if len(studies := list(dict.fromkeys(map(options, entries)))) > 1:
        raise InputError(f"{place}: one folder cannot hold runs with both `{studies[0]}` and `{studies[1]}`.")


def _failure(log: Path) -> Entry:
    if not log.exists():
        return {"error": "not started", "exit_status": None}
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL))
        lines = [line.strip() for line in file.read().decode(errors="replace").splitlines() if line.strip(" =-*")]
    if not lines or not lines[-1].startswith(ENDED):
        return {"error": "still running, or killed with its job", "exit_status": None}
    ending = lines.pop().removeprefix(ENDED)
    status = int(match[1]) if (match := re.fullmatch(r"exit status (-?\d+)", ending)) else None
    if refusals := [line for line in lines if line.startswith("matfree: error: ")]:
        return {"error": refusals[0].removeprefix("matfree: error: "), "exit_status": status}
    # A launcher has the last word, but an exception or a signal says more.
    causes = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b|.*\bsignal \d", line)] or lines
    return {"error": ": ".join([ending, *(causes[-1:] if status is not None else ())]), "exit_status": status}
