// Keeps the page current, and says so whenever it is not. The gate renders and escapes everything.

/** @type {{morph: (old: Element, fresh: Element) => void}} */
const idiomorph = Reflect.get(window, "Idiomorph");
/** @param {string} id */
const element = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));
const [find, forget, login, notice] = ["find", "forget", "login", "notice"].map(element);
const main = /** @type {HTMLElement} */ (document.querySelector("main"));

/** After this many milliseconds, a fetch is given up. */
const TIMEOUT = 20000;
let isPointerDown = false;
let health = "";

/** One of the gate's answers, which is fetched again and again. */
class Feed {
  polling = new AbortController();
  /** When the data on the page were asked for, and since when newer ones are awaited. Each is 0 for none. */
  shownAt = 0;
  askedAt = 0;
  error = "";
  /** Newer data that would disturb the reader now. @type {{parts: Element[], askedAt: number} | null} */
  waiting = null;

  /**
   * @param {string} route
   * @param {number} interval The milliseconds between two fetches.
   * @param {number} patience After this many, an answer is late.
   */
  constructor(route, interval, patience) {
    this.route = route;
    this.interval = interval;
    this.patience = patience;
  }

  async restart() {
    this.stop();
    this.polling = new AbortController();
    const { signal } = this.polling;
    while (!signal.aborted) {
      this.askedAt = Date.now();
      await this.fetch(signal).catch((error) => {
        if (!signal.aborted) this.error = error.message;
      });
      if (signal.aborted) return;
      this.askedAt = 0;
      show();
      await new Promise((resolve) => setTimeout(resolve, this.interval));
    }
  }

  stop() {
    this.polling.abort();
    this.askedAt = 0;
    this.waiting = null;
  }

  /** @param {AbortSignal} stop */
  async fetch(stop) {
    const token = sessionStorage.getItem("token");
    const response = await fetch(`v1/ui/${this.route}?${new URLSearchParams(location.hash.slice(1))}`, {
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      signal: AbortSignal.any([stop, AbortSignal.timeout(TIMEOUT)]),
    });
    if (!response.ok) {
      /** @type {{message: string}} */
      const { message } = await response.json().catch(() => ({ message: `status ${response.status}` }));
      stop.throwIfAborted();
      if (response.status !== 401 && response.status !== 403) throw new Error(message);
      if (response.status === 403 || message.includes("certificate")) return askForToken(message);
      return askForToken(token ? "The gate does not accept this token." : "");
    }
    const answer = new DOMParser().parseFromString(await response.text(), "text/html");
    stop.throwIfAborted();
    this.waiting = { parts: [...answer.body.children], askedAt: this.askedAt };
    this.error = "";
    health = answer.getElementById("health")?.dataset.title ?? health;
    [login.hidden, main.hidden, find.hidden, forget.hidden] = [true, false, false, !token];
  }

  /** Patches in the newest data, apart from the parts that the reader is clicking or has selected text in. */
  patch() {
    if (!this.waiting || isPointerDown) return;
    const selection = getSelection();
    this.waiting.parts = this.waiting.parts.filter((fresh) => {
      const part = element(fresh.id);
      if (part.isEqualNode(fresh)) return false;
      if (selection?.type === "Range" && selection.getRangeAt(0).intersectsNode(part)) return true;
      idiomorph.morph(part, fresh);
      return false;
    });
    if (this.waiting.parts.length > 0) return;
    this.shownAt = this.waiting.askedAt;
    this.waiting = null;
  }

  /** Why the page does not show the present, or nothing if it does. */
  excuse() {
    if (this.error) return `the gate cannot be read (${this.error})`;
    if (this.askedAt && Date.now() - this.askedAt > this.patience) return "the gate has not answered yet";
    if (!this.waiting) return "";
    if (!isPointerDown) return "it is paused while text is selected";
    return Date.now() - this.waiting.askedAt > this.patience ? "it is paused while a button is down" : "";
  }
}

const view = new Feed("migrations", 1000, 1500);
// Each fetch of this one probes every shard, and waits up to 3 s for one that hangs.
const gate = new Feed("gate", 5000, 4500);
const feeds = [view, gate];

/** @param {number} time */
const since = (time) => `${Math.round((Date.now() - time) / 1000)} s`;

function show() {
  for (const feed of feeds) feed.patch();
  const old = feeds.filter((feed) => !feed.polling.signal.aborted && feed.excuse());
  const times = old.map((feed) => feed.shownAt).filter(Boolean);
  const age = times.length > 0 ? `Part of this page is ${since(Math.min(...times))} old` : "The page is not complete";
  const message = old.length > 0 ? `${age}, because ${old[0].excuse()}.` : "";
  if (notice.textContent !== message) notice.textContent = message;
  notice.hidden = !message;
  element("probed").dataset.text = gate.shownAt ? `Health as of ${since(gate.shownAt)} ago` : "";
  const isOutOfTouch = old.some((feed) => !feed.waiting);
  main.classList.toggle("old", isOutOfTouch);
  document.title = [isOutOfTouch && "Out of date", health, "shardgate"].filter(Boolean).join(" · ");
}

/** @param {string} reason Empty if no credential has been refused. */
function askForToken(reason) {
  sessionStorage.removeItem("token");
  for (const feed of feeds) {
    feed.stop();
    feed.error = "";
    feed.shownAt = 0;
  }
  for (const part of main.children) part.replaceChildren();
  element("health").className = "";
  health = "";
  element("refusal").textContent = reason;
  [login.hidden, main.hidden, find.hidden, forget.hidden] = [false, true, true, true];
  element("token").focus();
}

function openAddress() {
  find.value = new URLSearchParams(location.hash.slice(1)).get("find") ?? "";
  getSelection()?.removeAllRanges();
  for (const feed of feeds) feed.restart();
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  const token = element("token").value.trim();
  element("token").value = "";
  if (!/^[!-~]+$/.test(token)) return askForToken("A token has only ASCII characters, and no spaces.");
  sessionStorage.setItem("token", token);
  openAddress();
});
forget.addEventListener("click", () => askForToken(""));
find.addEventListener("input", () => {
  const address = `#${new URLSearchParams(find.value ? { find: find.value } : {})}`;
  // One search is one step in the browser's history.
  history[location.hash.startsWith("#find=") ? "replaceState" : "pushState"](null, "", address);
  view.restart();
});
addEventListener("hashchange", ({ oldURL, newURL }) => {
  /** @param {string} url */
  const subject = (url) => {
    const address = new URLSearchParams(new URL(url).hash.slice(1));
    return ["cluster", "id", "shard"].map((key) => address.get(key)).join();
  };
  if (subject(oldURL) !== subject(newURL) && !newURL.includes("all=")) scrollTo(0, 0);
  openAddress();
});
// A row that moved between the press and the release would lose the click.
addEventListener("pointerdown", ({ button }) => {
  isPointerDown = button === 0;
});
for (const type of ["pointerup", "pointercancel", "blur"]) {
  addEventListener(type, () => {
    isPointerDown = false;
  });
}
// A hidden tab shows only its title, which needs no view.
document.addEventListener("visibilitychange", () => {
  if (!login.hidden) return;
  if (document.hidden) view.stop();
  else for (const feed of feeds) feed.restart();
});
setInterval(show, 250);
openAddress();
