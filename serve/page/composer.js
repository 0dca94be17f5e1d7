// The message box, which edits a draft: { question, images }.

import { $ } from "./dom.js";
import { readImage, thumbnail } from "./images.js";

const box = $("#message");

export class Composer {
  #draft;
  #reading = Promise.resolve();

  /** `onChange` and `onProblem` hear of the user's edits, and of files that cannot be attached. */
  constructor({ onSend, onChange, onProblem }) {
    Object.assign(this, { onChange, onProblem });
    $("#compose").onsubmit = async event => {
      event.preventDefault();
      this.focus();
      await this.#reading;
      onSend();
    };
    box.oninput = () => {
      this.#draft.question = box.value;
      fit();
      onChange();
    };
    box.onkeydown = event => {
      // Safari ends a composition before the keydown of the Enter that confirms it, which only keyCode gives away.
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
      if (matchMedia("(pointer: coarse)").matches) return;  // a touch keyboard has no Shift+Enter to start a line
      event.preventDefault();
      $("#compose").requestSubmit();
    };
    box.onpaste = ({ clipboardData }) => {
      // A spreadsheet also offers a picture of the cells that were copied.
      if (!clipboardData.getData("text/plain")) this.#attach([...clipboardData.files]);
    };
    $("#attach").onclick = () => $("#files").click();
    $("#files").onchange = ({ target }) => {
      this.#attach([...target.files]);
      target.value = "";  // so that the same file can be chosen again
    };
    for (const type of ["dragover", "dragleave", "drop"]) {
      addEventListener(type, event => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        document.body.classList.toggle("dropping", type === "dragover");
        if (type === "drop") this.#attach([...event.dataTransfer.files]);
      });
    }
    addEventListener("resize", fit);
  }

  show(draft) {
    this.#draft = draft;
    box.value = draft.question;
    fit();
    this.#showImages();
  }

  focus() {
    box.focus();
  }

  #showImages() {
    $("#attached").replaceChildren(...this.#draft.images.map(image => thumbnail(image, () => {
      this.#setImages(this.#draft.images.filter(other => other !== image));
    })));
  }

  #setImages(images) {
    this.#draft.images = images;
    this.#showImages();
    this.focus();
    this.onChange({ now: true });
  }

  #attach(files) {
    this.#reading = this.#reading.then(async () => {
      for (const file of files) {
        const image = file.type.startsWith("image/") && await readImage(file).catch(() => null);
        if (image) this.#setImages([...this.#draft.images, image]);
        else this.onProblem(`“${file.name}” cannot be read as an image. PNG, JPEG, WebP, GIF and BMP files can be attached.`);
      }
    });
  }
}

/** Grows or shrinks the box to its text, up to the style sheet's limit. */
function fit() {
  const form = $("#compose");
  form.style.minHeight = `${form.offsetHeight}px`;  // or the conversation would scroll while the box is measured
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
  form.style.minHeight = "";
}
