// Markdown as elements. They are built from the parser's tokens, so no text of a model's is ever read as HTML.

import { element } from "./dom.js";
import markdownIt from "./markdown-it.esm.min.mjs";

const parser = markdownIt({ html: false, breaks: true, linkify: true });
// Any other link stays the text that it was written as.
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

function link(href, ...children) {
  const attributes = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  return Object.assign(element("a", "", ...children), attributes);
}

function opened(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  // The paragraphs of a tight list are hidden.
  const made = document.createElement(token.hidden ? "span" : token.tag);
  if (token.attrGet("start") !== null) made.start = token.attrGet("start");
  if (token.attrGet("style")) made.style.textAlign = token.attrGet("style").replace("text-align:", "");
  return made;
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return built(token.children);
    case "fence":
    case "code_block":
      return element("pre", "", element("code", "", token.content));
    case "code_inline":
      return element("code", "", token.content);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return document.createElement(token.tag);
    // Fetching a picture would let a reply send the chat to another host.
    case "image":
      return link(token.attrGet("src"), token.content || token.attrGet("src"));
    default:
      return token.content;
  }
}

function built(tokens) {
  const open = [new DocumentFragment()];
  for (const token of tokens) {
    if (token.nesting > 0) open.push(open.at(-1).appendChild(opened(token)));
    else if (token.nesting < 0) open.pop();
    else open.at(-1).append(leaf(token));
  }
  return open[0];
}

export const markdownBlocks = (text) => [...built(parser.parse(text, {})).childNodes];
