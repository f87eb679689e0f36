// What the planner chose for one model, and why.

import { bar, byId, element, number } from "./dom.js";

const MEMORY_PARTS = {
  weights: "weights",
  kv_cache: "KV cache",
  compute: "compute",
  prompt_cache: "prompt cache",
  requests: "requests",
  other: "other",
};

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(2)} GiB` : `${number(bytes / 2 ** 20)} MiB`;
}

function value(plan, name) {
  const chosen = name in MEMORY_PARTS ? size(plan.memory.host[name]) : plan[name];
  if (typeof chosen === "boolean") return chosen ? "on" : "off";
  if (typeof chosen === "number") return number(chosen);
  return Array.isArray(chosen) ? chosen.map((each) => each.toLocaleString("en")).join(", ") : (chosen ?? "");
}

function memoryBar(title, pool) {
  const parts = Object.entries(MEMORY_PARTS).map(([name, label]) => [name, label, pool[name]]);
  return bar(title, parts, pool.budget, size);
}

export function showPlan(plan) {
  byId("machine").textContent = plan.machine_summary;
  byId("summary").textContent = plan.model_summary;
  const { host, devices } = plan.memory;
  byId("memory").replaceChildren(memoryBar("RAM", host), ...devices.map((pool) => memoryBar(pool.name, pool)));
  const rows = Object.entries(plan.reasons).map(([name, reason]) =>
    element("tr", "", ...[name, value(plan, name), reason].map((text) => element("td", "", text))),
  );
  byId("reasons").replaceChildren(...rows);
  byId("notes").replaceChildren(...plan.notes.map((note) => element("li", "", note)));
}
