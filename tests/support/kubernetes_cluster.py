"""A real Kubernetes of one node, in a box: API server, controllers, scheduler, kubelet and containerd."""

import json
import os
import secrets
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import urllib3

from support import images
from support.waiting import need, until

PROGRAMS = Path(os.environ.get("KUBERNETES_PROGRAMS") or Path(sys.prefix, "kubernetes/bin"))
_PAUSE = "localhost/pause:1"
_STATE = "/var/lib/kube"
# A kubelet insists on these, and would set them for the whole real machine. It is shown copies.
_KERNEL_SETTINGS = {"vm/overcommit_memory": 1, "kernel/panic": 10, "kernel/panic_on_oops": 1}


class Kubernetes:
    def __init__(self, box):
        need(
            (PROGRAMS / "kubelet").exists() and shutil.which("containerd"),
            f"containerd, and Kubernetes in {PROGRAMS}: run .ci/install-kubernetes",
        )
        self.box, self.folder, self.url = box, box.folder, f"https://{box.address}:6443"
        self.certificate, self._key = self.folder / "api.crt", self.folder / "api.key"
        self.audit_log = self.folder / "audit.jsonl"
        self._daemons = {}
        self._pool = urllib3.PoolManager(ca_certs=self.certificate, timeout=60, retries=False)
        self._token = secrets.token_hex()
        self.admin = self.write_config("admin", self._token)

    def start(self):
        self._start_control_plane()
        self._start_node()
        accounts = "/api/v1/namespaces/default/serviceaccounts"
        self._wait(lambda: self.get(accounts)["items"], "kube-controller-manager")
        self._wait(self._node_is_ready, "kubelet")
        return self

    def write_config(self, name, token, namespace="default"):
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        context = {"cluster": "box", "user": name, "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "box", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "box", "context": context}],
            "current-context": "box",
        }
        return self._write(f"{name}.kubeconfig", config)

    def kubectl(self, *words, **keywords):
        options = ("--kubeconfig", self.admin, "--cache-dir", f"{_STATE}/cache")
        return self.box.run(PROGRAMS / "kubectl", *options, *words, **keywords)

    def call(self, method, path, body=None):
        """As the administrator. Much cheaper than kubectl."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        with self.box.network():
            response = self._pool.request(
                method, self.url + path, body=None if body is None else json.dumps(body), headers=headers
            )
        text = response.data.decode()
        assert response.status < 300, text
        return json.loads(text) if text.startswith("{") else text

    def get(self, path):
        return self.call("GET", path)

    def define(self, version, kind):
        """A kind of object with any fields, and no controller."""
        (group, name), plural = version.split("/"), f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        versions = [{"name": name, "served": True, "storage": True, "schema": schema}]
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec | {"versions": versions}}
        self.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        self._wait(lambda: self.get(f"/apis/{version}/{plural}"), "kube-apiserver")

    def load_image(self, name):
        """From the box's Podman."""
        self.box.run("sh", "-ec", 'podman save --quiet "$0" | ctr --namespace k8s.io images import -', name)

    def _start_control_plane(self):
        box, address = self.box, self.box.address
        box.run(
            *("openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048"),
            *("-subj", "/CN=box", "-addext", f"subjectAltName=IP:{address}"),
            *("-keyout", self._key, "-out", self.certificate),
        )
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        jobs = {"level": "Metadata", "verbs": ["create"], "resources": [{"group": "batch"}]}
        audit = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"]}
        self._start("etcd", data_dir=f"{_STATE}/etcd", unsafe_no_fsync="true")
        self._start(
            "kube-apiserver",
            etcd_servers="http://127.0.0.1:2379",
            bind_address=address,
            advertise_address=address,
            tls_cert_file=self.certificate,
            tls_private_key_file=self._key,
            token_auth_file=self.folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer=self.url,
            service_account_key_file=self._key,
            service_account_signing_key_file=self._key,
            service_cluster_ip_range="10.96.0.0/24",
            kubelet_preferred_address_types="InternalIP",
            audit_policy_file=self._write("audit-policy.json", audit | {"rules": [jobs]}),
            audit_log_path=self.audit_log,
        )
        self._start_containerd()
        self._wait(lambda: self.get("/readyz"), "kube-apiserver")
        alone = {"kubeconfig": self.admin, "leader_elect": "false", "secure_port": 0}
        controllers = "job,garbagecollector,namespace,serviceaccount,root-ca-cert-publisher,resourcequota"
        self._start(
            "kube-controller-manager",
            **alone,
            controllers=f"{controllers},nodelifecycle,podgc,ttl-after-finished,deployment,replicaset",
            root_ca_file=self.certificate,
            flex_volume_plugin_dir=f"{_STATE}/flex",
        )
        self._start("kube-scheduler", **alone)

    def _start_containerd(self):
        addresses = {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
        bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "ipam": addresses}
        self._write("cni/pods.conflist", {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]})
        cri = 'plugins."io.containerd.grpc.v1.cri"'
        (self.folder / "containerd.toml").write_text(
            f'version = 2\nplugins."io.containerd.internal.v1.opt".path = "{_STATE}/opt"\n'
            f'{cri}.sandbox_image = "{_PAUSE}"\n{cri}.restrict_oom_score_adj = true\n'
            f'{cri}.cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{self.folder}/cni" }}\n'
        )
        config = self.folder / "containerd.toml"
        self._daemons["containerd"] = self.box.start("containerd", "containerd", "--config", config)
        root = images.write_root(self.folder / "pause.tar")
        images.import_image(self.box, root, _PAUSE, 'ENTRYPOINT ["/tools/sleep","inf"]')
        self._wait(self.box.path("/run/containerd/containerd.sock").exists, "containerd")
        self.load_image(_PAUSE)

    def _start_node(self):
        for setting, value in _KERNEL_SETTINGS.items():
            copy = self.folder / setting.replace("/", ".")
            copy.write_text(f"{value}\n")
            self.box.run("mount", "--bind", copy, f"/proc/sys/{setting}")
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": self.box.address,
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "protectKernelDefaults": True,
            "oomScoreAdj": 0,
            "failSwapOn": False,
            "failCgroupV1": False,
            "resolvConf": "",
            "volumePluginDir": f"{_STATE}/flex",
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "50Mi"},
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
        }
        settings = self._write("kubelet.json", config)
        self._start("kubelet", config=settings, kubeconfig=self.admin, node_ip=self.box.address)

    def _node_is_ready(self):
        node = self.get("/api/v1/nodes/box")
        conditions = {condition["type"]: condition["status"] for condition in node["status"]["conditions"]}
        return conditions.get("Ready") == "True" and not node["spec"].get("taints")

    def _start(self, program, **flags):
        words = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        self._daemons[program] = self.box.start(program, PROGRAMS / program, *words)

    def _wait(self, condition, name):
        def holds():
            for daemon in self._daemons.values():
                assert daemon.process.poll() is None, daemon.log[-3000:]
            with suppress(urllib3.exceptions.HTTPError, AssertionError, KeyError):
                return condition()
            time.sleep(0.3)
            return None

        until(holds, lambda: f"{name}:\n{self._daemons[name].log[-3000:]}")

    def _write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content))
        return path
