import json
import sys
from types import SimpleNamespace

import pytest

from exporter.cli.main import main


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command line in this process and in an empty folder, which spares importing torch each time."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["mfu-exporter", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        return SimpleNamespace(code=ended.value.code or 0, out=printed.out, err=printed.err)

    def result(*arguments):
        done = run(*arguments, "--json")
        assert done.code == 0, done.err
        return json.loads(done.out)

    def error(*arguments):
        done = run(*arguments)
        assert done.code != 0
        assert done.err.startswith("error: ")
        assert done.err.count("\n") == 1
        assert not done.out
        return done.err

    run.json, run.error = result, error
    return run
