// Small helpers for the DOM. Whatever the user or the model wrote enters the page as text nodes alone.

const CHUNK_CHARACTERS = 1000;

export const $ = (selector, within = document) => within.querySelector(selector);

export function element(tag, properties = {}, children = []) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

/** Appends text, tinted if it was drafted.
 *
 * A browser lays out a whole block again when its text grows, so code and thinking are cut into chunks of lines.
 */
export function appendText(parent, text, drafted) {
  if (!parent.matches("pre, .thought")) return appendInline(parent, text, drafted);
  for (const line of linesOf(text)) {
    const last = parent.lastChild;
    const full = last?.lastChild.textContent.endsWith("\n") && last.textContent.length >= CHUNK_CHARACTERS;
    if (!last || full) parent.append(element("span", { className: "chunk" }));
    appendInline(parent.lastChild, line, drafted);
  }
}

export const linesOf = text => text.match(/[^\n]+\n?|\n/g) ?? [];

function appendInline(parent, text, drafted) {
  const last = parent.lastChild;
  if (drafted && last?.className === "drafted") last.firstChild.appendData(text);
  else if (!drafted && last instanceof Text) last.appendData(text);
  else parent.append(drafted ? element("span", { className: "drafted" }, [text]) : text);
}

/** Makes `old` equal to `fresh` and keeps the nodes that are alike, so that a selection, a scroll or a click survives. */
export function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return old;
  if (!old.cloneNode().isEqualNode(fresh.cloneNode())) {
    old.replaceWith(fresh);
    return fresh;
  }
  const olds = [...old.childNodes], freshes = [...fresh.childNodes];
  freshes.forEach((child, index) => olds[index] ? patch(olds[index], child) : old.append(child));
  for (const child of olds.slice(freshes.length)) child.remove();
  return old;
}

/** Copies text, and says so on the button. */
export async function copy(text, button) {
  let copied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {  // a page on plain HTTP has no clipboard API, unless it is on localhost
    const field = element("textarea", { value: text, readOnly: true, className: "offscreen" });
    document.body.append(field);
    field.select();
    copied = document.execCommand("copy");
    field.remove();
    button.focus();
  }
  button.textContent = copied ? "Copied" : "Not copied";
  setTimeout(() => button.textContent = "Copy", 1500);
}

/** Keeps `pane` scrolled to the end as `content` grows, unless the user has scrolled up. Returns a way to go there. */
export function followEnd(pane, content) {
  let following = true, top = 0;
  const follow = () => {
    if (following) pane.scrollTop = pane.scrollHeight;
    top = pane.scrollTop;
  };
  pane.addEventListener("scroll", () => {
    if (pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8) following = true;
    else if (pane.scrollTop < top) following = false;
    top = pane.scrollTop;
  });
  content.addEventListener("click", ({ target }) => following &&= !target.closest("summary"));
  const observer = new ResizeObserver(follow);
  for (const watched of [pane, content]) observer.observe(watched);
  return () => {
    following = true;
    follow();
  };
}
