"""Builds the payload, a folder that puts the agent into Python programs that have not installed it.

    python contrib/payload/build.py FOLDER [--machine aarch64]

If FOLDER is a payload already, this adds a version to it, and then points `current` at that in one step. Jobs that run
keep the version that they began with, and slurm.env stays as it is.
"""

import argparse
import binascii
import json
import os
import platform
import runpy
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

from libraries import add_libraries, patch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
VERSION = runpy.run_path(ROOT / "exporter/version.py")["__version__"]
SCRIPTS = {"run": 0o644, "user-site.pth": 0o644, "mfu-exporter": 0o755, "task-prolog": 0o755}
# The folder that goes on a job's PYTHONPATH. A chart and a payload of different releases meet here, so it never moves.
HOOKS = "exporter/cli/bootstrap"


def bill_of_materials(libraries, base_image):
    """In CycloneDX's format."""
    images = []
    if base_image:
        named, _, digest = base_image.partition("@")
        name, _, tag = named.partition(":")
        purl = f"pkg:docker/{name}@{digest.replace(':', '%3A') or tag}"
        images.append({"type": "container", "name": name, "version": tag, "purl": purl})
    own = {"type": "application", "name": "mfu-exporter", "version": VERSION}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"component": {**own, "licenses": [{"license": {"id": "Apache-2.0"}}]}},
        "components": [*libraries, *images],
    }


def build_version(folder, machine, base_image):
    """The folder is a whole payload by itself."""
    package = folder / "exporter"
    shutil.copytree(ROOT / "exporter", package, ignore=shutil.ignore_patterns("__pycache__"))
    bootstrap = package / "autostart/bootstrap"
    patch(bootstrap / "_mfu_exporter_hooks.py", "IS_PAYLOAD = False", "IS_PAYLOAD = True")
    with open(bootstrap / "sitecustomize.py", "a") as file:
        file.write("# end\n")  # by which `run` knows that the file is whole
    shutil.copytree(bootstrap, folder / HOOKS)
    libraries = add_libraries(folder, machine)
    shutil.copy(ROOT / "LICENSE", folder / "licenses")
    (folder / "sbom.cdx.json").write_text(json.dumps(bill_of_materials(libraries, base_image), indent=2))
    files = sorted(each for each in package.rglob("*") if each.is_file())
    sums = {str(each.relative_to(package)): binascii.crc32(each.read_bytes()) for each in files}
    (package / "checksums.json").write_text(json.dumps(sums))
    for each in folder.rglob("*"):
        each.chmod(0o755 if each.is_dir() else 0o644)
    for script, mode in SCRIPTS.items():
        shutil.copyfile(HERE / script, folder / script).chmod(mode)


def install(folder, machine, base_image):
    """Nothing that a job can reach is ever half written: each part is made aside, and then renamed."""
    name = f"{VERSION}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(2)}"
    (aside := folder / "versions" / f".{name}").mkdir(parents=True)
    try:
        build_version(aside / name, machine, base_image)
        (aside / name).chmod(0o755)
        (aside / name).rename(folder / "versions" / name)
        (aside / "current").symlink_to(f"versions/{name}")
        (aside / "current").replace(folder / "current")
        if not os.path.lexists(folder / "exporter"):  # in a payload of 0.1.0, jobs may be running on it
            (folder / "exporter").symlink_to("current/exporter")
        settings = {} if os.path.lexists(folder / "slurm.env") else {"slurm.env": 0o644}
        for script, mode in (settings | SCRIPTS).items():
            shutil.copyfile(HERE / script, aside / script).chmod(mode)
            (aside / script).replace(folder / script)
    finally:
        shutil.rmtree(aside)
    return name


def may_hold_a_payload(folder):
    if not folder.is_dir():
        return not folder.exists()
    names = os.listdir(folder)
    return not names or "task-prolog" in names or "versions" in names


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new or empty folder, or a payload to upgrade")
    parser.add_argument("--machine", default=platform.machine(), choices=("x86_64", "aarch64"))
    parser.add_argument("--base-image", help="the image that will carry it, for the bill of materials")
    arguments = parser.parse_args()
    if not may_hold_a_payload(arguments.folder):
        parser.error(f"{arguments.folder} is neither an empty folder nor a payload")
    os.umask(0o022)  # every user must be able to read it
    try:
        built = install(arguments.folder, arguments.machine, arguments.base_image)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: the build failed: {error}")
    print(f"New jobs get {arguments.folder / 'versions' / built}")
    if not (arguments.folder / "exporter").is_symlink():
        print(f"{arguments.folder / 'exporter'} is the old agent. Once its jobs have ended, remove it and build again.")
