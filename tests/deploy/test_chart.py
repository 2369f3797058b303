"""What the Helm chart renders, held against the real program."""

import json
import re
import shutil

import numpy as np
import pytest
import yaml
from chart import CHART, IMAGE, VARIANTS, helm, render
from rig import DEPLOY, attempt, check_variables, run, serve
from support import PROGRAM, ROOT, tool

TOKEN = "a-token-for-the-test"
MIG = "nvidia.com/mig-3g.40gb"


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    return {name: render(home, values) for name, values in VARIANTS.items()}


def pod_of(objects):
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    return pod, container, {entry["name"]: entry["value"] for entry in container["env"]}


def mount_volumes(pod, container, root, key, certificate):
    """Lays the pod's volumes out under `root`, with the keys that values.yaml asks of secrets."""
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    secrets = {
        "tokens": {"tokens": f"alice {TOKEN}\n"},
        "tls": {"tls.crt": certificate.read_text(), "tls.key": key.read_text()},
        "ca": {"ca.crt": certificate.read_text()},
    }
    for mount in container["volumeMounts"]:
        folder = root / mount["mountPath"].lstrip("/")
        folder.mkdir(parents=True)
        if secret := volumes[mount["name"]].get("secret"):
            for name, text in secrets[secret["secretName"]].items():
                (folder / name).write_text(text)
        elif mount["name"] == "model-folders":
            assert mount["readOnly"] and volumes["model-folders"]["persistentVolumeClaim"]
            shutil.copytree(ROOT / "tests/e2e/models", folder, dirs_exist_ok=True)
        elif mount["name"] == "models":
            np.savez(folder / "a.npz", a=np.ones(2, np.float32))
            np.savez(folder / "b: c.npz", b=np.ones(2, np.float32))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_server_starts_and_passes_its_probes_with_the_pods_settings(
    rendered, variant, tmp_path, keys
):
    pod, container, variables = pod_of(rendered[variant])
    check_variables(variables)
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert variables["KERNELSERVE_LISTEN"].endswith(f":{ports['grpc']}")
    key, certificate = keys / "self-signed.key", keys / "self-signed.pem"
    mount_volumes(pod, container, tmp_path, key, certificate)

    def rooted(text):
        return re.sub(r"(^|=)/", rf"\1{tmp_path}/", text)

    command, *flags = map(rooted, container["args"])
    assert command == "serve"
    with serve(tmp_path, *flags, **{name: rooted(v) for name, v in variables.items()}) as server:
        for probe in ["startupProbe", "readinessProbe", "livenessProbe"]:
            request = container[probe]["httpGet"]
            assert variables["KERNELSERVE_METRICS_LISTEN"].endswith(f":{ports[request['port']]}")
            assert server.get(request["path"])[0] == 200
        assert len(server.log("model")) == (2 if variant == "cpu" else 0)
        if variant != "cpu":
            assert server.metrics()["resident_tensors"] == (2 if variant == "everything" else 0)

        client = {"KERNELSERVE_TOKEN": TOKEN} if "KERNELSERVE_TOKENS" in variables else {}
        if "KERNELSERVE_TLS_CERT" in variables:
            client |= {"KERNELSERVE_TLS_CA": certificate, "KERNELSERVE_CLIENT_CERT": certificate}
            client |= {"KERNELSERVE_CLIENT_KEY": key}
        status = [PROGRAM, "status", "--server", server.address]
        run(*status, env=client)
        assert (attempt(*status).returncode == 0) == (variant == "cpu")


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_grace_period_outlasts_the_shutdown(rendered, variant):
    pod, _, variables = pod_of(rendered[variant])
    waits = (int(variables[f"KERNELSERVE_{name}_SECONDS"]) for name in ["DRAIN", "SHUTDOWN"])
    assert pod["terminationGracePeriodSeconds"] > sum(waits) + 5


@pytest.mark.parametrize(
    ("values", "tag", "device", "gpus"),
    [
        ({}, "cuda", "cuda:0", {"nvidia.com/gpu": 1}),
        ({"gpuResource": MIG}, "cuda", "cuda:0", {MIG: 1}),
        ({"backend": "rocm"}, "rocm", "hip:0", {"amd.com/gpu": 1}),
        ({"backend": "cpu"}, "cpu", "cpu", {}),
    ],
)
def test_the_back_end_picks_the_image_and_the_gpu(tmp_path, values, tag, device, gpus):
    _, container, variables = pod_of(render(tmp_path, VARIANTS["cuda"] | values))
    version = run(PROGRAM, "--version").split()[-1]
    assert container["image"] == f"registry.example/kernelserve:{version}-{tag}"
    assert variables["KERNELSERVE_DEVICE"] == device
    assert container["resources"]["limits"] == {"memory": "8Gi"} | gpus


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"insecure": True}, "set image.repository"),
        (IMAGE, "callers are not authenticated"),
        (IMAGE | {"tls": {"secretName": "tls"}}, "callers are not authenticated"),
        (IMAGE | {"tls": {"clientCaSecretName": "ca"}}, "needs tls.secretName"),
        (VARIANTS["cpu"] | {"backend": "tpu"}, "backend"),
        (VARIANTS["cpu"] | {"replicaCount": 3}, "replicaCount"),
        (VARIANTS["cpu"] | {"server": {"hostBytes": "plenty"}}, "hostBytes"),
    ],
)
def test_bad_values_are_refused_with_their_cause(tmp_path, values, cause):
    done = helm(tmp_path, "template", values=values)
    assert done.returncode != 0
    assert cause in done.stderr


def test_helm_finds_nothing_to_warn_of(tmp_path):
    done = helm(tmp_path, "lint", "--strict", values=VARIANTS["everything"])
    assert done.returncode == 0, done.stdout


def test_the_autoscaler_owns_the_replicas_and_reads_the_adapters_metric(rendered):
    deployment = rendered["everything"]["Deployment"]
    scaler = rendered["everything"]["HorizontalPodAutoscaler"]["spec"]
    adapter = yaml.safe_load((CHART.parent / "prometheus-adapter.yaml").read_text())
    assert "replicas" not in deployment["spec"]
    assert scaler["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    [metric] = scaler["metrics"]
    assert metric["pods"]["metric"]["name"] == adapter["rules"]["custom"][0]["name"]["as"]


@pytest.mark.parametrize(("variant", "protocol"), [("cuda", "grpc"), ("everything", "tls")])
def test_the_service_tells_a_mesh_whether_its_port_has_tls(rendered, variant, protocol):
    ports = rendered[variant]["Service"]["spec"]["ports"]
    assert {p["name"]: p["appProtocol"] for p in ports} == {"grpc": protocol, "metrics": "http"}


def test_monitoring_covers_this_release_alone(rendered, tmp_path):
    objects = rendered["everything"]
    service, monitor = objects["Service"], objects["ServiceMonitor"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    assert monitor["spec"]["endpoints"][0]["port"] in [p["name"] for p in service["spec"]["ports"]]

    rules = objects["PrometheusRule"]["spec"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    run(tool("promtool"), "check", "rules", tmp_path / "rules.yaml")
    for rule in rules["groups"][0]["rules"]:
        for matchers in re.findall(r"\{(.*?)\}", rule["expr"]):
            assert matchers.startswith(f'job="{service["metadata"]["name"]}", namespace="serving"')

    dashboard = json.loads(objects["ConfigMap"]["data"]["kernelserve.json"])
    assert dashboard == json.loads((DEPLOY / "grafana/dashboard.json").read_text())
