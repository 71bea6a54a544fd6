// A job's log: shows part of it, and follows its end, or reads from its start or from one line.

import { downloadAddress, jobPath } from "./api.js";
import { h, patch } from "./dom.js";
import { clock, count, second, size } from "./format.js";
import { terminalText } from "./terminal.js";
import { colour, empty, field, jobAddress, segments, select } from "./widgets.js";

const TAIL = 1000;
const MOST_LINES = 8000;
const LEAD = 100;
const BLOCK = 200;
const LISTED_RANKS = 128;

/** Part of a longer name, of a word or of a path does not count. */
const names = (text, node) => new RegExp(`(?<![\\w/-])${node.replace(/\W/g, "\\$&")}(?![\\w/-])`).test(text);

export function logsTab(page, root, job) {
  const { params } = page;
  const [filters, controls, above, lines, below] = [
    h("div.slot"),
    h("div.slot"),
    h("div.edge"),
    h("div"),
    h("div.edge"),
  ];
  const notice = h("div");
  const pane = h("div.log", { tabindex: 0, role: "region", "aria-label": "Log" }, above, lines, below);
  const search = field("input.grow", "Search the whole log", params.search, (text) =>
    choose({ search: text }),
  );
  root.append(h("div.toolbar", search, filters, controls), notice, pane);
  const path = jobPath(job.id, "logs");
  const selection = () => ({ rank: params.rank, attempt: params.attempt, search: params.search });
  let view;
  let following;
  let lastTop;

  /** A search reads from the start, a page at a time, so it can show progress and be abandoned. */
  function begin({ tail = params.line ? LEAD : TAIL } = {}) {
    const fromStart = !params.line && Boolean(params.search || params.from);
    view = {
      tail: fromStart ? null : tail,
      lead: tail,
      sought: params.line, // The linked line, until it has come.
      cursor: null,
      shown: 0,
      room: fromStart || params.line ? TAIL : MOST_LINES, // While not following: how many more lines are loaded before the reader is asked.
      cut: false, // Earlier lines are left out.
      reading: true,
    };
    following = !fromStart && !params.line;
    lastTop = 0;
    lines.replaceChildren();
  }

  function restart(how) {
    begin(how);
    draw();
    read();
  }

  function choose(changes) {
    page.remember({ line: null, mark: null, ...changes });
    restart();
  }

  begin();
  const read = page.keep(
    ["logs"],
    async () => {
      const mine = view;
      const wellFormed = [params.rank, params.attempt].every((value) => !value || /^\d{1,9}$/.test(value));
      for (let taken = 0; wellFormed && (following || mine.room > 0 || mine.sought);) {
        const start = mine.cursor === null ? { tail: mine.tail, line: params.line } : { cursor: mine.cursor };
        const reply = await page.get(path, { ...selection(), ...start }).catch((error) => {
          if (!start.line || error.status !== 400) throw error;
        });
        if (mine !== view) return;
        if (!reply) break;
        taken += reply.lines.length;
        // The job prints faster than this can show it.
        if (following && !params.search && reply.more && taken > 3 * TAIL) return restart();
        Object.assign(mine, {
          cursor: reply.cursor,
          more: reply.more,
          ended: reply.ended,
          reading: reply.more,
        });
        const found = mine.sought ? reply.lines.findIndex((line) => line.id === mine.sought) : -1;
        if (found >= 0) [mine.cut, mine.tail, mine.sought] = [mine.shown + found >= mine.lead, null, null];
        if (found > mine.lead) {
          lines.replaceChildren();
          mine.shown = 0;
        }
        append(reply.lines.slice(Math.max(0, found - mine.lead)));
        // Past the line's record, it can no longer come.
        if (mine.sought && reply.cursor > parseInt(mine.sought)) mine.sought = null;
        // If the tail has as many lines as were asked for, there are probably earlier lines.
        if (!reply.more && mine.tail) [mine.cut, mine.tail] = [mine.cut || mine.shown >= mine.tail, null];
        draw();
        if (mine.keepFromEnd) pane.scrollTop = pane.scrollHeight - mine.keepFromEnd;
        if (found >= 0) {
          const rows = [...lines.querySelectorAll(".line")];
          // After "Show earlier lines", stay at the line that was the first.
          const row = mine.lead > LEAD ? rows[Math.max(0, rows.indexOf(linked()) - mine.lead + TAIL)] : linked();
          pane.scrollTop = row.offsetTop + row.parentNode.offsetTop - pane.clientHeight / 2;
        }
        if (following) pane.scrollTop = pane.scrollHeight;
        if (!reply.more) {
          mine.keepFromEnd = null;
          return;
        }
      }
      mine.reading = false;
      draw();
    },
    250,
  );

  const linked = () => (params.line ? lines.querySelector(".linked") : null);

  function append(fresh) {
    for (const line of fresh) {
      if ((lines.lastChild?.childElementCount ?? BLOCK) >= BLOCK) lines.append(h("div.block"));
      const divided = view.attempt !== undefined && line.attempt > view.attempt && line.attempt > 1;
      lines.lastChild.append(row(line, job.id, params, divided));
      view.attempt = Math.max(view.attempt ?? 0, line.attempt);
    }
    view.shown += fresh.length;
    view.room = following ? MOST_LINES - TAIL : view.room - fresh.length;
    while (view.shown > (following ? 1 : 2) * MOST_LINES && !lines.firstChild.contains(linked())) {
      view.shown -= lines.firstChild.childElementCount;
      view.cut = true;
      lines.firstChild.remove();
    }
  }

  function follow(on) {
    if (on) page.remember({ from: null, line: null });
    if (on && (view.more || view.sought) && !params.search) return restart();
    following = on;
    draw();
    if (!on) return;
    pane.scrollTop = pane.scrollHeight;
    read();
  }

  // Resizing also moves the lines. Do not treat that as scrolling by the user.
  const measure = () => `${pane.clientWidth} ${pane.clientHeight}`;
  let lastSize = measure();
  new ResizeObserver(() => {
    if (following) pane.scrollTop = pane.scrollHeight;
    lastSize = measure();
  }).observe(pane);
  pane.onscroll = () => {
    if (measure() !== lastSize) return;
    const atEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8;
    const rose = pane.scrollTop < lastTop;
    lastTop = pane.scrollTop;
    if (following ? rose && !atEnd : atEnd && !rose && view.more === false && !params.line) follow(!following);
  };

  function earlier() {
    if (params.line) return restart({ tail: view.lead + TAIL });
    const keepFromEnd = pane.scrollHeight - pane.scrollTop;
    restart({ tail: view.shown + 2 * TAIL });
    Object.assign(view, { keepFromEnd, room: 2 * MOST_LINES });
    following = false;
  }

  const worldSize = () => Math.max(0, ...job.attempts.map((attempt) => attempt.world_size));

  function draw() {
    const ranks = worldSize();
    const numbered = (word, first, length, chosen) => {
      const numbers = new Set([...Array.from({ length }, (_, index) => String(first + index)), chosen]);
      const options = [...numbers].filter(Boolean).map((number) => [number, `${word} ${number}`]);
      return [["", `All ${word.toLowerCase()}s`], ...options];
    };
    patch(
      filters,
      ranks > LISTED_RANKS
        ? h("input.short", {
            type: "number",
            min: 0,
            max: ranks - 1,
            placeholder: "All ranks",
            "aria-label": "Rank",
            value: params.rank,
            onchange: (event) => choose({ rank: event.target.value }),
          })
        : select("Rank", numbered("Rank", 0, ranks, params.rank), params.rank, (rank) => choose({ rank })),
      select("Attempt", numbered("Attempt", 1, job.attempt, params.attempt), params.attempt, (attempt) =>
        choose({ attempt }),
      ),
    );
    const move = (where) => (where === "start" ? choose({ from: "start" }) : follow(!following));
    patch(
      controls,
      segments(
        "Position",
        [
          ["start", "Start"],
          ["end", job.ended_at === null ? "Follow" : "End"],
        ],
        following ? "end" : "",
        move,
      ),
      h("a.button", { href: downloadAddress(`${path}/text`, selection()), download: true }, "Download"),
    );
    patch(
      above,
      view.cut &&
        ((params.line ? view.lead < 4 * TAIL : view.shown < MOST_LINES - 2 * TAIL) && !params.search && !params.from
          ? h("button", { onclick: earlier }, "Show earlier lines")
          : "For earlier lines, read from the start, search, or download."),
    );
    patch(below, ending());
    patch(notice, params.line && !view.reading && !linked() && h("p.warning", "This log does not have the linked line."));
  }

  function wrongChoice() {
    const outside = (text, first, last) => text && !(/^\d+$/.test(text) && text >= first && text <= last);
    const { rank, attempt } = params;
    const advice = (word, first, last) => (last < first ? "It has not started." : `Its ${word}s are ${first} to ${last}.`);
    if (outside(attempt, 1, job.attempt)) return empty(`This job has no attempt ${attempt}`, advice("attempt", 1, job.attempt));
    const last = (job.attempts[attempt - 1]?.world_size ?? worldSize()) - 1;
    const whose = attempt ? `Attempt ${attempt}` : "This job";
    return outside(rank, 0, last) && empty(`${whose} has no rank ${rank}`, advice("rank", 0, last));
  }

  function ending() {
    if (!view.shown && wrongChoice()) return wrongChoice();
    if (view.sought && !view.reading) return null;
    if (view.reading)
      return params.search && view.cursor
        ? `Searched ${size(view.cursor)} so far…`
        : view.shown
          ? null
          : "Reading…";
    if (view.more || (view.room <= 0 && !view.ended))
      return h("button", { onclick: () => ((view.room = TAIL), read()) }, "Show more lines");
    if (view.shown)
      return params.search ? `${count(view.shown, "matching line")}${view.cut ? " shown" : ""}` : null;
    if (params.search) return empty("No line matches", "The search is for plain text, in any case.");
    if (params.rank || params.attempt) return empty("No lines here", "Choose all ranks and attempts to see the rest.");
    return view.ended
      ? empty("Nothing was printed", "The job has ended.")
      : empty("Nothing printed yet", "Lines appear here as they come.");
  }

  return (latest) => {
    job = latest;
    draw();
  };
}

function row({ time, attempt, node, rank, stream, text, id }, job, params, divided) {
  const source = rank !== null ? `rank ${rank}` : stream === "gang" ? "gang" : node;
  const warning = stream === "gang" && text.startsWith("Warning: ");
  const search = params.search || params.mark;
  const href = jobAddress(job, "logs", { rank: params.rank, attempt: params.attempt, line: id, mark: search });
  const classes = [stream, divided && "divided", warning && "warning", id === params.line && "linked"];
  return h(
    "div.line",
    { class: classes.filter(Boolean).join(" ") },
    h("a.time", { href, title: `${clock(time)}: link to this line`, tabindex: -1 }, second(time)),
    h(
      "span.source",
      {
        title: `Attempt ${attempt}${node ? `, on ${node}` : ""}`,
        style: rank !== null && { color: colour(rank) },
      },
      source,
    ),
    h(
      "span.text",
      terminalText(stream === "gang" && node && !names(text, node) ? `${node}: ${text}` : text, search),
    ),
    params.search && h("a.context", { href }, "In context"),
  );
}
