// Spares the reader a sign-in that is not needed, and otherwise says why the last one has ended.

const RECEIPT = "__Host-allot-receipt=";

const next = document.getElementById("next").value;
// A page on another master has sent the reader here: see `withHandover` in live.js.
const handover = location.hash.startsWith("#ticket=") && new URLSearchParams(location.hash.slice(1));
if (handover) history.replaceState(null, "", location.pathname + location.search);

async function isSignedIn() {
  const response = await fetch("/ui/session", { method: "HEAD", redirect: "manual" });
  return response.type !== "opaqueredirect";
}

function explain(text) {
  Object.assign(document.getElementById("ended"), { textContent: text, hidden: false });
}

async function resume() {
  // A link from another site arrives without the cookie. A request from this page has it.
  if (await isSignedIn()) return location.replace(next + location.hash);
  const own = document.cookie.split("; ").find((it) => it.startsWith(RECEIPT));
  const receipt = handover ? handover.get("receipt") : own?.slice(RECEIPT.length);
  if (!receipt) return;
  // A receipt is a token's id, the session's end in microseconds, and a signature.
  const until = new Date(receipt.split(".")[1] / 1000);
  if (until <= new Date()) return explain(`Your sign-in expired at ${until.toLocaleString()}.`);
  if (handover) {
    const response = await fetch(location.pathname, { method: "POST", body: handover });
    if (!response.ok) return explain("Another master leads now. Sign in again to go on.");
    if (await isSignedIn()) return location.replace(next);
  }
  explain("Your sign-in has ended, because its token has expired or was revoked.");
}

// Without an answer from the master, the form is all there is to offer.
if (location.search) resume().catch(() => {});
