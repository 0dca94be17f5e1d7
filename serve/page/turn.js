// Shows one turn: a message and its reply.

import { $, appendText, copy } from "./dom.js";
import { thumbnail } from "./images.js";
import { MarkdownView } from "./markdown.js";
import { textOf } from "./store.js";

export class TurnView {
  /** Adds it to the end of the conversation. */
  constructor(turn, onRetry) {
    this.turn = turn;
    this.root = $("#turns").appendChild($("#turn").content.firstElementChild.cloneNode(true));
    this.answer = new MarkdownView($(".answer", this.root));
    $(".question", this.root).textContent = turn.question;
    $(".copy-reply", this.root).onclick = ({ target }) => copy(textOf(turn.answer), target);
    $(".retry", this.root).onclick = onRetry;
    for (const part of ["thought", "answer"]) for (const piece of turn[part]) this.append(part, ...piece);
    this.showImages();
    this.showNotes();
  }

  append(part, text, drafted) {
    const fold = $("details", this.root);
    if (part === "thought") {
      fold.hidden = false;
      appendText($(".thought", fold), text, drafted);
    } else {
      if (!$(".answer", this.root).firstChild) fold.open = false;
      this.answer.append(text, drafted);
    }
  }

  showImages() {
    $(".images", this.root).replaceChildren(...this.turn.images.map(image => thumbnail(image)));
  }

  /** `status` stands in for the turn's own while its reply is under way. */
  showNotes(status = this.turn.status) {
    for (const [note, text] of Object.entries({ status, speed: this.turn.speed, error: this.turn.error })) {
      const line = $(`.${note}`, this.root);
      if (line.textContent !== text) line.textContent = text;
    }
  }
}
