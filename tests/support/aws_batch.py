"""A stand-in for AWS Batch's multi-node parallel jobs and for Parameter Store, to be called by boto3.

Each node is a real process tree with a host of the box to itself, and its own processes, which end with its
first. As in Batch: SubmitJob knows no duplicates; the main node starts first, and its end stops the rest; a
child's end changes nothing; only children are told an address; lists come in pages; calls are throttled.
"""

import json
import re
import signal
import sys
import threading
import time
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import psutil

from support.cluster import send

ACCESS_KEY = "AKIDMADEUPFORTESTS"
JOB_QUEUE = "training"
IMAGE = "example.invalid/trainer:1"
"""Holds this machine's files, with the tests' own Python first on the path. No other can be pulled."""
EXECUTION_ROLE = "arn:aws:iam::000000000000:role/execution"
_ARN = "arn:aws:batch:eu-north-1:000000000000"
_FINAL = ("SUCCEEDED", "FAILED")
_STOP_S = 30
_THROTTLE_EVERY = 9


class RefusalError(Exception):
    def __init__(self, message, code="ClientException", status=400):
        super().__init__(message)
        self.code, self.status = code, status


class _Node:
    def __init__(self, job, index, host):
        self.job, self.index, self.host = job, index, host
        self.status, self.reason, self.container = "STARTING", None, {}
        self.daemon = self.kill_at = None

    def signal(self, number):
        """Its first process."""
        with suppress(psutil.Error):
            family = psutil.Process(self.daemon.process.pid).children(recursive=True)
            send([process for process in family if process.name() == "catatonit"][:1], number)

    def described(self):
        facts = {"status": self.status, "statusReason": self.reason, "container": self.container}
        return self.job.described() | facts | {"jobId": f"{self.job.id}#{self.index}"}


class _Job:
    def __init__(self, body, definition):
        self.id, self.body, self.created_at = str(uuid.uuid4()), body, int(1000 * time.time())
        self.name, self.size = body["jobName"], definition["nodeProperties"]["numNodes"]
        self.container = definition["nodeProperties"]["nodeRangeProperties"][0]["container"]
        self.status, self.reason, self.terminated = "SUBMITTED", None, False
        self.nodes = []

    def described(self):
        known = {"jobId": self.id, "jobName": self.name, "createdAt": self.created_at}
        return known | {"status": self.status, "statusReason": self.reason}


class BatchStandIn:
    def __init__(self, box, instances=6):
        self._box = box
        self._hosts = [box.host(f"instance{number}") for number in range(instances)]
        self._unplugged = set()
        self._lock, self._closing, self._serial = threading.RLock(), threading.Event(), count(1)
        self.jobs, self.definitions, self.parameters = {}, {}, {}
        self.calls = []
        """Each that was answered, as (action, body)."""
        self.throttled = 0
        self.holding = False
        """There is no capacity."""
        self.refusal = None
        """What every call gets."""
        self.intercept = lambda action, answer: answer()
        """Stands between a call and its effect, outside the lock."""

    def __enter__(self):
        with self._box.network():
            self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.stand_in = self
        self._threads = [threading.Thread(target=work) for work in (self._server.serve_forever, self._run)]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        for thread in self._threads:
            thread.join()
        self._server.server_close()
        for node in self._nodes():
            if node.status == "RUNNING":
                node.signal(signal.SIGKILL)

    @property
    def variables(self):
        """For whoever calls it, from inside the box."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.server_port}",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": "made-up",
            "AWS_DEFAULT_REGION": "eu-north-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        }

    def node(self, job_name, index):
        return next(node for node in self._nodes() if (node.job.name, node.index) == (job_name, index))

    def lose_instance(self, job_name, index):
        """It goes without closing its connections, so only Batch can tell."""
        with self._lock:
            node = self.node(job_name, index)
            node.host.run("ip", "link", "set", "eth0", "down")
            self._unplugged.add(node.host)
            node.reason = "Host EC2 (instance i-0123456789abcdef0) terminated."
            node.signal(signal.SIGKILL)

    def leftovers(self):
        with self._lock:
            return [
                *(f"job {job.name}" for job in self.jobs.values() if job.status not in _FINAL),
                *(
                    f"node {node.job.name}#{node.index}"
                    for node in self._nodes()
                    if node.status not in _FINAL
                ),
                *(arn for arn, found in self.definitions.items() if found["status"] == "ACTIVE"),
                *self.parameters,
            ]

    def answer(self, action, body, access_key):
        with self._lock:
            if access_key != ACCESS_KEY:
                text = "The security token included in the request is invalid."
                raise RefusalError(text, "UnrecognizedClientException", 403)
            if self.refusal:
                raise self.refusal
            if next(self._serial) % _THROTTLE_EVERY == 0:
                self.throttled += 1
                if "parameter" in action:
                    raise RefusalError("Rate exceeded", "ThrottlingException")
                raise RefusalError("Too Many Requests", "TooManyRequestsException", 429)

        def take_effect():
            with self._lock:
                self.calls.append((action, body))
                return getattr(self, f"_{action}")(body)

        return self.intercept(action, take_effect)

    def _registerjobdefinition(self, body):
        name, nodes = body["jobDefinitionName"], body["nodeProperties"]
        (only,) = nodes["nodeRangeProperties"]
        needs = {need["type"]: need["value"] for need in only["container"]["resourceRequirements"]}
        _require(re.fullmatch(r"[A-Za-z0-9][\w-]{0,127}", name), "The name is not valid.")
        _require(len(json.dumps(body)) <= 24 << 10, "The job definition is too large.")
        _require(body["type"] == "multinode" and nodes["mainNode"] == 0, "Only this kind is known here.")
        _require(nodes["numNodes"] <= 1000, "The number of nodes must be at most 1000.")
        _require(only["targetNodes"] in ("0:", f"0:{nodes['numNodes'] - 1}"), "A node is in no range.")
        _require({"VCPU", "MEMORY"} <= needs.keys(), "VCPU and MEMORY are required.")
        _require(
            all(value.isdecimal() and int(value) for value in needs.values()), "A resource is not valid."
        )
        _require(
            "executionRoleArn" in only["container"] or "secrets" not in only["container"],
            "executionRoleArn is required with secrets.",
        )
        revision = 1 + sum(found["jobDefinitionName"] == name for found in self.definitions.values())
        arn = f"{_ARN}:job-definition/{name}:{revision}"
        self.definitions[arn] = body | {"jobDefinitionArn": arn, "revision": revision, "status": "ACTIVE"}
        return {"jobDefinitionName": name, "jobDefinitionArn": arn, "revision": revision}

    def _describejobdefinitions(self, body):
        wanted = {key: body[key] for key in ("jobDefinitionName", "status") if key in body}
        found = [one for one in self.definitions.values() if wanted.items() <= one.items()]
        return _page(found, "jobDefinitions", body, "nextToken")

    def _deregisterjobdefinition(self, body):
        self.definitions[body["jobDefinition"]]["status"] = "INACTIVE"
        return {}

    def _submitjob(self, body):
        definition = self.definitions.get(body["jobDefinition"], {})
        _require(body["jobQueue"] == JOB_QUEUE, f"JobQueue {body['jobQueue']} not found.")
        _require(definition.get("status") == "ACTIVE", "The job definition is not in ACTIVE status.")
        _require(body.get("timeout", {}).get("attemptDurationSeconds", 60) >= 60, "The timeout is too short.")
        job = _Job(body, definition)
        self.jobs[job.id] = job
        return {"jobId": job.id, "jobName": job.name, "jobArn": f"{_ARN}:job/{job.id}"}

    def _describejobs(self, body):
        _require(0 < len(body["jobs"]) <= 100, "From 1 to 100 jobs can be described at once.")
        known = self.jobs | {f"{node.job.id}#{node.index}": node for node in self._nodes()}
        return {"jobs": [known[name].described() for name in body["jobs"] if name in known]}

    def _listjobs(self, body):
        _require(body["jobQueue"] == JOB_QUEUE, f"Job queue {body['jobQueue']} does not exist.")
        (wanted,) = body["filters"]
        _require(wanted["name"] == "JOB_NAME", "Only this filter is known here.")
        found = [job.described() for job in reversed(self.jobs.values()) if job.name in wanted["values"]]
        return _page(found, "jobSummaryList", body, "nextToken")

    def _terminatejob(self, body):
        job = self.jobs.get(body["jobId"])
        _require(job, "There is no such job.")
        if job.status not in _FINAL:
            job.terminated, job.reason = True, body["reason"]
        return {}

    def _putparameter(self, body):
        if body["Name"] in self.parameters and not body.get("Overwrite"):
            raise RefusalError("The parameter already exists.", "ParameterAlreadyExists")
        self.parameters[body["Name"]] = body["Value"]
        return {"Version": 1}

    def _getparametersbypath(self, body):
        found = [{"Name": name} for name in self.parameters if name.rpartition("/")[0] == body["Path"]]
        return _page(found, "Parameters", body, "NextToken")

    def _deleteparameters(self, body):
        return {"DeletedParameters": [name for name in body["Names"] if self.parameters.pop(name, None)]}

    def _nodes(self):
        return [node for job in list(self.jobs.values()) for node in job.nodes]

    def _run(self):
        while not self._closing.wait(0.1):
            with self._lock:
                for job in self.jobs.values():
                    self._advance(job)

    def _advance(self, job):
        if job.status in ("SUBMITTED", "RUNNABLE"):
            busy = {node.host for node in self._nodes() if node.status not in _FINAL}
            free = [host for host in self._hosts if host not in busy]
            if job.terminated:
                job.status = "FAILED"
            elif job.status == "SUBMITTED" or self.holding or len(free) < job.size:
                job.status = "RUNNABLE"
            else:
                job.status, job.nodes = "STARTING", [_Node(job, n, free[n]) for n in range(job.size)]
            return
        for node in job.nodes[:1] + job.nodes[:0:-1]:
            over = job.terminated or job.status in _FINAL
            if node.status == "STARTING" and over:
                node.status = "FAILED"
            elif node.status == "STARTING" and (node.index == 0 or job.status == "RUNNING"):
                self._start(node)
            elif node.status == "RUNNING":
                self._tend(node, over)
        if job.nodes and job.status not in _FINAL:
            main = job.nodes[0]
            job.status, job.reason = main.status, job.reason or main.reason

    def _tend(self, node, over):
        if (code := node.daemon.process.poll()) is not None:
            node.status = "FAILED" if code or node.kill_at else "SUCCEEDED"
            node.reason = node.reason or "Essential container in task exited"
            node.container = {"exitCode": code if code >= 0 else 128 - code}
        elif over and node.kill_at is None:
            node.kill_at = time.monotonic() + _STOP_S
            node.signal(signal.SIGTERM)
        elif over and time.monotonic() > node.kill_at:
            node.signal(signal.SIGKILL)

    def _start(self, node):
        job, container = node.job, node.job.container
        secrets = {one["name"]: self.parameters.get(one["valueFrom"]) for one in container.get("secrets", [])}
        if container["image"] != IMAGE or None in secrets.values():
            pulled = container["image"] == IMAGE
            why = "ResourceInitializationError: no such secret" if pulled else "CannotPullContainerError"
            node.status, node.reason, node.container = "FAILED", "Task failed to start", {"reason": why}
            return
        if node.host in self._unplugged:
            self._unplugged.remove(node.host)
            node.host.run("ip", "link", "set", "eth0", "up")
        name = f"{job.id}-{node.index}"
        (home := self._box.folder / name).mkdir()
        env = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "HOME": str(home), "TMPDIR": str(home)}
        overrides = job.body.get("nodeOverrides", {}).get("nodePropertyOverrides", [])
        for source in (container, *(override["containerOverrides"] for override in overrides)):
            env |= {pair["name"]: pair["value"] for pair in source.get("environment", [])}
        env |= secrets | {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_BATCH_JOB_ID": f"{job.id}#{node.index}",
            "AWS_BATCH_JOB_ATTEMPT": "1",
            "AWS_BATCH_JOB_NUM_NODES": str(job.size),
            "AWS_BATCH_JOB_NODE_INDEX": str(node.index),
            "AWS_BATCH_JOB_MAIN_NODE_INDEX": "0",
        }
        if node.index:
            env["AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"] = job.nodes[0].host.address
        isolated = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", f"--wd={home}", "catatonit"]
        node.daemon = node.host.start(name, *isolated, "--", *container["command"], env=env)
        node.status = "RUNNING"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        target = self.headers.get("X-Amz-Target")
        action = (target.rpartition(".")[2] if target else self.path.removeprefix("/v1/")).lower()
        access_key = re.search(r"Credential=([^/]*)", self.headers.get("Authorization", "Credential="))[1]
        try:
            status, code, reply = 200, None, self.server.stand_in.answer(action, body, access_key)
        except RefusalError as refusal:
            status, code = refusal.status, refusal.code
            reply = {"message": str(refusal), "__type": code}
        data = json.dumps(reply).encode()
        with suppress(OSError):  # Its caller may have been killed.
            self.send_response(status)
            if code:
                self.send_header("x-amzn-ErrorType", code)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def _require(condition, message):
    if not condition:
        raise RefusalError(message)


def _page(items, field, body, token):
    """Of one item, as a page may be shorter than the caller would like."""
    at = int(body.get(token, 0))
    return {field: items[at : at + 1]} | ({token: str(at + 1)} if at + 1 < len(items) else {})
