// Keeps a page up to date: fetches it again, and patches only what differs, so that focus,
// scrolling and typed text stay. It also follows the leader to another master, shows times in the
// reader's zone, and copies commands. Every page works without this.

const INTERVAL = 1500;
// A page that does not refresh itself checks on its master and its sign-in this often.
const CHECK_INTERVAL = 5000;
const LONGEST_INTERVAL = 15000;
const PATIENCE = 10000;
const PROBE_PATIENCE = 2000;
const TYPING_PAUSE = 250;
const RECEIPT = "__Host-allot-receipt=";

const main = document.getElementById("main");
const isLive = main.hasAttribute("data-live");
const toggle = document.getElementById("live");
const stale = document.getElementById("stale");

// Updates are held while the reader has text selected.
let isHeld = false;
let isPaused = false;
let failures = 0;
let freshAt = new Date();
let isUtc = stored("zone") === "UTC";
let timer;
let request;

const keyOf = (node) => node.getAttribute?.("id") ?? node.getAttribute?.("data-key") ?? null;
const isAtEnd = (log) => log.scrollHeight - log.scrollTop - log.clientHeight < 8;

// A browser may refuse storage. The choice then lasts for this page only.
function stored(key, value) {
  try {
    return value === undefined ? localStorage.getItem(key) : localStorage.setItem(key, value);
  } catch {
    return null;
  }
}

const localZone = Intl.DateTimeFormat().resolvedOptions().timeZone;
const zone = () => (isUtc ? "UTC" : localZone);

// `2026-03-01 14:30:00`, in the chosen zone.
function written(time) {
  const shifted = new Date(time - (isUtc ? 0 : time.getTimezoneOffset() * 60000));
  return shifted.toISOString().slice(0, 19).replace("T", " ");
}

function showTimes(root) {
  const today = written(new Date()).slice(0, 11);
  for (const time of root.querySelectorAll("time")) {
    const text = written(new Date(time.dateTime));
    time.title = `${text} ${zone()}`;
    if (time.matches(".clock")) time.textContent = text.replace(today, "");
  }
}

function offerZones() {
  const button = document.getElementById("switch-zone");
  const showZone = () => {
    document.getElementById("zone").textContent = zone();
    button.textContent = isUtc ? "Use local time" : "Use UTC";
    for (const field of main.querySelectorAll("input[name=zone]")) field.value = zone();
    showTimes(main);
  };
  button.hidden = localZone === "UTC";
  button.addEventListener("click", () => {
    isUtc = !isUtc;
    stored("zone", isUtc ? "UTC" : "local");
    showZone();
  });
  showZone();
}

async function copy(button) {
  const command = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(command.textContent);
  } catch {
    // A page without TLS has no clipboard, unless it is on this machine.
    getSelection().selectAllChildren(command);
    if (!document.execCommand("copy")) return;
    getSelection().removeAllRanges();
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), INTERVAL);
}

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  // Leave the controls alone, and also a log that the reader has scrolled back.
  const isLog = old.matches("pre.log");
  if (old.matches("form, button.copy") || (isLog && !isAtEnd(old))) return;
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
  const text = problem ? `${problem} This page is from ${written(freshAt).slice(11)}.` : "";
  if (stale.textContent !== text) stale.textContent = text;
}

// Whether a leader answers at `master`. A follower redirects to its leader, and fails without one.
// An image is the only answer from another origin whose success a page may see.
function reachesLeader(master) {
  return new Promise((resolve) => {
    const icon = new Image();
    icon.onload = () => resolve(true);
    icon.onerror = () => resolve(false);
    icon.src = `//${master}/ui/assets/icon.svg?${Math.random()}`;
    setTimeout(resolve, PROBE_PATIENCE, false);
  });
}

const ownReceipt = () => document.cookie.split("; ").find((it) => it.startsWith(RECEIPT))?.slice(RECEIPT.length);

// This page's address, with what signs the reader in at another hostname: see sign-in.js. A
// fragment survives redirects, and is sent to no server.
function withHandover() {
  const here = location.pathname + location.search;
  const receipt = ownReceipt();
  const { ticket } = main.dataset;
  if (!receipt || !ticket) return here;
  return `${here}#${new URLSearchParams({ ticket, receipt })}`;
}

// Leaves for another master if that reaches a leader, and this page's own does not.
async function followLeader() {
  const others = main.dataset.masters.split(" ").filter(Boolean);
  if (others.length === 0 || (await reachesLeader(location.host))) return;
  const probe = async (master) => ((await reachesLeader(master)) ? master : Promise.reject());
  const found = await Promise.any(others.map(probe)).catch(() => null);
  if (found) location.replace(`//${found}${withHandover()}`);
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
    const response = await fetch(isLive ? location.href : "/ui/session", { redirect: "manual", signal });
    // Another master leads, the sign-in has ended, or the page's subject has moved to the history.
    if (response.type === "opaqueredirect") {
      history.replaceState(null, "", withHandover());
      return location.reload();
    }
    const text = await response.text();
    const page = new DOMParser().parseFromString(text, "text/html");
    const fresh = page.getElementById("main");
    if (fresh) Object.assign(main.dataset, fresh.dataset);
    // The page's task, job or other subject no longer exists, and the response says so.
    const isGone = response.status === 404 && fresh;
    if (!response.ok && !isGone) {
      const why = fresh?.querySelector(".problem p")?.textContent ?? `${text.trim().slice(0, 200)}.`;
      problem = `Not up to date: ${why}`;
    } else if (!isLive) {
      // There is nothing to patch.
    } else if (isAsked || getSelection().isCollapsed || !main.contains(getSelection().anchorNode)) {
      const focused = document.activeElement;
      showTimes(fresh);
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
  if (problem) followLeader();
  const interval = isLive || problem ? INTERVAL : CHECK_INTERVAL;
  timer = setTimeout(refresh, Math.min(interval * 1.5 ** failures, LONGEST_INTERVAL));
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
  show("");
}

function start() {
  document.documentElement.classList.add("scripted");
  const section = document.querySelector(".top [aria-current]");
  if (section) section.parentNode.scrollLeft = section.offsetLeft - innerWidth / 2;
  main.addEventListener("click", ({ target }) => target.matches("button.copy") && copy(target));
  document.addEventListener("visibilitychange", () => refresh());
  addEventListener("pagehide", () => request?.abort());
  offerZones();
  followLogs(main);
  if (isLive) keepLive();
  timer = setTimeout(refresh, isLive ? INTERVAL : CHECK_INTERVAL);
}

const address = location.pathname + location.search;
const handover = location.hash.startsWith("#ticket=") && new URLSearchParams(location.hash.slice(1));
if (handover) history.replaceState(null, "", address);
if (handover && main.dataset.ticket && handover.get("receipt") !== ownReceipt()) {
  // This page was made for another session, whose cookie this host still had.
  document.body.replaceChildren();
  location.replace(`/ui/sign-in?${address}#${handover}`);
} else {
  start();
}
