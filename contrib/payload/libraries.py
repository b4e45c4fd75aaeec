"""Fetches the payload's libraries, and gives them names that the job cannot meet."""

import configparser
import hashlib
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
# The modules of requirements/agent.txt and requirements/otlp.txt.
AGENT = ("platformdirs", "prometheus_client", "psutil", "pynvml", "wrapt")
OTLP = ("google", "grpc", "h2", "hpack", "hyperframe", "opentelemetry", "urllib3")
_PRIVATE = "|".join((*AGENT, *OTLP))


class Wheels:
    """Unpacks wheels, and keeps each one's licence, and its entry for the bill of materials."""

    def __init__(self, machine, licences):
        self._platforms = [f"--platform=manylinux{each}_{machine}" for each in ("2014", "_2_28")]
        self._licences = licences
        self.components = {}

    def unpack(self, requirements, into, python=PYTHONS[0]):
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--require-hashes", f"--python-version={python}"]
        options += [*self._platforms, f"--requirement={HERE}/requirements/{requirements}.txt"]
        with tempfile.TemporaryDirectory() as wheels:
            subprocess.run([sys.executable, "-m", "pip", "download", f"--dest={wheels}", *options], check=True)
            for wheel in sorted(Path(wheels).iterdir()):
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall(into)
                (about,) = into.glob("*.dist-info")
                self._note(wheel, importlib.metadata.Distribution.at(about).metadata)
                shutil.copytree(about, self._licences / about.name, dirs_exist_ok=True)
                shutil.rmtree(about)

    def _note(self, wheel, about):
        name = re.sub(r"[-_.]+", "-", about["Name"]).lower()
        classes = [each.rpartition(" :: ")[2] for each in about.get_all("Classifier", ()) if each.startswith("License")]
        licence = about.get("License-Expression") or " OR ".join(classes) or about["License"].partition("\n")[0]
        component = {
            "type": "library",
            "name": name,
            "version": about["Version"],
            "purl": f"pkg:pypi/{name}@{about['Version']}",
            "licenses": [{"license": {"name": licence}}],
            "externalReferences": [],
        }
        hashes = [{"alg": "SHA-256", "content": hashlib.sha256(wheel.read_bytes()).hexdigest()}]
        references = self.components.setdefault(name, component)["externalReferences"]
        references.append({"type": "distribution", "url": wheel.name, "hashes": hashes})


def patch(file, old, new):
    source = file.read_text("utf-8")
    if old not in source:
        raise ValueError(f"{file} no longer has {old!r}")
    file.write_text(source.replace(old, new), "utf-8")


def _with_private_imports(source, depth):
    """`depth` is the number of packages that the module is in."""
    home = "." * depth + "_libraries"
    for old, new in (
        (rf"import ({_PRIVATE})(?= as |\s*$|  #)", rf"from {home} import \2"),
        (rf"import ({_PRIVATE})([\w.]*)\.(\w+) as ", rf"from {home}.\2\3 import \4 as "),
        (rf"import ({_PRIVATE})([\w.]*)\.(\w+)", rf"from {home}.\2\3 import \4 as _; from {home} import \2"),
        (rf"from ({_PRIVATE})\b(?=[\w.]* import )", rf"from {home}.\2"),
        (r"(?=(import|from) msgspec\b)", rf"from {home} import lend_msgspec; "),
    ):
        source = re.sub(rf"^( *){old}", rf"\1{new}", source, flags=re.M)
    return source


def _keep_python(folder, but=()):
    """These libraries fall back to Python where their compiled parts are missing."""
    for each in (*folder.rglob("*.so"), *folder.rglob("*.pyi")):
        if each.relative_to(folder).parts[0] not in but:
            each.unlink()


def _keep_modules(folder, names):
    for each in folder.iterdir():  # such as a wheel's examples
        if each.name.removesuffix(".py") not in names:
            shutil.rmtree(each) if each.is_dir() else each.unlink()


def _isolate_otlp(folder, licences):
    """Where these libraries would reach for the job's by a name that no import statement shows."""
    choice = folder / "google/protobuf/internal/api_implementation.py"
    patch(choice, "importlib.import_module(mod_name)", "None")
    patch(choice, "'PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION', _implementation_type", "'', 'python'")
    http = folder / "opentelemetry/exporter/otlp/proto/http/_common/__init__.py"
    patch(http, "transport._requests", "transport._urllib3")
    patch(http, "RequestsHTTPTransport", "Urllib3HTTPTransport")
    for service in folder.glob("opentelemetry/proto/**/*_pb2_grpc.py"):
        patch(service, "grpc.__version__", "None")
        patch(service, "if _version_not_supported:", "if False:")
    declared = configparser.ConfigParser()
    declared.read(sorted(licences.glob("opentelemetry*/entry_points.txt")))
    points = [(name, value, group) for group in declared.sections() for name, value in declared[group].items()]
    own = f"EntryPoints(EntryPoint(n, __name__.partition('opentelemetry')[0] + v, g) for n, v, g in {points})"
    patch(folder / "opentelemetry/util/_importlib_metadata.py", "original_entry_points()", own)


def _pack(folder, archive):
    """One file is quicker than hundreds to check, to copy and to read from a shared file system."""
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as packed:
        for each in sorted(folder.rglob("*")):
            packed.write(each, each.relative_to(folder))
    shutil.rmtree(folder)


def add_libraries(version, machine):
    """To the folder of one version, which has the package. Returns their entries for the bill of materials."""
    package, licences = version / "exporter", version / "licenses"
    libraries, otlp, command = package / "_libraries", package / "_otlp", version / "command"
    wheels = Wheels(machine, licences)
    wheels.unpack("agent", libraries)
    _keep_modules(libraries, AGENT)
    _keep_python(libraries, but=["psutil"])
    patch(libraries / "psutil/_common.py", "sys.modules['psutil']", "sys.modules[__package__]")
    wheels.unpack("otlp", otlp)
    shutil.copy(HERE / "grpc_calls.py", otlp / "grpc.py")
    _keep_modules(otlp, OTLP)
    _keep_python(otlp)
    _isolate_otlp(otlp, licences)
    for module in package.rglob("*.py"):
        depth = len(module.relative_to(package).parts)
        module.write_text(_with_private_imports(module.read_text("utf-8"), depth), "utf-8")
    _pack(otlp, libraries / "otlp.zip")
    (libraries / "__init__.py").write_text('__path__.append(__path__[0] + "/otlp.zip")\n')
    for python in PYTHONS:
        wheels.unpack("msgspec", libraries / f"cpython-{python.replace('.', '')}", python)
    shutil.copy(HERE / "lend_msgspec.py", libraries)
    wheels.unpack("command", command)
    _keep_python(command)
    _pack(command, version / "command.zip")
    return list(wheels.components.values())
