// A browser opens six connections to a host for all its tabs together. Answers queue for five of
// them, which leaves one for the figures, the list and a new tab's files.
// Tabs tell each other their tickets, since a page on plain HTTP has no Web Locks.

const MAX_ANSWERS = 5;
const ROLL_CALL_MS = 1000;
const MAX_MISSED_CALLS = 5; // A tab that has crashed cannot give its tickets back.

const channel = new BroadcastChannel("connections");
const tab = Math.random();
const mine = new Map(); // from a ticket to the function that lets it start
const others = new Map(); // by tab

// Runs `work` when its turn comes. A stop while it waits rejects the promise.
export async function withConnection(work, signal) {
  const ticket = Math.max(Date.now(), ...tickets()) + 1 + tab;
  try {
    await new Promise((resolve, reject) => {
      signal.throwIfAborted();
      signal.addEventListener("abort", () => reject(signal.reason));
      mine.set(ticket, resolve);
      announce();
    });
    return await work();
  } finally {
    mine.delete(ticket);
    announce();
  }
}

function tickets() {
  return [...mine.keys(), ...[...others.values()].flatMap((other) => other.tickets)];
}

function admit() {
  const oldest = tickets().sort((a, b) => a - b);
  for (const ticket of oldest.slice(0, MAX_ANSWERS)) mine.get(ticket)?.();
}

function announce(isRollCall = false) {
  channel.postMessage({ tab, tickets: [...mine.keys()], isRollCall });
  admit();
}

channel.addEventListener("message", ({ data }) => {
  others.set(data.tab, { tickets: data.tickets, missedCalls: 0 });
  if (data.isRollCall) announce();
  else admit();
});
setInterval(() => {
  if (!mine.size) return;
  for (const [id, other] of others) if (++other.missedCalls > MAX_MISSED_CALLS) others.delete(id);
  announce(true);
}, ROLL_CALL_MS);
addEventListener("pagehide", () => {
  mine.clear();
  announce();
});
announce(true);
