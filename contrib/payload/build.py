"""Builds the payload, a folder that puts the agent into Python programs that have not installed it.

    python contrib/payload/build.py FOLDER [--machine aarch64]

It holds the agent and the libraries that it needs beside torch and numpy. Those are moved inside the package, and
their imports rewritten, so the job and the agent never see each other's copies.
"""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
# Each library's module, and its last version for the oldest Python. psutil's one build serves every Python.
PURE = {
    "platformdirs": "platformdirs==4.12.4",
    "prometheus_client": "prometheus-client==0.27.0",
    "pynvml": "nvidia-ml-py==13.620.70",
    "wrapt": "wrapt==2.5.2",
}
PSUTIL, MSGSPEC = "psutil==7.2.2", "msgspec==0.23.0"
SCRIPTS = ("run", "task-prolog", "slurm.env", "user-site.pth")
# The folder that goes on a job's PYTHONPATH. A chart and a payload of different releases meet here, so it never moves.
HOOKS = "exporter/cli/bootstrap"
_MOVED = "|".join((*PURE, "psutil"))


def fetch(requirements, python, platforms, into, licences):
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}"]
    options += [f"--platform={each}" for each in platforms]
    with tempfile.TemporaryDirectory() as wheels:
        subprocess.run(
            [sys.executable, "-m", "pip", "download", f"--dest={wheels}", *options, *requirements], check=True
        )
        for wheel in Path(wheels).iterdir():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(into)
    for about in into.glob("*.dist-info"):
        shutil.copytree(about, licences / about.name, dirs_exist_ok=True)
        shutil.rmtree(about)


def with_private_imports(source, depth):
    """`depth` is the number of packages that the module is in."""
    home = "." * depth + "_libraries"
    source = source.replace("sys.modules['psutil']", "sys.modules[__package__]")  # where psutil looks itself up
    source = re.sub(rf"^( *)import ({_MOVED})(?= as |\s*$|  #)", rf"\1from {home} import \2", source, flags=re.M)
    source = re.sub(rf"^( *)from ({_MOVED})\b(?=[\w.]* import )", rf"\1from {home}.\2", source, flags=re.M)
    return re.sub(r"^( *)(?=(import|from) msgspec\b)", rf"\1from {home} import lend_msgspec; ", source, flags=re.M)


def build(folder, machine):
    package, licences = folder / "exporter", folder / "licenses"
    libraries, linux = package / "_libraries", [f"manylinux{each}_{machine}" for each in ("2014", "_2_28")]
    for_commands = shutil.ignore_patterns("__pycache__", "cli", "tools")
    shutil.copytree(ROOT / "exporter", package, ignore=for_commands)
    shutil.copytree(package / "autostart/bootstrap", folder / HOOKS)
    fetch(PURE.values(), PYTHONS[0], ["any"], libraries, licences)
    fetch([PSUTIL], PYTHONS[0], linux, libraries, licences)
    for each in libraries.iterdir():  # such as a wheel's examples
        if each.name.removesuffix(".py") not in (*PURE, "psutil"):
            shutil.rmtree(each) if each.is_dir() else each.unlink()
    for module in package.rglob("*.py"):
        depth = len(module.relative_to(package).parts)
        module.write_text(with_private_imports(module.read_text("utf-8"), depth), "utf-8")
    for python in PYTHONS:
        fetch([MSGSPEC], python, linux, libraries / f"cpython-{python.replace('.', '')}", licences)
    (libraries / "__init__.py").touch()
    shutil.copy(HERE / "lend_msgspec.py", libraries)
    shutil.copy(ROOT / "LICENSE", licences)
    for name in SCRIPTS:
        shutil.copy(HERE / name, folder)
    for each in (folder, *folder.rglob("*")):  # for every user, whatever the builder's umask
        each.chmod(0o755 if each.is_dir() or each.name == "task-prolog" else 0o644)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to put it: a new or empty folder")
    parser.add_argument("--machine", default=platform.machine(), choices=("x86_64", "aarch64"))
    arguments = parser.parse_args()
    if arguments.folder.exists() and (not arguments.folder.is_dir() or any(arguments.folder.iterdir())):
        parser.error(f"{arguments.folder} is not an empty folder")
    build(arguments.folder, arguments.machine)
