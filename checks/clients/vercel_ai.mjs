// The Vercel AI SDK at its defaults, which send earlier replies as `item_reference`.
import assert from "node:assert/strict";
import { createOpenAI } from "@ai-sdk/openai";
import { embed, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const sent = [];
const recording = (url, request) => (sent.push(request.body), fetch(url, request));
const [small, large] = process.argv.slice(2).map((baseURL) => createOpenAI({ baseURL, apiKey: "none", fetch: recording }));

const messages = [];
for (const [country, capital, ask] of [
  ["France", "Paris", generateText],
  ["Italy", "Rome", streamText],
  ["Japan", "Tokyo", generateText],
]) {
  messages.push({ role: "user", content: `What is the capital of ${country}?` });
  const result = await ask({ model: small("chat"), messages, temperature: 0, maxOutputTokens: 30, maxRetries: 0 });
  assert.match(await result.text, new RegExp(capital));
  messages.push(...(await result.response).messages);
}
assert.equal(sent.at(-1).match(/"item_reference"/g).length, 2);

const weather = tool({
  description: "The weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => `17 degrees in ${city}`,
});
const prompt = "What is the weather in Oslo?";
const used = streamText({ model: large("tools"), prompt, tools: { get_weather: weather }, temperature: 0, stopWhen: stepCountIs(3) });
assert.match(await used.text, /17/);

const { embedding } = await embed({ model: small.embedding("embed"), value: prompt });
assert.equal(embedding.length, 384);
