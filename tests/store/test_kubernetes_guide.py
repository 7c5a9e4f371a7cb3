"""The files of the containers guide. They are checked against Kubernetes's schemas, and their containers run as plain
processes, with a folder for each volume. No cluster is involved.
"""

import base64
import json
import os
import re
import signal
import subprocess
import urllib.request
from contextlib import suppress

import bcrypt
import kubernetes_validate
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from support.processes import eventually
from support.samples import FIXTURES, KCACHE, REPOSITORY, write_all
from support.servers import free_port, registry_server
from support.sites import PASSWORD

FOLDER = REPOSITORY / "docs/guides/kubernetes"
SERVER = f"""
import runpy, sys
compile_kernel = runpy.run_path({str(FIXTURES / "triton/kernels.py")!r})["compile_kernel"]
for name in ["add"] if "--warm-up" in sys.argv else ["add", "row_max"]:
    compile_kernel(name)
"""


def read(name):
    return yaml.safe_load((FOLDER / name).read_text())


@pytest.mark.parametrize("name", ["warm-up-job.yaml", "deployment.yaml"])
def test_kubernetes_takes_the_file(name):
    assert kubernetes_validate.validate(read(name), "1.35", strict=True)
    pod = read(name)["spec"]["template"]["spec"]
    mounted = {mount["name"] for container in pod["containers"] for mount in container["volumeMounts"]}
    assert mounted == {volume["name"] for volume in pod["volumes"]}


def process_of(container, pod, addresses):
    """Return the arguments of a process that does what the container does. Its volumes are folders in `pod`."""

    def moved(text):
        for mount in container["volumeMounts"]:
            (pod / mount["name"]).mkdir(parents=True, exist_ok=True)
            text = re.sub(rf"(?<![\w/:]){mount['mountPath']}\b", str(pod / mount["name"]), text)
        for old, new in addresses.items():
            text = text.replace(old, new)
        return text

    variables = {each["name"]: moved(each.get("value", "127.0.0.1")) for each in container["env"]}
    variables |= {"PATH": f"{os.path.dirname(KCACHE)}:{os.environ['PATH']}", "TRITON_HOME": str(pod)}
    return {"args": list(map(moved, container["command"])), "env": os.environ | variables, "cwd": pod.parent}


def test_a_pod_has_the_warm_ups_kernels_shares_its_own_and_reports_both(need, no_keys, tmp_path, redis_port):
    (tmp_path / "serve.py").write_text(SERVER)
    (warm_up,) = read("warm-up-job.yaml")["spec"]["template"]["spec"]["containers"]
    template = read("deployment.yaml")["spec"]["template"]
    serve, metrics = template["spec"]["containers"]
    scraped, port = template["metadata"]["annotations"], str(free_port())
    (tmp_path / "users").write_bytes(b"me:" + bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)))
    auth = {"htpasswd": {"realm": "test", "path": str(tmp_path / "users")}}
    with registry_server(need("docker-registry"), tmp_path, auth=auth) as host:
        addresses = {"registry.example": host, "cache.example": f"127.0.0.1:{redis_port}/7"}
        addresses[scraped["prometheus.io/port"]] = port
        login = {"auths": {host: {"auth": base64.b64encode(f"me:{PASSWORD}".encode()).decode()}}}
        write_all(tmp_path, {"job/login/config.json": json.dumps(login), "pod/redis/password": PASSWORD})
        subprocess.run(**process_of(warm_up, tmp_path / "job", addresses), check=True)
        image = template["spec"]["volumes"][0]["image"]["reference"].replace("registry.example", host)
        pull = [
            "copy",
            "--src-tls-verify=false",
            f"--src-creds=me:{PASSWORD}",
            f"docker://{image}",
            f"dir:{tmp_path}/pulled",
        ]
        subprocess.run([need("skopeo"), "--insecure-policy", *pull], check=True)
    serving = process_of(serve, tmp_path / "pod", addresses)
    (layer,) = json.loads((tmp_path / "pulled/manifest.json").read_text())["layers"]
    blob = tmp_path / "pulled" / layer["digest"].removeprefix("sha256:")
    subprocess.run(["tar", "-xf", blob, "-C", tmp_path / "pod/kernels"], check=True)
    subprocess.run(**serving, check=True)

    def scrape():
        with (
            suppress(OSError),
            urllib.request.urlopen(f"http://127.0.0.1:{port}{scraped['prometheus.io/path']}") as page,
        ):
            assert page.headers.get_content_type() == "text/plain"
            samples.extend(
                each for family in text_string_to_metric_families(page.read().decode()) for each in family.samples
            )
        return samples

    samples = []
    with subprocess.Popen(**process_of(metrics, tmp_path / "pod", addresses), start_new_session=True) as sidecar:
        try:
            eventually(scrape)
        finally:
            os.killpg(sidecar.pid, signal.SIGKILL)
    values = {(each.name, each.labels.get("tier")): each.value for each in samples}
    assert values["kcache_hits_total", "layer"] >= 1 and values["kcache_errors_total", None] == 0
    assert values["kcache_builds_total", None] == values["kcache_uploads_total", None] == 1
    rules = [rule["expr"] for group in read("alerts.yaml")["groups"] for rule in group["rules"]]
    assert {name for rule in rules for name in re.findall(r"kcache_\w+", rule)} <= {each.name for each in samples}
