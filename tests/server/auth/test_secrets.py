"""A secret reaches the job, and nothing else."""

import json
import os
import re
from contextlib import suppress
from urllib.parse import urlsplit

import psutil
import pytest
from server.auth.callers import Person, ask, bearer
from server.auth.private_code import private_code
from support.cluster import Cluster, job_processes
from support.files import files_with
from support.s3 import moto_s3
from support.waiting import until

import gangrun
from gangrun.client.options.job_options import parse_options
from gangrun.model import agent_protocol
from gangrun.model.errors import DeniedError, InvalidError
from gangrun.server.api.app import make_app
from gangrun.supervisor.secret_redaction import Redactor

VALUE, NEWER = "hf_first0value9", "hf_second1value8"
TELL = """
    import os, sys
    value = os.environ["HF_TOKEN"]
    print("backwards", value[::-1])
    print("plain", value)
    raise KeyError(value)
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("secrets")) as running:
        no_credentials = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
        running.add_node("n1", env=no_credentials | {"no_proxy": "127.0.0.1"})
        yield running


def command_lines(lab):
    lines = []
    for process in job_processes(lab.root):
        with suppress(psutil.NoSuchProcess):
            lines.append(" ".join(process.cmdline()))
    return lines


def replies_about(lab, job):
    """Of every route that answers a plain GET, and an administrator's at that."""
    for route in make_app(None).routes:
        path = route.path_format.replace("{job_id}", job)
        if (
            route.scope_type == "http"
            and "GET" in route.methods
            and not re.search(r"\{|events|openapi", path)
        ):
            yield ask(urlsplit(lab.url), "GET", path, bearer(lab.token))[1].decode()


@pytest.mark.slow
@pytest.mark.xdist_group("secrets")
def test_ranks_get_it_in_a_run_a_rerun_and_a_resume_and_no_reply_log_or_file_shows_it(lab, monkeypatch):
    script, setup = lab.write("tell.py", TELL), "echo setting up with $HF_TOKEN"
    words = ("--secret", "HF_TOKEN", "--retries", 0, "--setup", setup, script)
    ran = lab.gang("run", *words, env={"HF_TOKEN": VALUE}, check=False)
    job = lab.get("/v1/jobs", limit=1)[0]["id"]
    assert lab.texts(job)[:2] == [f"backwards {VALUE[::-1]}", "plain ***"]
    assert "setting up with ***" in ran.stdout and "KeyError: '***'" in lab.job(job)["cause"]["message"]
    assert re.search(r"Secrets +HF_TOKEN", shown := lab.gang("show", job).stdout)
    dry = lab.gang("run", "--dry-run", "--secret", "MINE", script, env={"MINE": VALUE}).stdout
    assert "MINE=(hidden)" in dry

    again = lab.gang("rerun", "-d", job).stdout.strip()
    lab.wait_for_end(again, "failed")
    lab.gang("resume", again, "--secret", "HF_TOKEN", env={"HF_TOKEN": NEWER})
    lab.wait_for_end(again, "failed")
    told = [text.split()[1][::-1] for text in lab.texts(again) if text.startswith("backwards")]
    assert told == [VALUE, NEWER]

    monkeypatch.chdir(lab.project)
    monkeypatch.setenv("HF_TOKEN", NEWER)
    from_python = gangrun.Client(lab.url, lab.token).run([script], secret="HF_TOKEN", retries=0)
    from_python.wait()
    assert f"backwards {NEWER[::-1]}" in from_python.logs()

    replies = [reply for one in (job, again, from_python.id) for reply in replies_about(lab, one)]
    assert any("plain ***" in reply for reply in replies)
    for value in (VALUE, NEWER):
        assert [text for text in (ran.stdout, ran.stderr, shown, dry, *replies) if value in text] == []
        assert files_with(lab.root, value) == []


@pytest.mark.slow
@pytest.mark.xdist_group("secrets")
def test_the_build_reaches_private_git_and_a_private_index_with_no_password_in_a_process_list(lab, tmp_path):
    seen, project = [], lab.root / "private-code"
    project.mkdir()
    with private_code(tmp_path, VALUE, lambda: seen.extend(command_lines(lab))) as host:
        (project / "requirements.txt").write_text(f"from_index\nfrom_git @ git+http://{host}/lab.git\n")
        secrets = {
            "UV_DEFAULT_INDEX": f"http://ada:{VALUE}@{host}/simple",
            "GIT_CREDENTIALS": f"http://ada:{VALUE}@{host}",
        }
        options = ["--secret", ",".join(secrets), "-e", "UV_NO_CONFIG=1", "-e", "PIP_FIND_LINKS="]
        options += ["-e", f"UV_CACHE_DIR={lab.root / 'uv'}"]
        command = ("python", "-c", "import from_git, from_index")
        ran = lab.gang("run", *options, *command, env=secrets, cwd=project)
    assert any("git-remote-http" in line for line in seen) and any("pip install" in line for line in seen)
    assert [text for text in (ran.stdout, ran.stderr, *seen) if VALUE in text] == []
    assert files_with(lab.root, VALUE) == []


@pytest.mark.slow
@pytest.mark.xdist_group("secrets")
def test_checkpoints_go_to_s3_with_the_jobs_secrets_even_after_the_agent_restarts(lab):
    import boto3

    # The agent would run this program itself, outside any account or container of the job's.
    config, ran = lab.root / "aws-config", lab.root / "credential-process-ran"
    config.write_text(f"[default]\ncredential_process = touch {ran}\n")
    with moto_s3() as variables:
        url, keys = (
            variables["AWS_ENDPOINT_URL"],
            {"AWS_ACCESS_KEY_ID": VALUE, "AWS_SECRET_ACCESS_KEY": NEWER},
        )
        store = (
            "--checkpoint-store",
            "s3://bucket/with-secrets",
            "--keep-checkpoints",
            1,
            "-e",
            f"AWS_ENDPOINT_URL={url}",
        )
        refused = lab.gang("run", *store, "-e", f"AWS_CONFIG_FILE={config}", "true", check=False)
        assert "no credentials" in refused.stderr and not ran.exists()

        job = lab.start_counting(*store, "--secret", ",".join(keys), save_every=25, env=keys)
        assert files_with(lab.root, NEWER) == []
        lab.nodes["n1"].kill()
        lab.nodes["n1"].start()
        lab.wait_for_node("n1")
        steps = {saved["step"] for saved in lab.job(job)["checkpoints"]}
        lab.wait_for_job(
            job, lambda view: any(c["step"] > max(steps, default=0) + 50 for c in view["checkpoints"])
        )
        assert len(lab.finish(job)["attempts"]) == 1
        s3 = boto3.client(
            "s3", "us-east-1", endpoint_url=url, aws_access_key_id="a", aws_secret_access_key="b"
        )

        def folders():
            listed = s3.list_objects_v2(Bucket="bucket", Prefix="with-secrets/")["Contents"]
            return {found["Key"].split("/")[2] for found in listed}

        until(lambda: len(folders()) == 1, "old checkpoints to go")
    assert "Warning" not in lab.gang("logs", job).stdout


@pytest.mark.slow
def test_the_server_keeps_secrets_apart_from_what_it_shows_and_from_other_users(server):
    ada, agent, secrets = Person(server, "ada"), server.agent(), {"HF_TOKEN": VALUE}
    for refusal, spec in (
        ("holds a secret's value", {"command": ["train", f"--token={VALUE}"]}),
        ("The variable URL holds", {"env": {"URL": f"https://{VALUE}@host"}}),
        ("too few to hide", {"secrets": {"PIN": "123"}}),
        ("not that of a variable", {"secrets": {f"A={VALUE}": VALUE}}),
    ):
        with pytest.raises(InvalidError, match=refusal) as refused:
            ada.submit(**{"secrets": secrets, **spec})
        assert VALUE not in str(refused.value)

    own = {"HOME": "/home/ada", "HF_TOKEN": VALUE, "COPY": f"Bearer {VALUE}"}
    job = ada.submit(queue=agent.name, secrets=secrets, base_env=own)
    given = agent.expect(agent_protocol.Prepare).spec
    assert (given.base_env, given.secrets) == ({"HOME": "/home/ada"}, {**secrets, "COPY": own["COPY"]})
    assert files_with(server.data, VALUE) == []

    with pytest.raises(DeniedError, match=f"The secrets of job {job} are ada's"):
        server.post(f"/jobs/{job}/rerun", {"user": "root"})
    changes = {"secrets": {"HF_TOKEN": NEWER}, "env": {"COPY": "plain"}}
    again = server.post(f"/jobs/{job}/rerun", {"user": "root", "changes": changes})["id"]
    assert list(server.job(again).spec.secrets) == ["HF_TOKEN"]


def test_a_secret_is_given_by_name_and_a_value_in_its_place_is_not_repeated():
    environ = {"A": "first", "B": "second", "EMPTY": ""}
    assert parse_options({"secret": ["A, B"]}, environ).fields == {"secrets": {"A": "first", "B": "second"}}
    for typed, refusal in (
        (f"A={VALUE}", "only the variable's name"),
        ({"A": VALUE}, "only the variable's name"),
        (VALUE, "without \\$"),
        ("EMPTY", "EMPTY is empty or not set"),
        ("HF_TOKEN", "HF_TOKEN is empty or not set"),
    ):
        with pytest.raises(InvalidError, match=refusal) as refused:
            parse_options({"secret": typed}, environ)
        assert VALUE not in str(refused.value)


def test_the_forms_in_which_programs_print_a_secret_are_masked():
    key = "-----BEGIN-----\nfirst line of it\nsecond line of it\n"
    mask = Redactor(['pa"ss/word', key, "https://ada:s%40fe-one@host/simple"])
    printed = [json.dumps('pa"ss/word'), "pa%22ss%2Fword", "second line of it", repr(key), "as s@fe-one"]
    assert [mask.apply_to_text(text) for text in printed] == ['"***"', "***", "***", "'***'", "as ***"]
    assert mask.split(b"unfinished second li") == (b"unfinished ", b"second li")
