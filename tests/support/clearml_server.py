"""A stand-in for ClearML's API and file servers, for the real SDK and the real `clearml-agent`.

It keeps the rules that gangrun leans on: which changes of status are allowed, what aborting does, that hidden
tasks are left out of searches, and that a scalar sent twice is stored once while a console line is not.
"""

import base64
import copy
import json
import re
import threading
import time
import uuid
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ACCESS_KEY, SECRET_KEY = "access", "secret"
_PAGE = 500
_NEXT = {
    "created": "queued in_progress",
    "queued": "created in_progress stopped",
    "in_progress": "stopped failed created completed",
    "stopped": "created failed queued in_progress published completed",
    "failed": "created stopped published queued",
    "completed": "published in_progress created",
    "published": "",
}
_EDITABLE = "name tags system_tags type comment parent project models container execution hyperparams"
_EDITABLE = [*_EDITABLE.split(), "configuration", "script", "runtime"]
_NO_ITERATIONS = (":monitor:machine", ":monitor:gpu")


class Refusal(Exception):
    def __init__(self, message, subcode=12, code=400):
        super().__init__(message)
        self.code, self.subcode = code, subcode


def _now():
    return datetime.now(UTC).isoformat()


def _token():
    claims = {"exp": int(time.time()) + 86400, "api_version": "2.31", "server_version": "2.3.0"}
    parts = ({"alg": "HS256", "typ": "JWT"}, claims | {"tenant": "company", "identity": {"user": "user"}}, "")
    return ".".join(
        base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts
    )


def _listed(value):
    return value if isinstance(value, list) else [value]


def _search(documents, query, hides=False):
    def matches(document):
        tags = document.get("system_tags") or []
        if hides and "hidden" in tags and not (query.get("search_hidden") or query.get("id")):
            return False
        for field in ("id", "status", "project", "task", "uri", "parent"):
            if query.get(field) and document.get(field) not in _listed(query[field]):
                return False
        wanted = {tag for tag in query.get("system_tags") or [] if not tag.startswith("-")}
        if wanted and not wanted & set(tags):
            return False
        return not query.get("name") or re.search(query["name"], document["name"], re.IGNORECASE)

    found = [document for document in documents.values() if matches(document)]
    for field in reversed(query.get("order_by") or []):
        found.sort(key=lambda document: document.get(field.lstrip("-")) or "", reverse=field[0] == "-")
    size = min(query.get("page_size") or _PAGE, _PAGE)
    found = found[(query.get("page") or 0) * size :][:size]
    if only := {field.partition(".")[0] for field in query.get("only_fields") or []}:
        return [{key: document[key] for key in {"id", *only} if key in document} for document in found]
    return found


class Api:
    """A method for each endpoint: `tasks_create` answers `tasks.create`."""

    def __init__(self):
        self.projects, self.tasks, self.queues, self.models, self.workers = {}, {}, {}, {}, {}
        self.created = []
        """Every task there has been, the deleted ones too."""
        self.held = False
        """While true, workers are handed no tasks."""
        self.console = defaultdict(list)
        self.points = defaultdict(dict)

    @staticmethod
    def _add(documents, fields):
        document = {**fields, "id": uuid.uuid4().hex, "created": _now(), "user": "user", "company": "company"}
        documents[document["id"]] = document
        return document

    @staticmethod
    def _find(documents, key, kind, subcode):
        if key not in documents:
            raise Refusal(f"Invalid {kind} id: id={key}", subcode)
        return documents[key]

    def _task(self, body):
        return self._find(self.tasks, body.get("task"), "task", 101)

    def _change_status(self, task, status, body):
        if not body.get("force") and status != task["status"] and status not in _NEXT[task["status"]].split():
            raise Refusal(f"Invalid task status: current_status={task['status']}, new_status={status}", 110)
        fields = {key: body.get(key) or "" for key in ("status_reason", "status_message")}
        task.update(fields, status=status, status_changed=_now(), last_update=_now())
        return {"updated": 1, "fields": {"status": status}}

    def _unqueue(self, task):
        for queue in self.queues.values():
            queue["entries"] = [entry for entry in queue["entries"] if entry["task"] != task["id"]]

    def auth_login(self, body):
        return {"token": _token()}

    def projects_create(self, body):
        if any(project["name"] == body["name"] for project in self.projects.values()):
            raise Refusal("Value combination already exists", 301)
        return {"id": self._add(self.projects, body)["id"]}

    def projects_get_all(self, body):
        return {"projects": _search(self.projects, body)}

    def projects_get_by_id(self, body):
        return {"project": self._find(self.projects, body["project"], "project", 401)}

    def tasks_create(self, body):
        if len(body.get("name") or "") < 3:
            raise Refusal("Validation error (String value is too short: ['name'])")
        if body.get("project"):
            self.projects_get_by_id(body)
        task = {
            **{key: [] for key in ("tags", "system_tags")},
            **{key: {} for key in ("hyperparams", "configuration", "runtime", "container", "output")},
            "execution": {"artifacts": [], "model_labels": {}, "model_desc": {}},
            "models": {"input": [], "output": []},
            "script": {"binary": "python"},
            "last_iteration": 0,
            "comment": "",
            "status": "created",
        }
        task = self._add(self.tasks, task)
        self.created.append(task)
        self._change_status(task, "created", {})
        self.tasks_edit({**body, "task": task["id"]})
        return {"id": task["id"]}

    def tasks_clone(self, body):
        source = self._task(body)
        fields = {key: source[key] for key in _EDITABLE if key in source and key not in ("runtime", "models")}
        fields["system_tags"] = [
            tag for tag in source["system_tags"] if tag not in ("development", "archived")
        ]
        fields |= {"execution": {}, "parent": source.get("parent") or source["id"]}
        fields |= {"output_dest": source["output"].get("destination")}
        fields |= {key.removeprefix("new_task_"): value for key, value in body.items() if value}
        return self.tasks_create(copy.deepcopy(fields))

    def tasks_edit(self, body):
        task = self._task(body)
        if task["status"] != "created" and not body.get("force"):
            raise Refusal(f"Invalid task status: expected=created, status={task['status']}", 110)
        for key in _EDITABLE:
            if body.get(key) is not None:
                task[key] = task[key] | body[key] if key in ("script", "execution", "models") else body[key]
        if body.get("output_dest") is not None:
            task["output"]["destination"] = body["output_dest"]
        return {"updated": 1, "fields": {}}

    def tasks_set_requirements(self, body):
        self._task(body)["script"]["requirements"] = body["requirements"]
        return {"updated": 1}

    def tasks_edit_configuration(self, body):
        self._running(body)["configuration"] |= {item["name"]: item for item in body["configuration"]}
        return {"updated": 1}

    def tasks_get_configurations(self, body):
        items = self._task({"task": body["tasks"][0]})["configuration"].values()
        wanted = [item for item in items if not body.get("names") or item["name"] in body["names"]]
        return {"configurations": [{"task": body["tasks"][0], "configuration": wanted}]}

    def tasks_add_or_update_artifacts(self, body):
        execution = self._running(body)["execution"]
        artifacts = {artifact["key"]: artifact for artifact in execution["artifacts"] + body["artifacts"]}
        execution["artifacts"] = list(artifacts.values())
        return {"updated": 1}

    def tasks_add_or_update_model(self, body):
        models = self._running(body)["models"]
        others = [item for item in models[body["type"]] if item["name"] != body["name"]]
        models[body["type"]] = [*others, {"name": body["name"], "model": body["model"]}]
        return {"updated": 1}

    def _running(self, body):
        task = self._task(body)
        if task["status"] not in ("created", "queued", "in_progress"):
            raise Refusal(f"Invalid task status: expected=created, status={task['status']}", 110)
        return task

    def tasks_get_by_id(self, body):
        return {"task": self._task(body)}

    def tasks_get_all(self, body):
        return {"tasks": _search(self.tasks, body, hides=True)}

    def tasks_ping(self, body):
        self._task(body)["last_update"] = _now()
        return {}

    def tasks_started(self, body):
        reply = self._change_status(task := self._task(body), "in_progress", body)
        task.setdefault("started", _now())
        return reply | {"started": 1}

    def tasks_stopped(self, body):
        return self._change_status(self._task(body), "stopped", body)

    def tasks_failed(self, body):
        return self._change_status(self._task(body), "failed", body)

    def tasks_completed(self, body):
        return self._change_status(self._task(body), "completed", body)

    def tasks_stop(self, body):
        """The Abort button. A worker is left to stop its own task."""
        task = self._task(body)
        if task["status"] == "queued" or "development" in task["system_tags"] or not task.get("last_worker"):
            self._unqueue(task)
            return self._change_status(task, "stopped", body | {"status_message": "Stopped by user"})
        return self._change_status(task, task["status"], body | {"status_message": "stopping"})

    def tasks_enqueue(self, body):
        task, queue = self._task(body), self.queues_get_by_id(body)["queue"]
        before = task["status"]
        if any(entry["task"] == task["id"] for entry in queue["entries"]):
            raise Refusal("Task is already queued", 703)
        reply = self._change_status(task, "queued", body)
        task["system_tags"] = [tag for tag in task["system_tags"] if tag != "development"]
        task["enqueue_status"], task["execution"]["queue"] = before, queue["id"]
        queue["entries"].append({"task": task["id"], "added": _now()})
        return reply | {"queued": 1}

    def tasks_enqueue_many(self, body):
        succeeded, failed = [], []
        for task in body["ids"]:
            try:
                succeeded.append(self.tasks_enqueue(body | {"task": task}) | {"id": task})
            except Refusal as refusal:
                failed.append({"id": task, "error": {"codes": [400, refusal.subcode], "msg": str(refusal)}})
        return {"succeeded": succeeded, "failed": failed}

    def tasks_dequeue(self, body):
        self._unqueue(task := self._task(body))
        if task["status"] not in ("queued", "in_progress"):
            return {"dequeued": 1, "updated": 0}
        status = body.get("new_status") or task.pop("enqueue_status", "created")
        return self._change_status(task, status, body | {"force": True}) | {"dequeued": 1}

    def tasks_delete(self, body):
        task = self._task(body)
        if task["status"] != "created" and not body.get("force"):
            raise Refusal("Task cannot be deleted: due to status, use force=True", 114)
        self._unqueue(self.tasks.pop(task["id"]))
        return {"deleted": True}

    def queues_create(self, body):
        return {"id": self._add(self.queues, {"tags": [], "system_tags": [], **body, "entries": []})["id"]}

    def queues_get_by_id(self, body):
        return {"queue": self._find(self.queues, body.get("queue"), "queue", 701)}

    def queues_get_all(self, body):
        return {"queues": _search(self.queues, body)}

    def queues_get_next_task(self, body):
        entries = self.queues_get_by_id(body)["queue"]["entries"]
        return {"entry": entries.pop(0)} if entries and not self.held else {}

    def workers_register(self, body):
        queues = [{"id": queue, "name": self.queues[queue]["name"]} for queue in body.get("queues") or []]
        self.workers[body["worker"]] = {"id": body["worker"], "queues": queues}
        return {}

    def workers_unregister(self, body):
        self.workers.pop(body["worker"], None)
        return {}

    def workers_status_report(self, body):
        if body.get("task") in self.tasks:
            self._task(body).update(last_worker=body["worker"], last_update=_now())
        return {}

    def workers_get_all(self, body):
        return {"workers": list(self.workers.values())}

    def models_create(self, body):
        return {"id": self._add(self.models, {"ready": False, "tags": [], "labels": {}, **body})["id"]}

    def models_get_by_id(self, body):
        return {"model": self._find(self.models, body["model"], "model", 201)}

    def models_get_all(self, body):
        return {"models": _search(self.models, body)}

    def models_edit(self, body):
        model = self.models_get_by_id(body)["model"]
        model |= {key: value for key, value in body.items() if value is not None and key != "model"}
        return {"updated": 1, "fields": {}}

    models_update = models_edit

    def events_add_batch(self, events):
        valid = [event for event in events if self.tasks.get(event["task"], {}).get("status") in _WRITABLE]
        if not valid:
            raise Refusal("Events not added: Invalid task id", 1001)
        for event in valid:
            task = self.tasks[event["task"]]
            task["last_update"] = _now()
            if event["type"] == "log":
                self.console[task["id"]].append(event)
            elif event["type"] == "training_stats_scalar":
                self.points[task["id"]][event["metric"], event["variant"], event["iter"]] = event["value"]
                if event["metric"] not in _NO_ITERATIONS:
                    task["last_iteration"] = max(task["last_iteration"], event["iter"])
        return {"added": len(valid), "errors": len(events) - len(valid), "errors_info": {}}

    def events_get_task_log(self, body):
        """Oldest first. A page does not end between events of one millisecond."""
        if body.get("navigate_earlier", True):
            raise Refusal("The stand-in only reads forwards")
        events = sorted(self.console[self._task(body)["id"]], key=lambda event: event["timestamp"])
        events = [event for event in events if event["timestamp"] > body.get("from_timestamp", 0)]
        page = events[: body.get("batch_size", _PAGE)]
        return {"events": [event for event in events if event["timestamp"] <= page[-1]["timestamp"]]}


_WRITABLE = set(_NEXT) - {"published"}


def _refuse_constant(word):
    raise Refusal(f"{word} is not JSON")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def _serve(self):
        data = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        path, clearml = unquote(urlsplit(self.path).path), self.server.clearml
        if clearml.down:
            self.close_connection = True
        elif not re.fullmatch(r"(/v[\d.]+)?/\w+\.\w+", path):
            self._serve_file(path, data, clearml.files)
        else:
            self._serve_api(path.rpartition("/")[2], data, clearml)

    do_GET = do_POST = do_PUT = do_HEAD = do_DELETE = _serve

    def _serve_api(self, endpoint, data, clearml):
        meta = {"id": "call", "trx": "call", "result_code": 200, "result_subcode": 0, "result_msg": "OK"}
        meta |= {"endpoint": {"name": endpoint, "requested_version": "2.31", "actual_version": "1.0"}}
        with clearml.lock:
            try:
                clearml.admit(endpoint, self.headers.get("Authorization", ""))
                bodies = [json.loads(line, parse_constant=_refuse_constant) for line in data.splitlines()]
                answer = getattr(clearml.api, endpoint.replace(".", "_"))
                reply = answer(bodies if endpoint.endswith("_batch") else bodies[0] if bodies else {})
            except Refusal as refusal:
                meta |= {"result_code": refusal.code, "result_subcode": refusal.subcode}
                reply, meta["result_msg"] = {}, str(refusal)
            text = json.dumps({"meta": meta | {"error_stack": ""}, "data": reply})
            after = clearml.after.pop(endpoint, None) if meta["result_code"] == 200 else None
        if after:
            after()
            self.close_connection = True
        else:
            self._answer(meta["result_code"], text.encode())

    def _serve_file(self, path, data, files):
        if self.command == "POST":
            form = BytesParser().parsebytes(
                f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + data
            )
            names = ["/" + part.get_filename().lstrip("/") for part in form.get_payload()]
            files |= {
                n: part.get_payload(decode=True) for n, part in zip(names, form.get_payload(), strict=True)
            }
            self._answer(200, json.dumps(names).encode())
        else:
            self._answer(200 if path in files else 404, files.get(path, b""))

    def _answer(self, status, data):
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)


class ClearmlServer:
    """It runs in the test's own process, and listens in a box."""

    def __init__(self, box):
        self.api, self.files, self.lock = Api(), {}, threading.RLock()
        self.calls = Counter()
        self.down = False
        self.secret_key = SECRET_KEY
        self.throttle = set()
        """Endpoints that answer every other call with 429."""
        self.throttled = 0
        self.after = {}
        """By endpoint: runs after the next call has taken effect, whose reply is then lost."""
        with box.network():
            self._http = ThreadingHTTPServer((box.address, 0), _Handler, bind_and_activate=False)
        self._http.request_queue_size, self._http.clearml = 128, self
        self._http.socket.bind((box.address, 0))  # Its own binding would look the address up.
        self._http.server_activate()
        self.url = "http://{}:{}".format(*self._http.socket.getsockname())
        self.env = {
            "CLEARML_API_HOST": self.url,
            "CLEARML_WEB_HOST": f"{self.url}/web",
            "CLEARML_FILES_HOST": self.url,
            "CLEARML_API_ACCESS_KEY": ACCESS_KEY,
            "CLEARML_API_SECRET_KEY": SECRET_KEY,
        }

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def admit(self, endpoint, authorization):
        self.calls[endpoint] += 1
        if endpoint in self.throttle and self.calls[endpoint] % 2:
            self.throttled += 1
            raise Refusal("Too many requests", 0, 429)
        keys = base64.b64encode(f"{ACCESS_KEY}:{self.secret_key}".encode()).decode()
        if authorization != f"Basic {keys}" and not authorization.startswith("Bearer ey"):
            raise Refusal(
                "Unauthorized (invalid credentials) (failed to locate provided credentials)", 22, 401
            )
        if not hasattr(self.api, endpoint.replace(".", "_")):
            raise Refusal(f"Invalid request path {endpoint}", 0, 404)

    def call(self, endpoint, **body):
        """As a user of the web pages would."""
        with self.lock:
            return copy.deepcopy(getattr(self.api, endpoint.replace(".", "_"))(body))

    def task(self, task):
        return self.call("tasks.get_by_id", task=task)["task"]

    def tasks(self, hidden=False):
        return self.call("tasks.get_all", search_hidden=hidden)["tasks"]

    def console(self, task):
        events = self.call("events.get_task_log", task=task, navigate_earlier=False, batch_size=10**9)[
            "events"
        ]
        return [line for event in events for line in event["msg"].split("\n")]

    def scalars(self, task):
        """By title, series and iteration."""
        found = defaultdict(lambda: defaultdict(dict))
        with self.lock:
            for (title, series, iteration), value in self.api.points[task].items():
                found[title][series][iteration] = value
        return found

    @contextmanager
    def outage(self):
        self.down = True
        try:
            yield
        finally:
            self.down = False
