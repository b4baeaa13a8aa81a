// The server's live figures, from /metrics.

const POLL_MS = 1000;
const PATIENCE_MS = 5000;

export async function watchFigures() {
  for (let last = null; ; await new Promise((resolve) => setTimeout(resolve, POLL_MS))) {
    if (document.hidden) {
      last = null;
      continue;
    }
    const now = await read().catch(() => null);
    const figures = now ? describe(now, last) : {};
    for (const cell of document.querySelectorAll("#figures dd")) {
      cell.textContent = figures[cell.id] ?? "–";
    }
    document.getElementById("offline").hidden = Boolean(now);
    last = now;
  }
}

async function read() {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch("metrics", { cache: "no-store", signal });
  if (!response.ok) return null;
  // Each figure is the sum over the replicas.
  const samples = { seconds: performance.now() / 1000, engines: 0 };
  for (const line of (await response.text()).split("\n")) {
    const [name] = line.split(/[{ ]/, 1);
    samples[name] = (samples[name] ?? 0) + Number(line.slice(line.lastIndexOf(" ")));
    if (name === "vllm:kv_cache_usage_perc") samples.engines += 1;
  }
  return samples.engines ? samples : null;
}

function describe(now, last) {
  const grown = (name) => Math.max(now[name] - last[name], 0); // A restart resets the counters.
  const whole = (value) => Math.round(value).toLocaleString("en");
  const queries = now["vllm:prefix_cache_queries_total"];
  const usage = (100 * now["vllm:kv_cache_usage_perc"]) / now.engines;
  return {
    rate: last && whole(grown("vllm:generation_tokens_total") / grown("seconds")),
    running: whole(now["vllm:num_requests_running"]),
    waiting: whole(now["vllm:num_requests_waiting"]),
    cache: usage > 0 && usage < 0.1 ? "<0.1%" : `${usage.toFixed(1)}%`,
    hits: queries ? `${whole((100 * now["vllm:prefix_cache_hits_total"]) / queries)}%` : null,
    memory: `${whole(now["multigraft:adapter_memory_bytes"] / 1e6)} MB`,
  };
}
