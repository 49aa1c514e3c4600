"""Rendered manifests against a real API server. The test plays the kubelet: it runs each pod's arguments itself."""

import base64
import contextlib
import json
import re
import signal
import socket
import subprocess
import urllib.error
import urllib.request

import pytest
from cluster_harness import Host
from graphs import Stream, nodes, scale, steady_load, write_graph
from harness import DYNAMO_RUN, PATIENCE_S, ROOT, SHARED, eventually, skip
from kube import Refused, stand_in_crd

GRAPHS = sorted(path.name for path in (ROOT / "configs").glob("*.yaml"))


def render(graph, *flags, status=0):
    run = subprocess.run([DYNAMO_RUN, "render", graph, *flags], capture_output=True, text=True, timeout=PATIENCE_S)
    assert run.returncode == status, run.stderr
    return run.stderr if status else run.stdout


def of_kind(objects, kind):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] == kind}


def rendered(graph, *flags):
    return json.loads(render(graph, "--json", *flags))["items"]


@pytest.fixture(scope="module")
def grove(kube_server):
    crd = SHARED / "data/kubernetes/grove.io_podcliquesets.yaml"
    if not crd.exists():
        skip(f"{crd} is missing")
    kube_server.start()
    kube_server.install_crd(crd.read_text())
    kube_server.install_crd(stand_in_crd("resource.nvidia.com/v1beta1", "ComputeDomain"))
    kube_server.install_crd(stand_in_crd("grove.io/v1alpha1", "PodClique", scalable=True))
    return kube_server


@pytest.mark.parametrize("target", ["kubernetes", "grove"])
def test_every_shipped_graph_passes_strict_validation(grove, target):
    for graph in GRAPHS:
        flags = ["--compute-domain", "--volume", "models:/models"]
        if graph == "tiered.yaml":
            flags += ["--set", "decode.disk_cache_dir=/kv"]
        text = render(ROOT / "configs" / graph, "--target", target, *flags)
        objects = grove.apply(text, dry_run=True)
        assert of_kind(objects, "PodCliqueSet" if target == "grove" else "Deployment"), graph
    with pytest.raises(Refused, match="terminationGrace"):
        grove.apply(text.replace("terminationGracePeriodSeconds", "terminationGrace"), dry_run=True)


@pytest.mark.parametrize("key", ["device=cpu", "quantize=int8", "kv_dtype=int8"])
def test_a_worker_on_the_cpu_asks_for_no_gpu(key):
    words = ROOT / "configs/aggregated.yaml", "--target", "kubernetes"
    assert "nvidia.com/gpu" in render(*words)
    assert "nvidia.com/gpu" not in render(*words, "--set", f"decode.{key}")


def test_a_replica_that_spans_hosts_is_a_gang_in_one_nvlink_domain(tmp_path):
    decode = {"kind": "decode", "model": "a/b", "tensor_parallel": 8, "hosts": 2, "replicas": 3, "topology": "rack"}
    graph = write_graph(tmp_path / "big.yaml", decode={**decode, "drain_timeout": "100s"})
    objects = rendered(graph, "--target", "grove", "--compute-domain")
    template = of_kind(objects, "PodCliqueSet")["big"]["spec"]["template"]
    cliques = {clique["name"]: clique["spec"] for clique in template["cliques"]}
    (group,) = template["podCliqueScalingGroups"]
    assert (group["replicas"], group["cliqueNames"]) == (3, ["decode-hosts"])
    assert group["topologyConstraint"]["pack"] == {"required": "rack"}
    assert cliques["decode-hosts"]["replicas"] == cliques["decode-hosts"]["minAvailable"] == 2
    assert (cliques["gateway"]["startsAfter"], cliques["router"]["startsAfter"]) == (["router"], ["decode-hosts"])
    pod = cliques["decode-hosts"]["podSpec"]
    channel = of_kind(objects, "ComputeDomain")["big"]["spec"]["channel"]["resourceClaimTemplate"]["name"]
    assert pod["resourceClaims"][0]["resourceClaimTemplateName"] == channel
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "4"}
    assert pod["terminationGracePeriodSeconds"] > 100
    assert of_kind(rendered(graph, "--target", "kubernetes"), "StatefulSet")["big-decode"]["spec"]["replicas"] == 6


def test_values_stay_text_on_their_way_into_a_pod(kube, tmp_path):
    name = 'on: "x" #$(HOME) \\ é🦊'
    template = "{{ messages[0].content }}\n---\nkind: Secret\n\t\u2028 "
    command = ["serve", "{port}", "$(DYNAMO_POD_IP)", "a 'b'", "no"]
    decode = {"kind": "decode", "engine": "vllm", "model": "a/b", "command": command, "image": "yes"}
    graph = write_graph(tmp_path / "odd.yaml", decode={**decode, "served_name": name, "chat_template": template})
    objects = kube.apply(render(graph, "--target", "kubernetes"), dry_run=True)
    (tmp_path / "pod.yaml").write_text(of_kind(objects, "ConfigMap")["odd-graph"]["data"]["graph.yaml"])
    before, after = (
        subprocess.check_output([DYNAMO_RUN, "check", g, "--json"]) for g in (graph, tmp_path / "pod.yaml")
    )
    assert before == after and name in json.loads(after)["models"][0]["name"]
    assert of_kind(objects, "Deployment")["odd-decode"]["spec"]["template"]["spec"]["containers"][0]["image"] == "yes"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([], "render needs --target"),
        (["--target", "grove", "--name", "My Graph"], "must start with a letter"),
        (["--target", "grove", "--name", "a" * 40], "Grove would need"),
        (["--target", "kubernetes", "--volume", "x"], "--volume takes CLAIM:/PATH"),
        (["--target", "kubernetes", "--set", "decode.snapshot_dir=here"], "means nothing in a pod"),
    ],
)
def test_what_cannot_work_is_refused(flags, complaint):
    assert complaint in render(ROOT / "configs/aggregated.yaml", *flags, status=2)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def probe(pod, path):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{pod.probe_port}{path}", timeout=PATIENCE_S) as reply:
            return reply.status
    except urllib.error.HTTPError as reply:
        return reply.code


class Kubelet(contextlib.ExitStack):
    """Applies a graph's manifests in a new namespace, and starts its pods as processes with only their own rights."""

    def __init__(self, kube, folder, graph, target="kubernetes"):
        super().__init__()
        self.kube, self.folder, self.namespace, self.pods = kube, folder, kube.add_namespace(), []
        self.objects = kube.apply(render(graph, "--target", target, "--name", "g", "--namespace", self.namespace))
        files = {"graph/graph.yaml": of_kind(self.objects, "ConfigMap")["g-graph"]["data"]["graph.yaml"].encode()}
        for name, content in of_kind(self.objects, "Secret")["g-certificates"]["data"].items():
            files[f"certificates/{name}"] = base64.b64decode(content)
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    def spec_of(self, node):
        for each in of_kind(self.objects, "PodCliqueSet").values():
            return next(c["spec"]["podSpec"] for c in each["spec"]["template"]["cliques"] if c["name"] == node)
        return of_kind(self.objects, "Deployment")[f"g-{node}"]["spec"]["template"]["spec"]

    def start(self, node, machine="plain"):
        spec, name = self.spec_of(node), f"{node}-{len(self.pods)}"
        account, container = spec["serviceAccountName"], spec["containers"][0]
        uid = self.kube.add_pod(self.namespace, name, account, machine)["metadata"]["uid"]
        fields = {"status.podIP": "127.0.0.1", "metadata.name": name, "metadata.uid": uid, "spec.nodeName": machine}
        env = {v["name"]: v.get("value") or fields[v["valueFrom"]["fieldRef"]["fieldPath"]] for v in container["env"]}
        mounted = self.kube.mount_account(self.folder / f"{name}-account", self.namespace, account, name)
        env |= {**self.kube.env, "DYNAMO_SERVICE_ACCOUNT": str(mounted), "DYNAMO_HTTP_HOST": "127.0.0.1"}
        words = [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in container["args"]]
        words = [word.replace("/etc/dynamo", str(self.folder)) for word in words]
        port = free_port()
        pod = Host([DYNAMO_RUN, *words, "--http-port=0", f"--probe-port={port}"], self.folder / name, env)
        pod.probe_port = port
        self.pods.append(pod)
        self.callback(lambda: (pod.kill(), print(f"--- {name}\n{pod.log()}")))
        return pod

    def count(self, node):
        path = f"/apis/apps/v1/namespaces/{self.namespace}/deployments/g-{node}"
        return self.kube.call("GET", path)["spec"]["replicas"]

    def leases(self):
        return self.kube.call("GET", self.kube.collection("coordination.k8s.io/v1", "Lease", self.namespace))["items"]

    def denied(self):
        return [
            each for role in ("scaler", "worker", "member") for each in self.kube.denied(self.namespace, f"g-{role}")
        ]


def test_pods_find_each_other_across_a_restart_and_an_expired_watch(kube, tmp_path):
    kube.add_node("plain")
    kube.add_node("gb200", {"nvidia.com/gpu.clique": "abc.1", "topology.kubernetes.io/zone": "z1"})
    graph = write_graph(tmp_path / "g.yaml", decode={"kind": "decode", "engine": "sim"})
    with Kubelet(kube, tmp_path, graph) as cluster:
        gateway, router, first = cluster.start("gateway"), cluster.start("router"), cluster.start("decode", "gb200")
        gateway.await_ready(router=1, decode=1)
        assert gateway.replicas("decode")[0]["labels"] == {"host": "gb200", "nvlink": "abc.1", "zone": "z1"}
        eventually(lambda: probe(first, "/health") == probe(router, "/live") == 200, "the probes pass")

        with steady_load(gateway, clients=1):
            kube.kill()
            gateway.await_log("the Kubernetes API is away")
            kube.start()
            gateway.await_log("the Kubernetes API is back")
            second = cluster.start("decode")
            gateway.await_ready(decode=2)

        # The router misses a pod's coming, and the version that it has watched from is gone.
        router.process.send_signal(signal.SIGSTOP)
        kube.expire_watches()
        third = cluster.start("decode").wait()
        router.process.send_signal(signal.SIGCONT)
        gateway.await_ready(router=1, decode=3)
        stream = Stream(gateway, prompt="Go on", max_tokens=200, seed=1)
        first.stop()
        second.stop()
        assert stream.texts() == [gateway.complete("Go on", max_tokens=200, seed=1).choices[0].text]
        assert [r["pid"] for r in gateway.ready("decode").values()] == [third.process.pid]
        assert len(cluster.leases()) == 3
        assert not cluster.denied()

        worker = kube.token(cluster.namespace, "g-worker")
        for path in (f"/api/v1/namespaces/{cluster.namespace}/secrets", "/api/v1/nodes"):
            with pytest.raises(Refused, match="403"):
                kube.call("GET", path, token=worker)


def test_the_planner_scales_deployments_to_zero_and_back_across_a_restart(kube, tmp_path):
    kube.add_node("plain")
    planner = {"kind": "planner", "interval": "100ms", "idle_delay": "1s", "scale_down_delay": "0s"}
    decode = {"kind": "decode", "engine": "sim", "min_replicas": 0}
    gateway = {"kind": "gateway", "slo_ttft": "1s", "slo_itl": "50ms"}
    graph = write_graph(tmp_path / "g.yaml", gateway=gateway, planner=planner, decode=decode)
    with Kubelet(kube, tmp_path, graph) as cluster:
        gateway, _, worker, planner = map(cluster.start, ("gateway", "router", "decode", "planner"))
        eventually(lambda: cluster.count("decode") == 0, "the idle pool is scaled to zero")
        worker.stop()
        kube.expire_watches()
        eventually(lambda: nodes(gateway.wait())["decode"]["wanted"] == 0, "the gateway has read the count")
        with contextlib.closing(socket.create_connection(("127.0.0.1", int(gateway.url.rpartition(":")[2])))) as client:
            body = b'{"prompt":"Wake up","max_tokens":3}'
            client.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
            )
            eventually(lambda: cluster.count("decode") == 1, "a request wakes the pool")
            cluster.start("decode")
            assert client.recv(12) == b"HTTP/1.1 200"
        assert "through deployments/g-decode" in planner.log()
        assert not cluster.denied()


def test_under_grove_a_patch_scales_the_clique(grove, tmp_path):
    graph = write_graph(tmp_path / "g.yaml", decode={"kind": "decode", "engine": "sim"})
    with Kubelet(grove, tmp_path, graph, "grove") as cluster:
        clique = {"apiVersion": "grove.io/v1alpha1", "kind": "PodClique", "metadata": {"name": "g-0-decode"}}
        grove.apply(json.dumps({**clique, "spec": {"replicas": 1}}), cluster.namespace)
        gateway = cluster.start("gateway").wait()
        eventually(lambda: scale(gateway, "decode", 4) == 200, "the order is taken")
        path = grove.collection("grove.io/v1alpha1", "PodClique", cluster.namespace) + "/g-0-decode"
        eventually(lambda: grove.call("GET", path)["spec"]["replicas"] == 4, "the clique is scaled")
        assert not cluster.denied()
