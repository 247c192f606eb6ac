// The token, and requests that carry it. It lasts as long as the tab, and is never in a cookie.

const NAME = "onceward-token";
const tabs = new BroadcastChannel(NAME);

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const token = () => sessionStorage.getItem(NAME);

export const refresh = () => dispatchEvent(new Event("refresh"));

export function signIn(given) {
  sessionStorage.setItem(NAME, given);
  refresh();
}

export function signOut() {
  tabs.postMessage(false);
  forget();
}

function forget() {
  sessionStorage.removeItem(NAME);
  location.reload(); // So that nothing which was shown stays in memory or in a dialog.
}

/** Takes a token out of the address, so that it is not bookmarked or shared with a link. */
export function takeTokenFromAddress() {
  const [, given] = location.hash.match(/^#token=(.*)/) ?? [];
  if (given === undefined) return;
  sessionStorage.setItem(NAME, given);
  history.replaceState(null, "", "#/");
}

// A new tab asks with `null`, and gets the token from one that has it. `false` signs all out.
tabs.onmessage = ({ data }) => {
  if (data === false) forget();
  else if (data === null && token()) tabs.postMessage(token());
  else if (data && !token()) signIn(data);
};
if (!token()) tabs.postMessage(null);

export async function ask(path, { signal, body } = {}) {
  if (!/^[!-~]+$/.test(token() ?? "")) throw new Refusal(401, "That is not a token");
  const response = await fetch(`api/${path}`, {
    signal,
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: { authorization: `Bearer ${token()}`, "content-type": "application/json" },
  });
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({}));
  throw new Refusal(response.status, error ?? `The server answered ${response.status}`);
}
