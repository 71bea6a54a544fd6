"""Every page, in Chromium, against real agents that run real jobs."""

import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from server.web.scenes import card
from support.cluster import Cluster

pytestmark = pytest.mark.heavy

MARKUP = '<img src=x onerror="alert(1)"><b>Bold</b>'


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("dashboard")) as running:
        running.add_nodes(2)
        shutil.copy(Path(__file__).with_name("trainer.py"), running.project)
        yield running


@pytest.fixture(scope="module")
def training(pair):
    """On both nodes, leaving three CPUs of each. Rank 1 crashes once."""
    job = pair.submit("-N", 2, "--name", "Softmax", "trainer.py", "--crash-at", 60)
    pair.wait_for_lines(job, "step 80:", 2, attempt=2)
    return job


@pytest.fixture(scope="module")
def failed(pair):
    script = f"""
        import gangrun
        for step in range(50):
            gangrun.log({{"loss": float("nan") if step == 40 else 1 / (step + 1), {MARKUP!r}: 1}}, step=step)
        print({MARKUP!r})
        print("\\x1b[32mgreen\\x1b[0m \\x1b]0;title\\x07plain")
        raise ValueError({MARKUP!r})
        """
    job = pair.submit("--name", MARKUP, "--retries", 0, pair.write("fails.py", script))
    pair.wait_for_end(job, "failed")
    return job


@pytest.fixture
def visit(pair, page):
    page.goto(pair.gang("ui", "--no-browser").stdout.strip())
    page.get_by_role("heading", name="Jobs", exact=True).wait_for()
    return lambda path: page.goto(f"{pair.url}/#/{path}")


def confirm(page, button, verb=None):
    page.get_by_role("button", name=button).click()
    page.get_by_role("dialog").get_by_role("button", name=verb or button).click()


def test_the_list_is_live_and_can_be_searched_and_filtered(pair, training, failed, visit, page, expect):
    rows = page.locator("tbody tr")
    waiting = pair.submit("-N", 3, "--name", "too big [1]", "true")
    expect(rows.first).to_contain_text(re.compile("too big.*queued.*waiting for 3 nodes"))
    search = page.get_by_label("Search by name or id")
    for text, name in (("sOFT", "Softmax"), ("[1", "too big"), (failed, MARKUP)):
        search.fill(text)
        expect(rows.filter(has_text=name)).to_have_count(1)
        expect(rows.first).to_contain_text(name)
    search.fill("*")
    expect(page.get_by_text("No job matches")).to_be_visible()
    search.fill("")
    expect(rows.filter(has_text="Softmax")).to_have_count(1)
    page.get_by_role("button", name="Failed").click()
    page.reload()
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("ValueError")
    visit(f"jobs/{waiting}")
    expect(card(page, "Verdict")).to_contain_text("It holds nothing up")
    confirm(page, "Cancel", "Cancel job")
    expect(card(page, "Verdict")).to_contain_text("Cancelled")


def test_a_job_shows_its_verdict_attempts_ranks_checkpoints_and_goodput(training, visit, page, expect):
    visit(f"jobs/{training}")
    expect(card(page, "Verdict")).to_contain_text(re.compile("Running for .*2 ranks on 2 nodes"))
    expect(card(page, "Attempts").locator("tbody tr")).to_have_text(
        [re.compile("running"), re.compile("cold.*OSError")]
    )
    expect(card(page, "Ranks of attempt 2")).to_contain_text("2 running")
    expect(card(page, "Goodput")).to_contain_text(re.compile(r"\d+% of its time"))
    newest = card(page, "Checkpoints").locator("td").first
    expect(newest).not_to_have_text(newest.inner_text())
    card(page, "Attempts").get_by_role("button", name="1").click()
    page.get_by_role("link", name="Rank 1: failed").click()
    expect(card(page, "Log").locator(".line").last).to_contain_text("OSError: shard 60 could not be read")


def test_a_chart_says_at_the_first_visit_that_values_are_damaged(pair, visit, page, expect):
    script = "import gangrun\nfor step in range(40_000): gangrun.log({'loss': step}, step=step)"
    job = pair.submit(pair.write("long.py", script))
    pair.wait_for_end(job)
    (path,) = pair.server.data.glob(f"metrics/{job}-*.db")
    with closing(sqlite3.connect(path)) as db, db:
        assert db.execute("UPDATE blocks SET checksum = checksum + 1").rowcount
    for address in (f"jobs/{job}/metrics?", f"jobs/{job}?", f"compare?jobs={job}&"):
        visit(f"{address}steps=100..200")  # A whole chart is drawn from the outline, which is intact.
        expect(card(page, "loss")).to_contain_text("damaged on the server")


def test_a_verdict_shows_warnings_and_the_rival_of_a_guess(pair, visit, page, expect):
    pair.write("hides.py", "import os\nif os.environ['RANK'] == '1':\n    raise BrokenPipeError('<b>')")
    hidden = pair.submit("-N", 2, "sh", "-c", "python hides.py; true")
    guessed = pair.submit("-N", 2, "--retries", 0, "hides.py")
    pair.wait_for_end(hidden)
    pair.wait_for_end(guessed, "failed")

    visit(f"jobs?search={hidden}")
    expect(page.locator("tbody tr").first).to_contain_text("warning")
    visit(f"jobs/{hidden}")
    expect(card(page, "Verdict")).to_contain_text("ends with a traceback: BrokenPipeError: <b>")
    expect(card(page, "Verdict")).to_have_class(re.compile("wait"))
    visit(f"jobs/{hidden}/logs")
    expect(card(page, "Log").locator(".line.warning")).to_contain_text("ends with a traceback")
    visit(f"jobs/{guessed}")
    expect(card(page, "Verdict")).to_contain_text("This verdict is a guess. The cause may also be rank 0")


def test_charts_grow_and_show_band_ranks_and_the_logged_values(pair, training, visit, page, expect):
    visit(f"jobs/{training}/metrics")
    loss = card(page, "loss")
    expect(loss.locator(".band")).to_have_count(1)
    expect(loss.locator(".line")).not_to_have_attribute("d", loss.locator(".line").get_attribute("d"))
    page.get_by_label("Each rank").check()
    expect(loss.locator(".legend button")).to_have_text(["mean", "rank 0", "rank 1"])
    box = loss.locator(".plot").bounding_box()
    page.mouse.move(box["x"] + 60, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 150, box["y"] + 50)
    page.mouse.up()
    expect(page.get_by_role("button", name=re.compile(r"Steps \d+ to \d+: show all"))).to_be_visible()
    expect(loss.locator(".readout")).to_contain_text("over 2 ranks")
    step, mean = re.match(r"Step (\d+)\s+mean\s+(\S+)", loss.locator(".readout").inner_text()).groups()
    (point,) = pair.get(f"/v1/jobs/{training}/metrics/gang", name="loss", start=step, end=step)["points"]
    assert float(mean) == point["mean"]
    page.get_by_label("Log scale").check()
    page.get_by_label("Filter metrics").fill("acc")
    expect(page.locator(".chart h2")).to_have_text(["accuracy"])

    page.get_by_role("link", name="Resources").click()
    expect(card(page, "Memory").locator(".legend button")).to_have_text(["n1", "n2"])
    page.get_by_role("button", name="By rank").click()
    expect(card(page, "Memory").locator(".legend button")).to_contain_text(["rank 0", "rank 1"])


def test_jobs_are_compared_on_one_chart_and_nan_is_marked(training, failed, visit, page, expect):
    for job in (training, failed):
        page.get_by_label(f"Compare job {job}", exact=True).check()
    page.get_by_role("button", name="Compare 2").click()
    loss = card(page, "loss")
    expect(loss.locator(".legend button")).to_contain_text([f"{training} ", f"{failed} "])
    expect(loss.locator(".line")).to_have_count(2)
    expect(loss.locator("text.odd")).to_have_text("NaN")
    visit(f"compare?jobs=9999,{training}")
    expect(page.get_by_text("No such job: 9999.")).to_be_visible()
    expect(loss.locator(".legend button")).to_contain_text([f"{training} "])


def test_logs_follow_filter_search_and_download(training, visit, page, expect):
    visit(f"jobs/{training}/logs")
    lines = card(page, "Log").locator(".line")
    expect(lines.filter(has_text="starts at step")).to_have_count(4)
    expect(lines.nth(lines.count() + 1)).to_be_in_viewport()
    page.get_by_label("Rank", exact=True).select_option("1")
    expect(lines.first).to_contain_text("rank 1 of 2 starts")
    assert set(lines.locator(".source").all_inner_texts()) == {"rank 1"}
    page.get_by_label("Search the whole log").fill("STARTS AT")
    expect(lines.locator("mark")).to_have_text(["starts at"] * 2)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == f"job-{training}-rank-1.log"
    saved = download.value.path().read_text().splitlines()
    assert [line.partition(" ")[2].rpartition(" at")[0] for line in saved] == [
        "[rank 1] rank 1 of 2 starts"
    ] * 2


def test_the_cluster_shows_jobs_reservations_and_loans(pair, training, visit, page, expect):
    visit("cluster")
    lane = page.locator("[data-node=n1]")
    expect(lane.locator(".bar.failed[title*=Softmax]")).to_have_count(1)
    expect(lane.locator(".bar.open[title*=Softmax]")).to_contain_text("Softmax")
    waiting = pair.submit("-N", 2, "--cpus", 4, "--name", "whole", "true")
    loan = pair.submit("-N", 2, "--preemptible", "sleep", 600)
    expect(lane.locator(".bar.loan")).to_have_attribute("title", re.compile(f"On loan from job {waiting}"))
    expect(card(page, "Nodes").locator("tbody tr").first).to_contain_text("2 of 4")
    lane.locator(".bar.reserved").click()
    expect(card(page, "Verdict")).to_contain_text(re.compile("Reserved for it: n[12], n[12]"))
    pair.gang("cancel", waiting, loan)


def test_a_job_is_suspended_resumed_resubmitted_and_cancelled(pair, visit, page, expect):
    job = pair.submit("trainer.py")
    pair.wait_for_lines(job, "step 20:")
    visit(f"jobs/{job}")
    confirm(page, "Suspend")
    expect(card(page, "Verdict")).to_contain_text("Suspended")
    confirm(page, "Resume")
    pair.wait_for_lines(job, "starts at step [1-9]", attempt=2)
    confirm(page, "Cancel", "Cancel job")
    pair.wait_for_end(job, "cancelled")
    confirm(page, "Resubmit")
    again = str(int(job) + 1)
    expect(page).to_have_url(re.compile(f"/jobs/{again}$"))
    pair.wait_for_lines(again, "starts at step 0")
    pair.gang("cancel", again)


def test_markup_stays_text_and_every_page_fits_a_narrow_window(training, failed, visit, page, expect):
    page.set_viewport_size({"width": 320, "height": 800})
    places = {
        "jobs": "td.title",
        "cluster": ".bar",
        f"compare?jobs={failed},{training}": "td.title",
        f"jobs/{failed}": ".verdict pre",
        f"jobs/{failed}/metrics": ".chart h2",
        f"jobs/{failed}/resources": "h1",
        f"jobs/{failed}/logs": ".line",
    }
    for path, selector in places.items():
        visit(path)
        expect(page.locator(selector, has_text=MARKUP).first).to_be_attached()
        assert page.locator("main img, main b:text-is('Bold')").count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") <= 320, path
    expect(page.locator(".text:has(span[style*=ansi-2])")).to_have_text("green plain")


def test_a_group_is_one_page_with_logs_and_metrics_by_role(pair, visit, page, expect):
    script = """
        import os, sys, gangrun
        role = os.environ["GANG_ROLE"]
        gangrun.log({f"speed of {role}": 1}, step=0)
        print("this is", role)
        sys.exit(role == "last-role")
        """
    file = """
        command = "says.py"
        retries = 0
        roles.first = {}
        roles.last-role.after = "first"
        """
    pair.write("says.py", script)
    group = pair.submit("-f", pair.write("group.toml", file))
    visit(f"jobs/{group}")
    expect(card(page, "Verdict")).to_contain_text(re.compile("role last-role", re.IGNORECASE))
    expect(card(page, "Roles").locator("tbody tr")).to_have_text(
        [re.compile("succeeded"), re.compile("failed")]
    )
    page.get_by_role("navigation", name="Job", exact=True).get_by_role("link", name="Logs").click()
    expect(card(page, "Log")).to_contain_text("this is last-role")
    page.get_by_role("navigation", name="Role").get_by_role("link", name="first").click()
    expect(card(page, "Log")).to_contain_text("this is first")
    visit(f"jobs/{group}/metrics?role=first")
    expect(page.get_by_text("speed of first").first).to_be_visible()
    visit(f"jobs/{group}.last-role")
    page.get_by_role("link", name=f"Group {group}").click()
    expect(card(page, "Roles")).to_be_visible()


def test_a_running_jobs_files_are_listed_and_downloaded(pair, visit, page, expect):
    script = 'echo hello > "$1"; echo other > b.txt; echo up; exec sleep 600'
    job = pair.submit("--cpus", 0.1, "--", "sh", "-c", script, "sh", "<i>a.log")
    pair.wait_for_lines(job, "^up$")
    page.set_viewport_size({"width": 320, "height": 700})
    visit(f"jobs/{job}/files")
    expect(page.get_by_role("link", name="b.txt")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    page.get_by_label("Pattern").fill("*.log")
    page.get_by_role("button", name="Refresh").click()
    expect(page.get_by_role("link", name="b.txt")).to_have_count(0)
    page.reload()
    expect(page.get_by_label("Pattern")).to_have_value("*.log")
    for name, content in (("<i>a.log", b"hello\n"), ("Download all", b"work/<i>a.log")):
        with page.expect_download() as download:
            page.get_by_role("link", name=name).click()
        assert download.value.path().read_bytes().startswith(content)
    pair.gang("cancel", job)
    expect(page.get_by_text("ranks are not running")).to_be_visible()
