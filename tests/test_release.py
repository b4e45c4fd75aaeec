"""What must hold of a release: one version, and a default install that anyone may ship."""

import re

import yaml

import exporter
from tests.support.cuda_sim.build import NEWEST_TORCH
from tests.support.payload import needed
from tests.support.shared import ROOT


def test_the_package_the_chart_the_image_and_the_changelog_have_one_version():
    chart = yaml.safe_load((ROOT / "helm/mfu-exporter/Chart.yaml").read_text())
    released = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.M)
    files = ("contrib/payload/Dockerfile", "docs/kubernetes.md", "examples/kubernetes/inject/kustomization.yaml")
    tags = {tag for name in files for tag in re.findall(r"mfu-exporter-payload:([\d.]+)", (ROOT / name).read_text())}
    assert {chart["version"], chart["appVersion"], released[0], *tags} == {exporter.__version__}
    assert len(set(released)) == len(released)


def test_the_oldest_and_the_newest_torch_are_the_same_everywhere():
    oldest, newest = re.findall(r"^(?:OLD|NEW)EST_TORCH := (.+)", (ROOT / "Makefile").read_text(), re.M)
    workflow = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_text())
    tested = {each["torch"] for each in workflow["jobs"]["matrix"]["strategy"]["matrix"]["include"]}
    assert f'"torch>={oldest.removesuffix(".0")}"' in (ROOT / "pyproject.toml").read_text()
    assert tested == {oldest, newest}
    assert newest == NEWEST_TORCH


def test_the_default_install_holds_nothing_under_a_copyleft_licence():
    licences = {}
    for package in needed("mfu-exporter"):
        about = package.metadata
        named = [about.get("License-Expression"), (about.get("License") or "").partition("\n")[0]]
        named += [each for each in about.get_all("Classifier", ()) if each.startswith("License")]
        licences[package.name] = " ".join(filter(None, named))
    assert "Apache" in licences["prometheus_client"]
    assert {name: each for name, each in licences.items() if re.search("GPL|MPL|Mozilla|EPL|CDDL", each)} == {}
