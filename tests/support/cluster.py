"""A real Kubernetes API server, with no nodes and no operator."""

import json
import re
from contextlib import contextmanager

import pytest
import yaml

from tests.support.processes import background, eventually, free_port, program, prometheus, run
from tests.support.shared import ROOT, shared

CHART = ROOT / "helm/mfu-exporter"


class Cluster:
    def __init__(self, config):
        self.config = config

    def kubectl(self, *arguments, **options):
        cache = f"--cache-dir={self.config.parent / 'cache'}"
        return run(program("kubectl"), cache, *arguments, KUBECONFIG=self.config, **options)

    def helm(self, *arguments, **options):
        return run(
            program("helm"), *arguments, KUBECONFIG=self.config, KUBECACHEDIR=self.config.parent / "cache", **options
        )

    def objects(self, kinds):
        return json.loads(
            self.kubectl("get", kinds, "--selector=app.kubernetes.io/name=mfu-exporter", "-o=json").stdout
        )["items"]

    def create(self, thing, *flags):
        """Returns it as the server has stored it."""
        return json.loads(self.kubectl("create", "-o=json", "-f", "-", *flags, stdin=json.dumps(thing)).stdout)

    def mark_running(self, pod, address="127.0.0.1"):
        status = json.dumps({"status": {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}})
        where = (pod["metadata"]["name"], "--namespace", pod["metadata"]["namespace"])
        self.kubectl("patch", "pod", *where, "--subresource=status", "--type=merge", "-p", status)

    def monitored(self, folder, *helm_arguments):
        """A Prometheus that scrapes as the chart's PodMonitor says."""
        if not (discovering := ROOT / ".tools/bin/prometheus").exists():
            pytest.skip("needs a Prometheus with Kubernetes discovery: make tools")
        rendered = self.helm("template", CHART, "--show-only", "templates/podmonitor.yaml", *helm_arguments).stdout
        monitor = yaml.safe_load(rendered)["spec"]
        jobs = [self._scrape_job(monitor, number) for number in range(len(monitor["podMetricsEndpoints"]))]
        return prometheus(folder, {"scrape_configs": jobs}, discovering)

    def _scrape_job(self, monitor, number):
        """What prometheus-operator makes of one endpoint."""
        endpoint = monitor["podMetricsEndpoints"][number]

        def converted(rules):
            return [{re.sub("[A-Z]", lambda m: f"_{m[0].lower()}", k): v for k, v in rule.items()} for rule in rules]

        wanted = {f"label_{re.sub(r'[^a-zA-Z0-9]', '_', k)}": v for k, v in monitor["selector"]["matchLabels"].items()}
        wanted |= {"container_port_name": endpoint["port"]} if "port" in endpoint else {}
        own = [
            {"action": "keep", "source_labels": [f"__meta_kubernetes_pod_{k}"], "regex": v} for k, v in wanted.items()
        ]
        owned = {"namespace": "namespace", "pod": "pod_name", "container": "pod_container_name"}
        own += [{"source_labels": [f"__meta_kubernetes_{v}"], "target_label": k} for k, v in owned.items()]
        return {
            "job_name": f"podMonitor/mfu/{number}",
            "scrape_interval": "1s",
            "sample_limit": monitor.get("sampleLimit", 0),
            "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": str(self.config)}],
            "relabel_configs": own + converted(endpoint["relabelings"]),
            "metric_relabel_configs": converted(endpoint["metricRelabelings"]),
        }


@contextmanager
def cluster(folder):
    definitions = shared("schemas/kubernetes")
    store, peer, port = (f"http://127.0.0.1:{free_port()}" for _ in range(3))
    port = port.rpartition(":")[2]
    key, tokens, config = folder / "key.pem", folder / "tokens.csv", folder / "kubeconfig"
    run(program("openssl"), "genrsa", "-out", key, "2048")
    tokens.write_text("test-token,admin,1,system:masters\n")
    config.write_text(
        json.dumps(
            {
                "apiVersion": "v1",
                "kind": "Config",
                "clusters": [
                    {
                        "name": "test",
                        "cluster": {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True},
                    }
                ],
                "users": [{"name": "admin", "user": {"token": "test-token"}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
                "current-context": "test",
            }
        )
    )
    etcd = {"data-dir": folder / "etcd", "listen-client-urls": store, "advertise-client-urls": store}
    etcd |= {"listen-peer-urls": peer, "unsafe-no-fsync": "true"}
    server = {"etcd-servers": store, "bind-address": "127.0.0.1", "advertise-address": "127.0.0.1", "secure-port": port}
    server |= {"endpoint-reconciler-type": "none", "cert-dir": folder / "certs", "token-auth-file": tokens}
    server |= {
        "service-account-issuer": "test",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
    }
    server |= {"disable-admission-plugins": "ServiceAccount", "feature-gates": "MutatingAdmissionPolicy=true"}
    server |= {"runtime-config": "admissionregistration.k8s.io/v1beta1=true"}
    commands = [
        (program(name), *(f"--{flag}={value}" for flag, value in flags.items()))
        for name, flags in (("etcd", etcd), ("kube-apiserver", server))
    ]
    with background(*commands[0], log=folder / "etcd.log"), background(*commands[1], log=folder / "server.log"):
        made = Cluster(config)
        eventually(lambda: made.kubectl("get", "namespace", "default", check=False).returncode == 0, 180)
        made.kubectl("apply", "--server-side", "-f", definitions)
        made.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield made
