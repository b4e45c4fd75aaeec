"""Runs an admitted pod's containers as a kubelet would: each with its volumes, variables and user, on a read-only root.

Every image is this machine's files, and every pod is on its network.
"""

import os
from pathlib import Path

from tests.support.processes import program, run

USER = 1000


class Kubelet:
    """For one pod. `image` is the variables that the job's image sets."""

    def __init__(self, admitted, folder, payload, **image):
        self.admitted, self.folder, self._payload, self._image = admitted, folder, payload, image
        self.home = folder / "home"
        for each in ("home", *(volume["name"] for volume in admitted["spec"]["volumes"])):
            (folder / each).mkdir(parents=True)
        (folder / "passwd").write_text(f"trainer:x:{USER}:{USER}::{self.home}:/bin/sh\n")

    def initialize(self, *mounts):
        """`mounts` are more options of bubblewrap, which override the pod's own."""
        for container in self.admitted["spec"]["initContainers"]:
            run(*self.command(container, *mounts))

    def trainer(self, *mounts, entrypoint=()):
        (container,) = [each for each in self.admitted["spec"]["containers"] if each["name"] == "trainer"]
        return self.command({"command": entrypoint} | container, *mounts)

    def command(self, container, *mounts):
        user = container.get("securityContext", {}).get("runAsUser", USER)
        options = ["--unshare-user", "--die-with-parent", "--uid", user, "--gid", user]
        for each in Path("/").iterdir():
            options += ["--symlink", os.readlink(each), each] if each.is_symlink() else ["--dev-bind", each, each]
        options += ["--ro-bind", self.folder / "passwd", "/etc/passwd"]
        for mount in container["volumeMounts"]:
            kind = "--ro-bind" if mount.get("readOnly") else "--bind"
            options += [kind, self.folder / mount["name"], mount["mountPath"]]
        words = [*container["command"], *container.get("args", ())]
        assert "$$" not in str(words), "a kubelet would make one $ of it"
        if container["name"] == "mfu-exporter":
            options += ["--ro-bind", self._payload, "/payload", "--clearenv"]
            words.insert(0, program("busybox"))
        else:
            options += ["--clearenv", *(word for pair in self._variables(container) for word in ("--setenv", *pair))]
        return [program("bwrap"), *options, *mounts, "--remount-ro", "/", "--", *words]

    def _variables(self, container):
        given = {"PATH": os.environ["PATH"], "HOME": self.home, "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
        given |= {"MFU_EXPORTER_ADDRESS": "127.0.0.1", **self._image}
        fields = {"metadata.uid": self.admitted["metadata"]["uid"]}
        for each in container.get("env", ()):
            given[each["name"]] = (
                each["value"] if "value" in each else fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
            )
        return given.items()
