"""The Helm chart on a real API server. There is no node, so pods are admitted and never run."""

import http.client
import json
import secrets
import ssl
from contextlib import closing

import pytest
from chart import VARIANTS, helm
from rig import background
from support import fetch, free_address, tool, wait_until


class Cluster:
    def __init__(self, folder, keys):
        self.folder, self.address, self.token = folder, free_address(), secrets.token_hex()
        self.key, self.certificate = keys / "self-signed.key", keys / "self-signed.pem"
        (folder / "tokens").write_text(f"{self.token},admin,admin,system:masters\n")

    def flags(self, etcd):
        host, port = self.address.split(":")
        return [
            f"--etcd-servers=http://{etcd}",
            f"--bind-address={host}",
            f"--advertise-address={host}",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",  # The others refuse a loopback address.
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--tls-cert-file={self.certificate}",
            f"--tls-private-key-file={self.key}",
            f"--token-auth-file={self.folder / 'tokens'}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            f"--service-account-key-file={self.certificate}",
            f"--service-account-signing-key-file={self.key}",
            "--disable-admission-plugins=ServiceAccount",  # No controller makes the default one.
        ]

    def call(self, path, body=None):
        context = ssl.create_default_context(cafile=self.certificate)
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        with closing(http.client.HTTPSConnection(self.address, context=context, timeout=60)) as api:
            api.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            reply = api.getresponse()
            return reply.status, reply.read().decode()

    def object(self, path, body=None):
        status, text = self.call(path, body)
        assert status in (200, 201), text
        return json.loads(text)

    def helm(self, *arguments, values=None):
        flags = [f"--kube-apiserver=https://{self.address}", f"--kube-token={self.token}"]
        flags += [f"--kube-ca-file={self.certificate}"]
        done = helm(self.folder, *flags, *arguments, values=values)
        assert done.returncode == 0, done.stderr
        assert "warning" not in done.stderr.lower()


def define_operator_kind(cluster, kind):
    """Stands in for the Prometheus Operator's definition, and so checks no field of the spec."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    cluster.object("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    wait_until(lambda: plural in cluster.call(f"/apis/{group}/v1")[1])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, keys):
    etcd, apiserver = tool("etcd"), tool("kube-apiserver")
    cluster = Cluster(tmp_path_factory.mktemp("cluster"), keys)
    clients, peers = free_address(), free_address()
    etcd_flags = [
        f"--data-dir={cluster.folder / 'etcd'}",
        f"--listen-client-urls=http://{clients}",
        f"--advertise-client-urls=http://{clients}",
        f"--listen-peer-urls=http://{peers}",
        f"--initial-advertise-peer-urls=http://{peers}",
        f"--initial-cluster=default=http://{peers}",
    ]
    with background(etcd, *etcd_flags) as store:
        wait_until(lambda: fetch(clients, "/health")[0] == 200, store)
        with background(apiserver, *cluster.flags(clients)) as process:
            wait_until(lambda: cluster.call("/readyz")[0] == 200, process)
            for kind in ["ServiceMonitor", "PrometheusRule"]:
                define_operator_kind(cluster, kind)
            yield cluster


def restricted_namespace(cluster, name):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ["enforce", "warn"]}
    cluster.object("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})


@pytest.mark.parametrize("name", VARIANTS)
def test_the_chart_installs_and_its_pod_meets_the_restricted_standard(cluster, name):
    restricted_namespace(cluster, name)
    cluster.helm("install", "kernelserve", f"--namespace={name}", values=VARIANTS[name])
    deployment = cluster.object(f"/apis/apps/v1/namespaces/{name}/deployments/kernelserve")
    pod = deployment["spec"]["template"]
    pod["metadata"]["generateName"] = "replica-"
    cluster.object(f"/api/v1/namespaces/{name}/pods", pod)

    service = cluster.object(f"/api/v1/namespaces/{name}/services/kernelserve")["spec"]
    assert service["clusterIP"] == "None"
    assert service["selector"].items() <= pod["metadata"]["labels"].items()
    budgets = cluster.object(f"/apis/policy/v1/namespaces/{name}/poddisruptionbudgets")["items"]
    selectors = [budget["spec"]["selector"]["matchLabels"] for budget in budgets]
    assert selectors == ([] if name == "cpu" else [service["selector"]])

    # The standard is really in force.
    del pod["spec"]["containers"][0]["securityContext"]
    status, text = cluster.call(f"/api/v1/namespaces/{name}/pods", pod)
    assert status == 403 and "violates PodSecurity" in text


def test_an_upgrade_turns_autoscaling_on(cluster):
    restricted_namespace(cluster, "upgrade")
    cluster.helm("install", "blue", "--namespace=upgrade", values=VARIANTS["cuda"])
    cluster.helm("upgrade", "blue", "--namespace=upgrade", values=VARIANTS["everything"])
    path = "/apis/autoscaling/v2/namespaces/upgrade/horizontalpodautoscalers/blue-kernelserve"
    [metric] = cluster.object(path)["spec"]["metrics"]
    assert metric["pods"]["target"]["averageValue"] == "50m"
