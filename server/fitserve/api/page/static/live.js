// Throughput and KV use, from the differences between polls.

import { bar, byId, element, number } from "./dom.js";

const POINTS = 60;
// Model name -> its last counts and its recent rates.
const histories = new Map();

const computedPrompt = (stats) => stats.prompt_tokens - stats.cached_prompt_tokens;

export function record({ name, stats }, seconds) {
  const last = histories.get(name) ?? { rates: Array(POINTS).fill({ output: 0, prompt: 0 }) };
  // The counts start again when a model is loaded again.
  const rate = (count) =>
    stats && last.stats ? Math.max(0, count(stats) - count(last.stats)) / (seconds - last.seconds) : 0;
  const now = { output: rate((counts) => counts.generated_tokens), prompt: rate(computedPrompt) };
  histories.set(name, { stats, seconds, rates: [...last.rates.slice(1), now] });
}

function figure(label, value, remark = "") {
  const details = [element("dd", "", value), element("dd", "quiet small", remark)];
  return element("div", "", element("dt", "quiet small", label), ...details);
}

function figures({ plan, stats }, now) {
  if (!stats) return [figure("Not loaded", "–", "It loads when a request names it.")];
  const { decode_tokens_per_s: decode, prefill_tokens_per_s: prefill } = plan.predicted;
  const prompt = figure("Prompt tokens/s", number(now.prompt), `${number(prefill)} predicted`);
  const running = figure("Running", number(stats.running), `${number(stats.waiting)} waiting`);
  if (plan.task !== "generate") return [prompt, running];
  const hits = Math.round((100 * stats.cached_prompt_tokens) / (stats.prompt_tokens || 1));
  const output = figure("Output tokens/s", number(now.output), `${number(decode)} predicted for one`);
  return [output, prompt, running, figure("Cache hits", `${hits}%`, "of prompt tokens")];
}

function drawChart(kind, rates) {
  const peak = Math.max(...rates);
  const points = rates.map((rate, second) => `${second},${98 - (94 * rate) / (peak || 1)}`).join(" ");
  const [area, line] = byId("chart").children;
  area.setAttribute("points", `0,100 ${points} ${POINTS - 1},100`);
  line.setAttribute("points", points);
  byId("chart-label").textContent = `The last minute, with a peak of ${number(peak)} ${kind} tokens/s`;
}

function kvBar(stats) {
  const parts = [
    ["kv_cache", "in use", stats.kv_used_tokens],
    ["prompt_cache", "kept for reuse", stats.kv_cached_tokens],
  ];
  return bar("KV cache, in tokens", parts, stats.kv_capacity_tokens, number);
}

export function showLive(model) {
  const { rates } = histories.get(model.name);
  const kind = model.plan.task === "generate" ? "output" : "prompt";
  byId("figures").replaceChildren(...figures(model, rates.at(-1)));
  drawChart(kind, rates.map((rate) => rate[kind]));
  byId("kv").replaceChildren(model.stats?.kv_capacity_tokens ? kvBar(model.stats) : "");
}
