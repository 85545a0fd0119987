"""Other encodings and environments, and what Windows is documented to do, acted out."""

import errno
import io
import ntpath
import os
import subprocess
import sys
from pathlib import Path, PureWindowsPath

import pytest
from filelock import FileLock

from relode import InputError, storage
from relode.cli import main, ranks
from relode.cli.commands import command, quoted
from relode.compiler.tracing import effects

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.mark.parametrize("flags", [[], ["-m"]], ids=["run", "sweep"])
def test_a_letter_that_the_output_lacks_is_written_as_its_code(flags, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("pipe.csv").write_text("x,Δp\n" + "".join(f"{x},{x * x}\n" for x in range(30)), encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    arguments = [
        "data=table",
        "data.path=pipe.csv",
        'data.target="Δp"',
        "model.decay=0",
        "trainer.max_steps=1",
    ]
    assert main([*flags, *arguments, 'hydra.run.dir="Δé"']) == 0
    assert rb"\u0394" + "é".encode("cp1252") in stream.buffer.getvalue()


@pytest.mark.slow
def test_without_numbas_compiler_pytorch_solves_and_a_fit_of_equations_is_refused():
    program = """
import pandas, torch, relode
stats = relode.Stats()
print(round(relode.solve(lambda t, y: -y, torch.ones(1, 1).double(), [0, 1], stats=stats)[-1].item(), 4), stats.reason)
try:
    relode.fit(pandas.DataFrame({"t": range(20), "x": range(20)}), time="t", equations="x' = k\\nk ~ 2")
except relode.InputError as error:
    print(error)
"""
    variables = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
    assert done.stdout.startswith("0.3679 NUMBA_DISABLE_JIT is set\n"), done.stderr
    assert "forbids compiling. Unset it." in done.stdout


@pytest.mark.parametrize("is_let_go", [True, False])
def test_a_file_that_a_reader_holds_is_waited_for(is_let_go, monkeypatch, tmp_path):
    def held(partial, path):
        if is_let_go:
            monkeypatch.undo()
        raise PermissionError(errno.EACCES, "Access is denied")

    (path := tmp_path / "last.ckpt").write_bytes(b"old")
    monkeypatch.setattr(storage, "SECONDS_FOR_READERS", 0.1)
    monkeypatch.setattr(Path, "replace", held)
    if is_let_go:
        storage.write_bytes(path, b"new")
    else:
        with pytest.raises(InputError, match="Access is denied"):
            storage.write_bytes(path, b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"new" if is_let_go else b"old"]


def test_a_file_system_without_locks_is_named(refusal, monkeypatch):
    def acquire(*_, **__):
        raise NotImplementedError("FileSystem does not appear to support flock")

    monkeypatch.setattr(FileLock, "acquire", acquire)
    assert "has no file locks" in refusal("model=square")


def test_pytorchs_files_are_known_by_windows_paths(monkeypatch):
    monkeypatch.setattr(effects, "os", ntpath)
    monkeypatch.setattr(effects, "TORCH", "C:\\lib\\torch\\")
    kind_of = effects._kind_of_file.__wrapped__
    assert kind_of(r"C:\lib\torch\autograd\function.py") == "a custom autograd.Function"
    assert kind_of(r"C:\lib\torch\nn\functional.py") is effects.TRUSTED


def test_the_command_to_go_on_needs_no_quotes_for_a_windows_folder():
    assert command([f"resume={quoted(PureWindowsPath('C:/runs/first'))}"]) == "relode resume=C:/runs/first"


def test_several_ranks_are_refused_on_windows(refusal, monkeypatch):
    monkeypatch.setattr(ranks, "IS_WINDOWS", True)
    assert "need Linux or macOS" in refusal("trainer.devices=2", "optimizer=adam")
