// A streaming chat with the chosen model.

import { byId, setText } from "./dom.js";
import { recordPromptRate } from "./live.js";
import { modelLabel } from "./models.js";
import { setPictures, startPictures, waitingPictures, withPictures } from "./pictures.js";
import { Refusal, chatChunks } from "./server.js";
import { keep } from "./tab.js";
import { addChunk, newTurn, turnView } from "./turn.js";

// The browser often shares its cores with the model, and drawing each token would slow both.
const DRAW_MS = 150;

let turns = [];
// The model that answers next.
let partner = null;
// Aborts the reply in progress, if there is one.
let running = null;
// The end of the chat stays in view, unless the reader has scrolled away from it.
let isAtEnd = true;

export function setPartner(model) {
  partner = model;
  byId("chat").hidden = !model;
  byId("attach").hidden = !model?.plan.projector;
  if (model) setText(byId("partner"), modelLabel(model));
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement === byId("stop")) byId("message").focus();
  byId("stop").hidden = !running;
  byId("send").ariaDisabled = byId("turns").ariaBusy = Boolean(running);
}

function follow() {
  if (isAtEnd) byId("turns").scrollTop = byId("turns").scrollHeight;
}

/** Ends a turn early. Without an answer it leaves the chat, where it could spoil every later one. */
function interrupt(turn, why) {
  turn.interruption = why;
  if (turn.answer) return;
  turns.pop();
  byId("message").value = [turn.question, byId("message").value].filter(Boolean).join("\n\n");
  setPictures([...(turn.pictures ?? []), ...waitingPictures()]);
}

function problemText(error) {
  if (!(error instanceof Refusal)) return "The connection to the server failed.";
  const isFull = error.code === "context_length_exceeded" && turns.length > 1;
  return isFull ? `${error.message} Earlier turns count too; New chat drops them.` : error.message;
}

function history() {
  return turns
    .filter(({ answer }) => answer)
    .flatMap(({ question, pictures, answer }) => [
      { role: "user", content: withPictures(question, pictures) },
      { role: "assistant", content: answer },
    ]);
}

async function send(question, pictures) {
  const message = { role: "user", content: withPictures(question, pictures) };
  const request = { model: partner.name, messages: [...history(), message] };
  const turn = newTurn(question, pictures, partner);
  const { node, draw } = turnView(turn);
  const redraw = () => {
    draw();
    follow();
  };
  turns.push(turn);
  setText(byId("refusal"), "");
  byId("turns").append(node);
  isAtEnd = true;
  follow();
  setRunning(new AbortController());
  const drawing = setInterval(redraw, DRAW_MS);
  try {
    for await (const chunk of chatChunks(request, running.signal)) addChunk(turn, chunk);
    if (turn.timings?.prompt_per_second) recordPromptRate(request.model, turn.timings.prompt_per_second);
  } catch (error) {
    const wasStopped = running.signal.aborted;
    // "New chat" may have dropped the turn.
    if (turns.includes(turn)) interrupt(turn, wasStopped ? "Stopped." : problemText(error));
    if (!turns.includes(turn)) node.remove();
    if (!wasStopped && !turn.answer) setText(byId("refusal"), turn.interruption);
  }
  clearInterval(drawing);
  redraw();
  setRunning(null);
}

function restore() {
  const kept = keep("chat", () => ({ turns, draft: byId("message").value, pictures: waitingPictures() }));
  setPictures(kept?.pictures ?? []);
  turns = kept?.turns ?? [];
  byId("message").value = kept?.draft ?? "";
  const last = turns.at(-1);
  if (last && !last.finish && !last.interruption) interrupt(last, "Stopped when the page was left.");
  byId("turns").replaceChildren(...turns.map((turn) => turnView(turn).node));
}

export function startChat() {
  const [form, box, log] = [byId("chat-form"), byId("message"), byId("turns")];
  restore();
  startPictures();
  log.onscroll = () => (isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40);
  new ResizeObserver(follow).observe(log);
  form.onsubmit = (event) => {
    event.preventDefault();
    box.focus();
    const [question, pictures] = [box.value, waitingPictures()];
    if (running || !(question.trim() || pictures.length)) return;
    box.value = "";
    setPictures([]);
    send(question, pictures);
  };
  // A refusal can put the text back between the two clicks of a double click.
  byId("send").onclick = (event) => {
    if (event.detail > 1) event.preventDefault();
    box.focus();
  };
  box.onkeydown = (event) => {
    if (event.isComposing) return;
    if (event.key === "Escape") running?.abort();
    if (event.key !== "Enter" || event.shiftKey) return;
    event.preventDefault();
    if (!event.repeat) form.requestSubmit();
  };
  byId("stop").onclick = () => {
    running.abort();
    box.focus();
  };
  byId("clear").onclick = () => {
    running?.abort();
    turns = [];
    log.replaceChildren();
    setText(byId("refusal"), "");
    box.focus();
  };
}
