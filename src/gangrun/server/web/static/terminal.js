// A line that a job printed, as a terminal would leave it: its colours stay, and other sequences go.

import { h } from "./dom.js";

const COLOUR = /\x1b\[([0-9;]*)m/;
const CONTROL =
  /(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]/g;
const LONGEST = 10_000;

/** Text and elements, with what matches `search` marked. */
export function terminalText(text, search) {
  let end = text.length;
  while (text[end - 1] === "\r") end--;
  const line = text.slice(text.lastIndexOf("\r", end - 1) + 1, end);
  const pen = { colour: null, bold: false };
  const pieces = line
    .slice(0, LONGEST)
    .split(COLOUR)
    .map((piece, index) => {
      if (index % 2) return void setPen(pen, piece.split(";").map(Number));
      const content = marked(piece.replace(CONTROL, ""), search);
      const classes = [pen.colour !== null && `ansi-${pen.colour}`, pen.bold && "bold"].filter(Boolean);
      return classes.length ? h("span", { class: classes.join(" ") }, content) : content;
    });
  return [
    pieces,
    line.length > LONGEST && h("i.muted", ` … ${line.length - LONGEST} more characters are in the download`),
  ];
}

function setPen(pen, codes) {
  while (codes.length) {
    const code = codes.shift();
    if (code === 38 || code === 48) codes.splice(0, codes[0] === 5 ? 2 : 4);
    if (code === 0 || code === 38 || code === 39) pen.colour = null;
    if (code === 0 || code === 1 || code === 22) pen.bold = code === 1;
    if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) pen.colour = code % 10;
  }
}

function marked(text, search) {
  if (!search) return text;
  const pattern = new RegExp(`(${search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, index) => (index % 2 ? h("mark", part) : part));
}
