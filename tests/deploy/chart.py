"""The Helm chart's settings under test, and how to render them."""

import json

import yaml
from rig import DEPLOY, attempt
from support import tool

CHART = DEPLOY / "helm/kernelserve"
IMAGE = {"image": {"repository": "registry.example/kernelserve"}}
VARIANTS = {
    "cuda": IMAGE | {"tokens": {"secretName": "tokens"}},
    "cpu": IMAGE
    | {
        "backend": "cpu",
        "insecure": True,
        "models": {"persistentVolumeClaim": {"claimName": "ours"}},
        "disruptionBudget": {"enabled": False},
    },
    "everything": IMAGE
    | {
        "backend": "rocm",
        "tokens": {"secretName": "tokens"},
        "tls": {"secretName": "tls", "clientCaSecretName": "ca"},
        "server": {
            "deviceBytes": "256MiB",
            "preload": ["/models/a.npz", "/models/b: c.npz"],
            "extraArgs": ["--streams", "2"],
            "extraEnv": [{"name": "KERNELSERVE_RPC_THREADS", "value": "2"}],
        },
        "drainSeconds": 0,
        "shutdownSeconds": 100,
        "rollingUpdate": {"maxSurge": "25%"},
        "autoscaling": {"enabled": True},
        "monitoring": {"enabled": True, "dashboard": True, "labels": {"release": "prometheus"}},
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "volumeMounts": [{"name": "models", "mountPath": "/models", "readOnly": True}],
        "imagePullSecrets": [{"name": "pull"}],
        "podLabels": {"team": "a"},
        "podAnnotations": {"note": 'say: "so"'},
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"key": "amd.com/gpu", "operator": "Exists"}],
        "supplementalGroups": [109],
    },
}


def helm(home, *arguments, values=None):
    """With a home of its own, so that it knows none of the user's clusters."""
    if values is not None:
        arguments = (*arguments, CHART, "--values=-")
    return attempt(tool("helm"), *arguments, input=json.dumps(values), env={"HOME": str(home)})


def render(home, values):
    """The objects, by kind."""
    done = helm(home, "template", "blue", "--namespace=serving", values=values)
    assert done.returncode == 0, done.stderr
    return {item["kind"]: item for item in yaml.safe_load_all(done.stdout) if item}
