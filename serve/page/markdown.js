// Shows a reply as Markdown while it streams. The server parses it (markdown.py), and this builds the elements.
//
// New text is shown at once as it is, and formatted when the server has answered. Only the blocks that may still
// change are sent, at a bounded rate, so the work is linear in the reply. Without a server the text stays plain.

import { call } from "./api.js";
import { $, appendText, copy, element, linesOf, patch } from "./dom.js";

const MAX_CHARACTERS = 2 ** 18;  // in one request, as in routes.py
const MIN_PAUSE_MS = 100, CHARACTERS_PER_MS = 10;  // between requests
const ENDS_IN_FENCE = /(```|~~~)\s*$/;

export class MarkdownView {
  #root;
  #text = "";  // all that follows the final blocks
  #drafted = [];  // for each of its characters
  #open = [];  // the elements that show it
  #tip = null;  // the one that takes new text
  #stale = false;
  #ended = false;
  #formatting = null;
  #endPause = () => {};

  constructor(root) {
    this.#root = root;
  }

  append(text, drafted) {
    this.#text += text;
    for (let i = 0; i < text.length; i++) this.#drafted.push(drafted);
    appendText(this.#ensureTip(), text, drafted);
    this.#stale = true;
    this.#formatting ??= this.#format();
  }

  /** Formats what is left, without a pause. */
  async finish() {
    this.#ended = true;
    this.#endPause();
    await (this.#formatting ??= this.#format());
  }

  async #format() {
    await null;  // the rest of this batch of tokens comes first
    while (this.#stale && this.#root.isConnected) {
      const whole = this.#text.length <= MAX_CHARACTERS, text = this.#text.slice(0, MAX_CHARACTERS);
      this.#stale = false;
      try {
        const { blocks } = await (await call("page/markdown", { text })).json();
        this.#show(blocks);
        this.#stale ||= !whole && blocks.some(block => block.final);
      } catch {
        this.#stale = true;  // for the next token, or the next `finish`
        if (this.#ended) break;
      }
      if (this.#ended) continue;
      await new Promise(done => setTimeout(this.#endPause = done, Math.max(MIN_PAUSE_MS, text.length / CHARACTERS_PER_MS)));
    }
    this.#formatting = null;
  }

  #show(blocks) {
    let shown = 0, final = 0;
    const old = this.#open;
    this.#open = [];
    for (const block of blocks) {
      const start = shown;
      shown += block.source.length;
      const fresh = build(block.element, tinter(block.source, this.#drafted.slice(start, shown)));
      const node = old.length ? patch(old.shift(), fresh) : this.#root.appendChild(fresh);
      if (block.final) final = shown;
      else this.#open.push(node);
    }
    for (const node of old) node.remove();

    this.#tip = blocks.length ? tipOf(this.#open.at(-1), blocks.at(-1).source) : null;
    if (shown < this.#text.length) appendRuns(this.#ensureTip(), this.#text.slice(shown), this.#drafted.slice(shown));
    this.#text = this.#text.slice(final);
    this.#drafted.splice(0, final);
  }

  #ensureTip() {
    if (!this.#tip) this.#open.push(this.#tip = this.#root.appendChild(element("p")));
    return this.#tip;
  }
}

/** The element in which the text that follows this block most likely belongs, or null for a new paragraph. */
function tipOf(node, source) {
  while (node.lastChild?.matches?.("ul, ol, li, blockquote, p, figure, pre")) node = node.lastChild;
  if (node.matches("pre")) return ENDS_IN_FENCE.test(source) ? null : node;
  if (source.endsWith("\n") || node.matches("hr, .table")) return null;
  if (source.endsWith(" ")) appendText(node, " ", false);  // the parser drops it
  return node;
}

function appendRuns(parent, text, drafted) {
  for (let start = 0, end = 1; start < text.length; end++) {
    if (end < text.length && drafted[end] === drafted[start]) continue;
    appendText(parent, text.slice(start, end), drafted[start]);
    start = end;
  }
}

/** Returns a function that appends a block's pieces of text in turn, each tinted as its place in the source was. */
function tinter(source, drafted) {
  let cursor = 0;
  return (parent, text) => {
    for (const line of linesOf(text)) {
      const found = source.indexOf(line.trimEnd(), cursor);  // not there if it had an escape or an entity
      if (found >= 0) cursor = found + line.trimEnd().length;
      appendRuns(parent, line, found < 0 ? [] : drafted.slice(found, found + line.length));
    }
  };
}

function build({ tag, children, href, start, align, language }, appendTinted) {
  const link = href && { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  const node = element(tag, { ...link, ...(start !== undefined && { start }), ...(align && { align }) });
  for (const child of children) {
    if (typeof child === "string") appendTinted(node, child);
    else node.append(build(child, appendTinted));
  }
  if (tag === "table") return element("div", { className: "table" }, [node]);
  if (tag !== "pre") return node;
  const button = element("button", { className: "quiet", ariaLabel: "Copy code" }, ["Copy"]);
  button.onclick = () => copy($("pre", button.closest("figure")).textContent.replace(/\n$/, ""), button);
  return element("figure", {}, [element("figcaption", {}, [element("span", {}, [language]), button]), node]);
}
