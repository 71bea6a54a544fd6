// What a job's nodes, ranks and GPUs use, over time.

import { jobPath } from "./api.js";
import { Chart } from "./chart.js";
import { h, patch } from "./dom.js";
import { figure, size } from "./format.js";
import { colour, empty, segments, select } from "./widgets.js";

const TITLES = {
  gpu_use: "GPU use",
  gpu_memory: "GPU memory",
  gpu_power: "GPU power",
  gpu_temperature: "GPU temperature",
  gpu_clock: "GPU clock",
  cpu: "CPU",
  memory: "Memory",
  waiting: "Waiting",
  network_in: "Network in",
  network_out: "Network out",
  disk_read: "Disk reads",
  disk_write: "Disk writes",
  disk_free: "Disk free",
};
const SUFFIXES = { percent: "%", watts: " W", celsius: " °C", "bytes/s": "/s", bytes: "" };
const UNIT_NAMES = { percent: "%", celsius: "°C", "bytes/s": "per second", bytes: "" };
const MOST_NODES = 32;

export function resourcesTab(page, root, job) {
  const { params } = page;
  const [toolbar, grid, notice] = [h("div.toolbar"), h("div.charts"), h("div")];
  root.append(toolbar, grid, notice);
  const charts = new Map();
  let [series, range] = [null, null];
  const nodes = () => [...new Set(job.attempts.flatMap((attempt) => attempt.nodes))];
  const node = () => params.node || (nodes().length > MOST_NODES ? nodes()[0] : "");
  const zoom = (ends) => {
    range = ends && [Math.floor(ends[0]), Math.ceil(ends[1])];
    refresh();
  };

  const refresh = page.keep(
    ["metrics"],
    async () => {
      series = await page.get(jobPath(job.id, "resources"), {
        node: node(),
        start: range?.[0],
        end: range?.[1],
      });
      draw();
    },
    4000,
  );

  function draw() {
    const byRank = params.by === "rank";
    const choices = [
      ...(nodes().length > MOST_NODES ? [] : [["", "All nodes"]]),
      ...nodes().map((name) => [name, name]),
    ];
    toolbar.hidden = !series.length && !range && !node();
    patch(
      toolbar,
      segments(
        "Lines",
        [
          ["", "By node"],
          ["rank", "By rank"],
        ],
        byRank ? "rank" : "",
        (by) => (page.remember({ by }), draw()),
      ),
      select("Node", choices, node(), (name) => (page.remember({ node: name }), refresh())),
      range
        ? h("button.end", { onclick: () => zoom(null) }, "Show all")
        : h("span.end.muted.roomy", "Drag across a chart to zoom"),
    );
    const groups = Map.groupBy(
      series.filter((one) => one.gpu !== null || (one.rank !== null) === byRank),
      (one) => one.name,
    );
    const shown = [...new Set([...Object.keys(TITLES), ...groups.keys()])]
      .filter((name) => groups.has(name))
      .map((name) => {
        if (!charts.has(name)) charts.set(name, new Chart(TITLES[name] ?? name, zoom));
        charts.get(name).show({ ...chartData(groups.get(name)), range });
        return charts.get(name).element;
      });
    if (
      shown.length !== grid.children.length ||
      shown.some((element, index) => grid.children[index] !== element)
    ) {
      grid.replaceChildren(...shown);
    }
    const advice = "Each node records CPU, memory, network, disk and GPUs while the job runs.";
    patch(notice, !shown.length && h("div.card", empty("No samples", advice)));
  }

  return (view) => (job = view);
}

function chartData(group) {
  const { unit } = group[0];
  const bytes = unit.startsWith("bytes");
  const line = ({ node, rank, gpu, times, values }, index) => {
    const pauses = times.slice(1).map((time, before) => time - times[before]);
    const usual = pauses.toSorted((a, b) => a - b)[pauses.length >> 1];
    return {
      label:
        gpu !== null ? `${node} GPU ${gpu.slice(0, 12)}` : rank !== null ? `rank ${rank} on ${node}` : node,
      colour: colour(gpu === null ? (rank ?? index) : index),
      faint: group.length > 8,
      points: times.map((x, at) => ({ x, y: values[at], gap: pauses[at - 1] > Math.max(60, 6 * usual) })),
    };
  };
  return {
    lines: group.toSorted((a, b) => a.rank - b.rank).map(line),
    summary: h("span.latest", UNIT_NAMES[unit] ?? unit),
    format: (value) => (bytes ? size(value) : figure(value, 3)) + (SUFFIXES[unit] ?? ` ${unit}`),
    bytes,
    overTime: true,
    fromZero: true,
    named: true,
  };
}
