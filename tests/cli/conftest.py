import json
from types import SimpleNamespace

import pytest

from matfree.cli import main


@pytest.fixture
def matfree(capfd, tmp_path, monkeypatch):
    """Run a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(line, status=0):
        found = main(line.split() if isinstance(line, str) else line)
        out, err = capfd.readouterr()
        assert found == status, err
        if status == 2 and not out:
            assert err.startswith("matfree: error: ")
            assert err.count("\n") == 1
        return SimpleNamespace(out=out, err=err, json=json.loads(out) if out and "--json" in line else None)

    return run
