"""Logs, lists and the cluster in Chromium: what the address keeps, and what a page says of unusual states."""

import re
import signal
from contextlib import closing

import pytest
from server.harness import output, until
from server.web.scenes import card, link_to, sign_in

from gangrun.model import agent_protocol
from gangrun.supervisor import log_format
from gangrun.transport.connection import Connection

pytestmark = pytest.mark.heavy


@pytest.fixture
def visit(server, page):
    return sign_in(server, page)


def test_a_nodes_note_names_the_node_once(server, visit, page, expect):
    agent = server.agent()
    run, node = agent.run(), agent.name
    notes = f"No answer from {node}0.", f"The disk of {node} is full."
    agent.ship(run, 0, output(*notes, rank=log_format.NO_RANK, stream=log_format.NOTE))
    visit(f"jobs/{run.job}/logs")
    for text in (f"{node}: {notes[0]}", notes[1]):
        expect(page.get_by_text(text, exact=True)).to_be_visible()


def test_a_hit_is_found_as_shown_and_opens_in_its_context(server, visit, page, expect):
    agent = server.agent()
    run = agent.run()
    hit = "\x1b[38;5;160mval\x1b[0m_\x1b[38;2;10;120;200mloss\x1b[0m rose"
    frames = output(*(f"line {n}" for n in range(30_000)), hit, *(f"later {n}" for n in range(3000)))
    agent.ship(run, 0, frames)
    visit(f"jobs/{run.job}/logs")
    search = page.get_by_label("Search the whole log")
    search.fill("38;5")
    expect(page.get_by_text("No line matches")).to_be_visible()
    search.fill("VAL_LOSS")
    marks = page.locator("mark")
    expect(marks).to_have_text(["val", "_", "loss"])
    expect(marks.first).to_have_css("color", "rgb(215, 0, 0)")
    expect(marks.last).to_have_css("color", "rgb(10, 120, 200)")
    page.get_by_role("link", name="In context").click()
    page.reload()
    expect(page.locator(".linked .text")).to_have_text("val_loss rose")
    for text in ("line 29999", "val_loss rose", "later 0"):
        expect(page.get_by_text(text, exact=True)).to_be_in_viewport()
    page.get_by_role("button", name="Show earlier lines").click()
    expect(page.locator(".text").first).to_have_text("line 28900")
    page.go_back()
    expect(page.get_by_text("1 matching line")).to_be_visible()

    for choice, message in {
        "rank=9": "This job has no rank 9",
        "rank=x": "This job has no rank x",
        "attempt=2": "This job has no attempt 2",
        "line=5.5": "does not have the linked line",
    }.items():
        visit(f"jobs/{run.job}/logs?{choice}")
        expect(page.get_by_text(message)).to_be_visible()


def test_the_list_keeps_its_place_and_its_focus(server, visit, page, expect):
    array = server.submit(user="Margaret", hold=True, array={"indexes": list(range(130))})
    page.get_by_label("User").fill("GARE")
    page.get_by_role("button", name="Held").click()
    expect(page).to_have_url(re.compile("user=GARE"))
    expect(page.locator("tbody .badge")).to_have_text(["held"] * 100)
    page.get_by_role("button", name="Show older jobs").click()
    link = page.locator(f"a[href='#/jobs/{array}.10']")
    link.focus()
    newer = server.submit(user="Margaret", hold=True)
    expect(page.locator("tbody .id").first).to_have_text(newer)
    expect(link).to_be_focused()
    link.click()
    expect(card(page, "Verdict")).to_contain_text("Held")
    page.go_back()
    expect(link).to_be_in_viewport()
    page.get_by_role("button", name="Queued").click()
    expect(page.get_by_text("No job matches")).to_be_visible()


def test_a_job_that_is_ending_offers_no_suspend_and_a_traceback_opens_at_its_end(server, visit, page, expect):
    agent = server.agent()
    run = agent.run(retries=0)
    detail = "".join(f"frame {n}\n" for n in range(100)) + "KeyError: 'x'"
    failure = agent_protocol.RankExit(
        rank=0, kind=agent_protocol.ExitKind.ERROR, message="KeyError", detail=detail
    )
    agent.report(run, agent_protocol.RunPhase.DELIVERED, exits=[failure])
    visit(f"jobs/{run.job}")
    text, box = (page.locator(part).bounding_box() for part in (".verdict pre span", ".verdict pre"))
    assert text["y"] < box["y"] < text["y"] + text["height"] <= box["y"] + box["height"]

    run = server.agent().run()
    visit(f"jobs/{run.job}")
    expect(page.get_by_role("button", name="Suspend")).to_be_visible()
    server.post(f"/jobs/{run.job}/cancel")
    expect(card(page, "Verdict")).to_contain_text("Cancelled")
    expect(page.get_by_role("button", name="Suspend")).to_have_count(0)


def test_a_job_that_is_not_first_in_line_is_told_when_it_may_start(server, visit, page, expect):
    agent = server.agent()
    running = agent.run(cpus=2, time_s=3600)
    first, second = (server.submit(queue=agent.name, cpus=2, time_s=3600) for _ in range(2))
    visit(f"jobs/{second}")
    expect(card(page, "Verdict")).to_contain_text(
        re.compile(rf"Ahead of it: {first}.*Expected start: (with)?in \d")
    )
    visit(f"jobs?search={second}")
    expect(page.locator("td.status").first).to_contain_text(re.compile(r"^starts (with)?in \d"))
    for job in (second, first, running.job):
        server.post(f"/jobs/{job}/cancel")


def test_the_cluster_is_filtered_whole_and_readable_on_a_phone(server, visit, page, expect):
    agent, gone = server.agent("training-node-rack7-01"), server.agent("training-node-rack7-02")
    run = agent.run()
    server.post(f"/nodes/{gone.name}/drain", {"reason": "new fan"})
    gone.close()
    page.set_viewport_size({"width": 320, "height": 700})
    visit(f"cluster?queue={agent.name}")
    expect(page.locator(".totals p").first).to_have_text("1 of 1")
    expect(card(page, "Nodes").get_by_role("link", name=run.job)).to_be_visible()
    assert page.locator(".lane-row .name").evaluate("name => name.scrollWidth <= name.clientWidth")
    page.get_by_label("Queue", exact=True).select_option(gone.name)
    expect(card(page, "Nodes")).to_contain_text("also drained (new fan)")


def test_a_frozen_server_is_shown_and_a_session_says_why_it_ended(start_server, page, expect):
    server = start_server()
    status = page.get_by_role("status")
    page.goto(link_to(server))
    expect(status).to_have_text("Live")
    server.process.send_signal(signal.SIGSTOP)
    expect(page.get_by_role("alert")).to_contain_text(
        "The server does not answer, so this page is as it was at"
    )
    expect(status).to_have_text("Reconnecting")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_text("You have signed out.")).to_be_visible()
    server.process.send_signal(signal.SIGCONT)
    until(lambda: page.context.cookies() == [])

    token = server.token("grace")
    with closing(Connection(server.url, token["token"])) as grace:
        page.goto(server.url + grace.call("POST", "/v1/session/links", {"user": "grace"})["path"])
    expect(status).to_have_text("Live")
    server.admin.call("DELETE", f"/v1/tokens/{token['id']}")
    expect(page.get_by_text(re.compile("The token .* was revoked"))).to_be_visible()
