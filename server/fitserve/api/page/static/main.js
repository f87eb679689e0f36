// Polls the server and shows the chosen model.

import { startChat } from "./chat.js";
import { byId, element } from "./dom.js";
import { record, showLive } from "./live.js";
import { showPlan } from "./plan.js";
import { call, key, setKey } from "./server.js";

const POLL_MS = 1000;

let models = [];
let chosen = null;
let drawn = "";

function tab({ name }) {
  const button = element("button", "plain", name);
  button.ariaPressed = name === chosen;
  button.onclick = () => {
    chosen = name;
    show();
  };
  return button;
}

function show() {
  const model = models.find(({ name }) => name === chosen) ?? models[0];
  document.querySelector("main").hidden = !model;
  if (!model) return;
  chosen = model.name;
  showLive(model);
  // Drawing what has not changed would take away the reader's selection and focus.
  const drawing = JSON.stringify([chosen, models.map(({ name }) => name), model.plan]);
  if (drawing === drawn) return;
  drawn = drawing;
  byId("models").replaceChildren(...models.map(tab));
  byId("chat").hidden = model.plan.task !== "generate";
  showPlan(model.plan);
}

function showHealth(state) {
  const badge = byId("health");
  if (badge.textContent !== state) badge.textContent = badge.dataset.state = state;
}

async function refresh() {
  try {
    const stats = await (await call("stats", { signal: AbortSignal.timeout(10 * POLL_MS) })).json();
    models = stats.models;
    for (const model of models) record(model, performance.now() / 1000);
    byId("key-form").hidden = true;
    showHealth(stats.health);
  } catch (error) {
    if (error.status !== 401) return showHealth("unreachable");
    byId("key-prompt").textContent = key() ? "That is not one of this server's keys." : "This server needs an API key.";
    byId("key-form").hidden = false;
    return showHealth("locked");
  }
  show();
}

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  byId("key").value = "";
  refresh();
};
startChat(() => chosen);

for (;;) {
  // Asking without a key would only fill the server's log with refusals.
  if (!document.hidden && byId("key-form").hidden) await refresh();
  await new Promise((wake) => setTimeout(wake, POLL_MS));
}
