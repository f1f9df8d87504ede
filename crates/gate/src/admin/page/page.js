// Keeps the page's sections current. The gate renders and escapes them.

/** @param {string} id */
const element = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));
const [find, forget, login, problem] = ["find", "forget", "login", "problem"].map(element);

/** The milliseconds between two fetches of each section. Fetching `gate` probes every shard. */
const INTERVALS = { migrations: 1000, gate: 5000 };
const TIMEOUT = 20000;

/** Why each section that is out of date could not be fetched. @type {Map<string, string>} */
const problems = new Map();
let polling = new AbortController();

function showProblems() {
  problem.textContent = [...problems.values()][0] ?? "";
  problem.hidden = problems.size === 0;
}

/** @param {string} reason Empty if no credential has been tried. */
function askForToken(reason) {
  polling.abort();
  sessionStorage.removeItem("token");
  for (const id of Object.keys(INTERVALS)) element(id).replaceChildren();
  problems.clear();
  if (reason) problems.set("login", reason);
  showProblems();
  [login.hidden, find.hidden, forget.hidden] = [false, true, true];
  element("token").focus();
}

/**
 * Replaces only the parts that have changed, and none in which text is selected, so that a reader can copy from it.
 * @param {Element} section
 * @param {string} markup
 */
function update(section, markup) {
  const fresh = [...new DOMParser().parseFromString(markup, "text/html").body.children];
  if (fresh.length !== section.children.length) return section.replaceChildren(...fresh);
  const selection = getSelection();
  for (const [index, part] of [...section.children].entries()) {
    const isSelected = selection?.toString() && part.contains(selection.anchorNode);
    if (!isSelected && !part.isEqualNode(fresh[index])) part.replaceWith(fresh[index]);
  }
}

/**
 * @param {string} id
 * @param {AbortSignal} stop
 */
async function refresh(id, stop) {
  const token = sessionStorage.getItem("token");
  const query = new URLSearchParams(location.hash.slice(1));
  query.set("find", find.value);
  const response = await fetch(`v1/ui/${id}?${query}`, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.any([stop, AbortSignal.timeout(TIMEOUT)]),
  });
  if (!response.ok) {
    /** @type {{message: string}} */
    const { message } = await response.json();
    if (response.status !== 401 && response.status !== 403) throw new Error(message);
    if (response.status === 403 || message.includes("certificate")) return askForToken(message);
    return askForToken(token ? "The gate does not accept this token." : "");
  }
  update(element(id), await response.text());
  [login.hidden, find.hidden, forget.hidden] = [true, false, !token];
  problems.delete(id);
}

function restart() {
  polling.abort();
  polling = new AbortController();
  problems.delete("login");
  const stop = polling.signal;
  Object.entries(INTERVALS).forEach(async ([id, interval]) => {
    while (!stop.aborted && !document.hidden) {
      await refresh(id, stop).catch((error) => {
        if (!stop.aborted) problems.set(id, `This is out of date, because the gate cannot be read: ${error.message}`);
      });
      showProblems();
      await new Promise((resolve) => setTimeout(resolve, interval));
    }
  });
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  const token = element("token").value.trim();
  element("token").value = "";
  if (!/^[!-~]+$/.test(token)) return askForToken("A token has only ASCII characters, and no spaces.");
  sessionStorage.setItem("token", token);
  restart();
});
forget.addEventListener("click", () => askForToken(""));

let typing = 0;
find.addEventListener("input", () => {
  history.replaceState(null, "", location.pathname);
  clearTimeout(typing);
  typing = window.setTimeout(restart, 200);
});
addEventListener("hashchange", () => {
  scrollTo(0, 0);
  restart();
});
// A hidden tab costs the gate nothing.
document.addEventListener("visibilitychange", () => login.hidden && restart());
restart();
