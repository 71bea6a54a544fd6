// Calls to the server. Paths are relative, so the pages work under a proxy's prefix.

const KEY_NAME = "gang-session-key";
const STORED = `gangrun session ${location.pathname}`;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** `{user, role, key}`, or null. */
export const session = () => JSON.parse(localStorage.getItem(STORED));

export const isSessionChange = (event) => event.key === STORED || event.key === null;

export async function signIn(code) {
  localStorage.setItem(STORED, JSON.stringify(await call("POST", "session", { body: { code } })));
}

export async function signOut() {
  try {
    await call("DELETE", "session");
  } finally {
    localStorage.removeItem(STORED);
  }
}

/** Empty values are left out, and an array repeats its name. */
export function query(params = {}) {
  const pairs = Object.entries(params).flatMap(([name, values]) =>
    [values].flat().map((value) => [name, value]),
  );
  const text = String(
    new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "" && value !== false)),
  );
  return text && `?${text}`;
}

export const jobPath = (id, ...rest) => ["jobs", encodeURIComponent(id), ...rest].join("/");

export const downloadAddress = (path, params) =>
  `v1/${path}${query({ ...params, [KEY_NAME]: session()?.key })}`;

export async function send(method, path, { params, body, signal } = {}) {
  const reply = await fetch(`v1/${path}${query(params)}`, {
    method,
    signal,
    cache: "no-store",
    headers: { [KEY_NAME]: session()?.key ?? "", ...(body && { "content-type": "application/json" }) },
    body: body && JSON.stringify(body),
  }).catch((error) => {
    throw signal?.aborted ? error : new Refusal(0, "The server does not answer: try again once it is back.");
  });
  if (reply.ok) return reply;
  const problem = await reply.json().catch(() => ({}));
  throw new Refusal(reply.status, problem.error ?? `The server answered with HTTP ${reply.status}.`);
}

export async function call(method, path, options) {
  const reply = await send(method, path, options);
  return reply.status === 204 ? null : reply.json();
}
