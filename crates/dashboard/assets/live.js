// Keeps a page up to date: fetches it again, and patches only what differs, so that focus,
// scrolling and typed text stay. Every page works without this.

const INTERVAL = 1500;
const LONGEST_INTERVAL = 15000;
const PATIENCE = 10000;
const TYPING_PAUSE = 250;

const main = document.getElementById("main");
const toggle = document.getElementById("live");
const stale = document.getElementById("stale");

// Updates are held while the reader has text selected.
let isHeld = false;
let isPaused = false;
let failures = 0;
let freshAt = new Date();
let timer;
let request;

const keyOf = (node) => node.getAttribute?.("id") ?? node.getAttribute?.("data-key") ?? null;
const isAtEnd = (log) => log.scrollHeight - log.scrollTop - log.clientHeight < 8;

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  // Leave the filter form alone, and also a log that the reader has scrolled back.
  const isLog = old.matches("pre.log");
  if (old.matches("form") || (isLog && !isAtEnd(old))) return;
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
  if (isLog) old.scrollTop = old.scrollHeight;
}

function patchChildren(parent, fresh) {
  const wanted = new Set([...fresh.childNodes].map(keyOf));
  const keyed = new Map();
  for (const child of [...parent.childNodes]) {
    const key = keyOf(child);
    if (key !== null && wanted.has(key)) keyed.set(key, child);
    else if (key !== null) child.remove();
  }
  let next = parent.firstChild;
  for (const child of [...fresh.childNodes]) {
    const key = keyOf(child);
    const match = key === null ? next : keyed.get(key);
    keyed.delete(key);
    if (match?.nodeName === child.nodeName && keyOf(match) === key) {
      if (match === next) next = next.nextSibling;
      else parent.insertBefore(match, next);
      patch(match, child);
    } else {
      parent.insertBefore(child, next);
      followLogs(child);
    }
  }
  while (next) {
    const surplus = next;
    next = next.nextSibling;
    surplus.remove();
  }
}

function followLogs(root) {
  if (root.nodeType !== Node.ELEMENT_NODE) return;
  for (const log of [root, ...root.querySelectorAll("pre.log")]) {
    if (log.matches("pre.log")) log.scrollTop = log.scrollHeight;
  }
}

function show(problem) {
  const state = isPaused || isHeld ? "Paused" : problem ? "Stale" : "Live";
  toggle.textContent = toggle.dataset.state = state;
  toggle.title = isPaused ? "Resume updates" : "Pause updates";
  const text = problem ? `${problem} This page is from ${freshAt.toLocaleTimeString()}.` : "";
  if (stale.textContent !== text) stale.textContent = text;
}

// `isAsked` marks a refresh that the reader caused, which happens even while updates are paused.
async function refresh(isAsked = false) {
  clearTimeout(timer);
  if (!isAsked && (isPaused || document.hidden)) return;
  request?.abort();
  const own = (request = new AbortController());
  let problem = "";
  isHeld = false;
  try {
    const signal = AbortSignal.any([own.signal, AbortSignal.timeout(PATIENCE)]);
    const response = await fetch(location.href, { redirect: "manual", signal });
    // Another master leads, or the sign-in has ended.
    if (response.type === "opaqueredirect") return location.reload();
    const text = await response.text();
    const page = new DOMParser().parseFromString(text, "text/html");
    const fresh = page.getElementById("main");
    // The page's task, job or other subject no longer exists, and the response says so.
    const isGone = response.status === 404 && fresh;
    if (!response.ok && !isGone) {
      const why = fresh?.querySelector(".problem p")?.textContent ?? `${text.trim().slice(0, 200)}.`;
      problem = `Not up to date: ${why}`;
    } else if (isAsked || getSelection().isCollapsed || !main.contains(getSelection().anchorNode)) {
      const focused = document.activeElement;
      patchChildren(main, fresh);
      // Moving a row takes the focus from it.
      if (focused?.isConnected && focused !== document.activeElement) {
        focused.focus({ preventScroll: true });
      }
      document.title = page.title;
      freshAt = new Date();
    } else {
      isHeld = true;
    }
  } catch {
    if (own.signal.aborted) return;
    problem = "The master does not answer.";
  }
  failures = problem ? failures + 1 : 0;
  show(problem);
  timer = setTimeout(refresh, Math.min(INTERVAL * 1.5 ** failures, LONGEST_INTERVAL));
}

function applyFilters(form) {
  const isDefault = (name) => form.elements[name].selectedIndex === 0;
  const fields = [...new FormData(form)].filter(([name, value]) => value && !isDefault(name));
  const query = new URLSearchParams(fields).toString();
  history.replaceState(null, "", location.pathname + (query && `?${query}`));
  for (const chip of form.querySelectorAll("a.chip")) {
    chip.search = new URLSearchParams(fields.filter(([name]) => name !== chip.dataset.name));
  }
  refresh(true);
}

function keepLive() {
  toggle.hidden = false;
  toggle.addEventListener("click", () => {
    isPaused = !isPaused;
    if (isPaused) request?.abort();
    show("");
    refresh();
  });
  document.addEventListener("visibilitychange", () => refresh());
  addEventListener("pagehide", () => request?.abort());
  let typing;
  main.addEventListener("input", ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(() => applyFilters(target.form), TYPING_PAUSE);
  });
  addEventListener("keydown", (event) => {
    const search = document.getElementById("q");
    if (event.key !== "/" || !search || event.target.matches("input, select")) return;
    event.preventDefault();
    search.select();
    search.focus();
  });
  followLogs(main);
  show("");
  timer = setTimeout(refresh, INTERVAL);
}

// A link from another site arrives without the cookie, even if the reader has signed in. A request
// from this page has it.
async function skipSignIn(next) {
  const response = await fetch(next, { method: "HEAD", redirect: "manual" }).catch(() => null);
  if (response && response.type !== "opaqueredirect") location.replace(next + location.hash);
}

document.documentElement.classList.add("scripted");
const section = document.querySelector(".top [aria-current]");
if (section) section.parentNode.scrollLeft = section.offsetLeft - innerWidth / 2;
if (main?.hasAttribute("data-live")) keepLive();
if (document.getElementById("next") && location.search) skipSignIn(document.getElementById("next").value);
