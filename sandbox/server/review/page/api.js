// Requests to the server. The token travels only in a header, and is kept only in this origin's own storage.
const KEY = "sandbox-token";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const storedToken = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);
export const isSignedIn = () => storedToken() !== null;

async function send(token, path, options = {}) {
  const headers = { Authorization: `Bearer ${token}`, "Content-Type": "application/json" };
  const response = await fetch(`v1/${path}`, { ...options, headers, cache: "no-store", credentials: "same-origin" })
    .catch(() => { throw new Refusal(0, "The server cannot be reached."); });
  const body = await response.json().catch(() => null);
  if (response.ok && (body || response.status === 204)) return body;
  throw new Refusal(response.status, body?.detail ?? `The server answered with status ${response.status}.`);
}

async function request(path, options) {
  const token = storedToken();
  try {
    return await send(token, path, options);
  } catch (error) {
    if (error.status === 401 && token === storedToken()) signOut();
    throw error;
  }
}

/** Values that are empty are left out. */
export const query = (values) => new URLSearchParams(Object.entries(values).filter(([, value]) => value));
export const get = (path, values = {}) => request(`${path}?${query(values)}`);
export const post = (path, body) => request(path, { method: "POST", body: JSON.stringify(body) });

/** The token is tried first, so that a link from another site cannot replace one that works. */
export async function signIn(token, remember) {
  if (!/^[!-~]+$/.test(token)) throw new Refusal(401, "");
  await send(token, "inbox");
  sessionStorage.removeItem(KEY);
  (remember ? localStorage : sessionStorage).setItem(KEY, token);
}

/** Reloading drops all that the page has shown. */
export function signOut() {
  sessionStorage.removeItem(KEY);
  localStorage.removeItem(KEY);
  location.reload();
}
