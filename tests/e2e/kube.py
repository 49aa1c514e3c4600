"""A real Kubernetes API server on loopback, with RBAC and service-account tokens. Ask for the fixture `kube`.

No controller, scheduler or kubelet runs: a workload makes no pods, and nothing collects an owner's dependents.
"""

import contextlib
import http.client
import json
import os
import re
import secrets
import socket
import ssl
import subprocess
from datetime import UTC, datetime

import pytest
from cluster_harness import Etcd, encoded
from harness import PATIENCE_S, eventually, find_program

AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
}
MERGE_PATCH, APPLY_PATCH = "application/merge-patch+json", "application/apply-patch+yaml"


class Refused(Exception):
    def __init__(self, request, status, reply):
        self.status, self.message = status, reply
        with contextlib.suppress(ValueError, KeyError):
            self.message = json.loads(reply)["message"]
        super().__init__(f"{request}: {status}: {self.message}")


def identify(document):
    """The apiVersion, kind, namespace and name of a manifest. Only the server parses the rest."""
    if document.lstrip().startswith("{"):
        whole = json.loads(document)
        return whole["apiVersion"], whole["kind"], whole["metadata"].get("namespace"), whole["metadata"]["name"]

    def scalar(start, key, text):
        found = re.search(rf"""{start}{key}: +["']?([^\s"',}}]+)""", text, re.MULTILINE)
        return found and found[1]

    metadata = re.search(r"^metadata:.*(?:\n(?: .*)?)*", document, re.MULTILINE)
    assert metadata, f"no metadata in:\n{document}"
    text = metadata[0].removeprefix("metadata:")
    if text.lstrip().startswith("{"):
        start, text = r"(?:^|,)\s*", re.sub(r"\{[^{}]*\}", "", text.lstrip()[1:])
    else:
        start = "^" + re.search(r"\n( +)\w", text)[1]
    top = (scalar("^", key, document) for key in ("apiVersion", "kind"))
    return *top, scalar(start, "namespace", text), scalar(start, "name", text)


def stand_in_crd(api_version, kind, scalable=False):
    """For `install_crd`: a kind that takes any fields."""
    group, version = api_version.split("/")
    plural = f"{kind.lower()}s"
    subresources = {"status": {}}
    if scalable:
        subresources["scale"] = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "schema": schema, "subresources": subresources}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [served]}
    header = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return json.dumps({**header, "metadata": {"name": f"{plural}.{group}"}, "spec": spec})


class Kube:
    """One API server and its etcd, which are down until `start`. `env` holds the variables that pods find it by."""

    def __init__(self, folder):
        self.program = find_program("kube-apiserver")
        self.folder, self.process, self.etcd = folder, None, Etcd(folder)
        # A socket that is bound but does not listen keeps the port for the server while it is down.
        self.reservation = socket.socket()
        self.reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.reservation.bind(("127.0.0.1", 0))
        self.port = self.reservation.getsockname()[1]
        self.url = f"https://127.0.0.1:{self.port}"
        self.env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(self.port)}
        self.admin_token, self.starts = secrets.token_hex(16), []
        (folder / "tokens.csv").write_text(f"{self.admin_token},admin,admin,system:masters\n")
        (folder / "audit-policy.json").write_text(json.dumps(AUDIT_POLICY))
        self._certify("ca")
        signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=critical,CA:FALSE"]
        self._certify("server", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
        self._certify("accounts")
        self.tls = ssl.create_default_context(cafile=folder / "ca.crt")

    def _certify(self, name, *flags):
        usage = "keyCertSign" if name == "ca" else "digitalSignature"
        command = ["openssl", "req", "-x509", "-noenc", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
        command += ["-addext", f"keyUsage=critical,{usage}", *flags]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)

    def start(self):
        """Returns once the server is ready. Does nothing if it runs."""
        if self.process and self.process.poll() is None:
            return
        if not self.etcd.process:
            self.etcd.start()
        flags = {
            "etcd-servers": f"http://{self.etcd.endpoint}",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "endpoint-reconciler-type": "none",  # It refuses an address on loopback.
            "service-cluster-ip-range": "192.0.2.0/24",
            "tls-cert-file": "server.crt",
            "tls-private-key-file": "server.key",
            "token-auth-file": "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": self.url,
            "service-account-key-file": "accounts.crt",
            "service-account-signing-key-file": "accounts.key",
            "audit-policy-file": "audit-policy.json",
            "audit-log-path": "audit.log",
            "enable-priority-and-fairness": "false",
            "allow-privileged": "true",
        }
        command = [self.program, *(f"--{k}={v}" for k, v in flags.items())]
        began = datetime.now(UTC)
        with (self.folder / "apiserver.log").open("a") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "GOGC": "400", "no_proxy": "127.0.0.1"},
            )
        eventually(self._is_ready, "the API server starts")
        self.starts.append((began, datetime.now(UTC)))

    def _is_ready(self):
        assert self.process.poll() is None, (self.folder / "apiserver.log").read_text()
        with contextlib.suppress(OSError, Refused), self._open("GET", "/readyz"):
            return self.call("GET", "/api/v1/namespaces/default")

    def kill(self):
        """Stops the API server. Its objects, tokens and port stay for the next `start`."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def expire_watches(self):
        """Ends every watch, and makes one from any earlier version fail with 410.

        The server answers watches from a cache, which only a restart empties. So this takes as long as a start.
        """
        self.kill()
        # A watch from the version just before the oldest would have missed nothing, hence two.
        for _ in range(2):
            revision = self.etcd.call("kv/put", key=encoded(b"/tick"))["header"]["revision"]
        self.etcd.call("kv/compaction", revision=revision)
        self.start()

    def close(self):
        self.kill()
        self.etcd.close()
        self.reservation.close()

    @contextlib.contextmanager
    def _open(self, method, path, body=None, content_type=None, token=None):
        content_type = content_type or (MERGE_PATCH if method == "PATCH" else "application/json")
        headers = {"Authorization": f"Bearer {token or self.admin_token}", "Content-Type": content_type}
        data = None if body is None else (body if isinstance(body, str) else json.dumps(body)).encode()
        connection = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=PATIENCE_S, context=self.tls)
        with contextlib.closing(connection):
            connection.request(method, path, data, headers)
            with connection.getresponse() as reply:
                if reply.status >= 300:
                    raise Refused(f"{method} {path}", reply.status, reply.read().decode())
                yield reply

    def call(self, method, path, body=None, content_type=None, token=None):
        """Returns the reply's JSON, or raises `Refused`. Without a token, the caller is the administrator."""
        with self._open(method, path, body, content_type, token) as reply:
            return json.load(reply)

    def watch(self, path, version, seconds=1, token=None):
        """Yields the events of a collection after `version`, for that long."""
        query = f"watch=1&allowWatchBookmarks=true&resourceVersion={version}&timeoutSeconds={seconds}"
        with self._open("GET", f"{path}{'&' if '?' in path else '?'}{query}", token=token) as reply:
            yield from map(json.loads, reply)

    def collection(self, api_version, kind, namespace="default"):
        """The path of a kind's objects, or None if the server has no such kind."""
        base = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
        try:
            resources = self.call("GET", base)["resources"]
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return None
        for each in resources:
            if each["kind"] == kind and "/" not in each["name"]:
                return f"{base}{f'/namespaces/{namespace}' if each['namespaced'] else ''}/{each['name']}"
        return None

    def apply(self, text, namespace="default", dry_run=False):
        """Applies each YAML document, refusing unknown and repeated fields. Returns the objects as the server has them.

        `namespace` is for documents that name none. A dry run makes nothing, so their namespaces must exist.
        """
        query = f"fieldManager=tests&force=true&fieldValidation=Strict{'&dryRun=All' if dry_run else ''}"
        objects = []
        for document in re.split(r"^---(?: .*)?$", text, flags=re.MULTILINE):
            if re.search(r"^\s*[^#\s]", document, re.MULTILINE):
                api_version, kind, own_namespace, name = identify(document)
                path = self.collection(api_version, kind, own_namespace or namespace)
                assert path, f"the server has no kind {kind} in {api_version}"
                objects.append(self.call("PATCH", f"{path}/{name}?{query}", document, APPLY_PATCH))
        return objects

    def install_crd(self, text):
        """Returns once the kinds are served."""
        for spec in (crd["spec"] for crd in self.apply(text)):
            for version in (each["name"] for each in spec["versions"] if each["served"]):
                self._await_kind(f"{spec['group']}/{version}", spec["names"]["kind"])

    def _await_kind(self, api_version, kind):
        def is_served():
            with contextlib.suppress(Refused):
                path = self.collection(api_version, kind)
                return path and self.call("GET", path)

        eventually(is_served, f"{kind} is served")

    def _put(self, kind, metadata, **fields):
        return self.apply(json.dumps({"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}))[0]

    def add_namespace(self, name=None):
        """Returns its name. Nothing here can finish deleting one, so each test takes a new one."""
        return self._put("Namespace", {"name": name or f"test-{secrets.token_hex(4)}"})["metadata"]["name"]

    def add_node(self, name, labels=None):
        return self._put("Node", {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}})

    def add_pod(self, namespace, name, account, node=None, labels=None):
        """The object alone, which goes at once when it is deleted. The service account must exist."""
        spec = {"serviceAccountName": account, "nodeName": node, "terminationGracePeriodSeconds": 0}
        spec["containers"] = [{"name": "main", "image": "none"}]
        return self._put("Pod", {"namespace": namespace, "name": name, "labels": labels or {}}, spec=spec)

    def token(self, namespace, account, pod=None):
        """One that is bound to the pod of that name fails within 10 s of the pod's deletion."""
        spec = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod}} if pod else {}
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": spec})["status"]["token"]

    def mount_account(self, folder, namespace, account, pod=None):
        """Fills `folder` as the kubelet does, links and all. Calling it again swaps in a new token atomically."""
        files = {"token": self.token(namespace, account, pod), "namespace": namespace}
        files["ca.crt"] = (self.folder / "ca.crt").read_text()
        generation = folder / f"..{secrets.token_hex(8)}"
        generation.mkdir(parents=True)
        for name, content in files.items():
            (generation / name).write_text(content)
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(f"..data/{name}")
        (folder / "..next").symlink_to(generation.name)
        (folder / "..next").replace(folder / "..data")
        return folder

    def requests(self, namespace, account):
        """The audit events of a service account. Each is written just after its reply."""
        log, user = self.folder / "audit.log", f"system:serviceaccount:{namespace}:{account}"
        events = map(json.loads, log.read_text().split("\n")[:-1] if log.exists() else [])
        return [event for event in events if event["user"]["username"] == user]

    def denied(self, namespace, account):
        """Each request that got 403, as "VERB URI". A starting server has not read its roles, so those are left out."""

        def was_starting(event):
            received = datetime.fromisoformat(event["requestReceivedTimestamp"])
            return any(began <= received <= ready for began, ready in self.starts)

        return [
            f"{event['verb']} {event['requestURI']}"
            for event in self.requests(namespace, account)
            if event.get("responseStatus", {}).get("code") == 403 and not was_starting(event)
        ]


@pytest.fixture(scope="session")
def kube_server(tmp_path_factory):
    with contextlib.closing(Kube(tmp_path_factory.mktemp("kube"))) as server:
        yield server


@pytest.fixture
def kube(kube_server):
    """The server that all tests share. The test may leave it killed."""
    kube_server.start()
    return kube_server
