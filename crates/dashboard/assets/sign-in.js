// Spares the reader a sign-in that is not needed, and otherwise says why the last one has ended.

const RECEIPT = "__Host-allot-receipt=";

const next = document.getElementById("next")?.value;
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
  const own = document.cookie.split("; ").find((it) => it.startsWith(RECEIPT))?.slice(RECEIPT.length);
  const receipt = handover ? handover.get("receipt") : own;
  // A handover replaces any other session that this host has. A refused one removes it.
  const answer = receipt !== own && (await fetch(location.pathname, { method: "POST", body: handover }));
  // A link from another site arrives without the cookie. A request from this page has it.
  if (await isSignedIn()) return location.replace(next + location.hash);
  if (!receipt) return;
  // A receipt is a token's id, the session's end in microseconds, and a signature.
  const until = new Date(receipt.split(".")[1] / 1000);
  if (until <= new Date()) return explain(`Your sign-in expired at ${until.toLocaleString()}.`);
  if (answer && !answer.ok) return explain("Your sign-in could not be brought to this master. Sign in again to go on.");
  explain("Your sign-in has ended: you signed out, or its token has expired or was revoked.");
}

// Without an answer from the master, the form is all there is to offer.
if (next && location.search) resume().catch(() => {});
