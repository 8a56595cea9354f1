"""The Kubernetes and TPU recipes, as far as they can be checked with neither."""

import os
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.base.namespace import require, wait_until

RECIPES = Path(__file__).parents[2] / "launch"


def test_the_kubernetes_jobs_last_pod_looks_for_pod_0_by_the_services_name(monkeypatch, refusal):
    service, job = YAML(typ="safe").load_all(RECIPES / "kubernetes.yaml")
    name, spec, pod = job["metadata"]["name"], job["spec"], job["spec"]["template"]["spec"]
    assert service["spec"]["clusterIP"] == "None" and service["spec"]["selector"] == {"job-name": name}
    assert pod["subdomain"] == service["metadata"]["name"]
    assert spec["completionMode"] == "Indexed" and spec["completions"] == spec["parallelism"]

    calls, last = [], spec["completions"] - 1

    def initialize(*args, **options):
        calls.append((*args, options["cluster_detection_method"]))
        raise RuntimeError("no such host")

    monkeypatch.setattr("jax.distributed.initialize", initialize)
    monkeypatch.setenv("JOB_COMPLETION_INDEX", str(last))
    _, *flags = (word.replace("$(JOB_COMPLETION_INDEX)", str(last)) for word in pod["containers"][0]["args"])
    assert "--platform=gpu" in flags
    assert "cannot join" in refusal([*pod["containers"][0]["command"][1:], *flags])
    assert calls == [(f"{name}-0.{pod['subdomain']}:7000", spec["completions"], last, "deactivate")]


def test_the_tpu_script_starts_one_run_with_its_arguments_intact_and_stops_it(tmp_path):
    require("pgrep", "pkill")
    stand_ins = {
        "gcloud": 'exec bash -c "${@: -1}"',  # a pod of one host: this one
        "jaxhp": """trap 'echo saved; exit' TERM; printf '<%s>' "$@"; for _ in {1..600}; do sleep 0.1; done""",
    }
    for name, code in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{code}\n")
        (tmp_path / name).chmod(0o755)

    def pod(*words):
        environ = {"HOME": str(tmp_path), "JAXHP_START_SECONDS": "0.5", "PATH": f"{tmp_path}:{os.defpath}"}
        return subprocess.check_output([RECIPES / "tpu-pod.sh", "name", "zone", *words], env=environ, text=True)

    log = tmp_path / "jaxhp.log"
    pod("start", "--out", "my $run's")
    wait_until(lambda: log.exists() and log.read_text())
    assert pod("start", "--out", "run") == "jaxhp is running.\n"
    pod("stop")
    assert log.read_text() == "<train><--out><my $run's><--distributed.auto>saved\n"
    (tmp_path / "jaxhp").write_text("#!/bin/bash\nexit 2\n")
    with pytest.raises(subprocess.CalledProcessError):
        pod("start", "--out", "run")
