// Says why a call failed or a reply was cut, in the words of the page and not of the API.

import { Failure } from "./api.js";
import { $ } from "./dom.js";

const LABELS = { temperature: "Temperature", max_tokens: "Max tokens", max_completion_tokens: "Max tokens" };
const UNREACHABLE = "The server cannot be reached. Check that it is running, and try again.";
const BY_STATUS = {
  0: UNREACHABLE,
  413: "This is more than the server takes at once. Shorten the message, remove an image, or start a new chat.",
  429: "The server is busy. Try again in a moment.",
  502: UNREACHABLE,
  504: UNREACHABLE,
};

/** `error.images` are those that it refuses, and `hasHistory` says whether earlier turns were sent. */
export function explain(error, hasHistory = false) {
  if (!(error instanceof Failure)) return `The page failed: ${error.message}`;
  if (error.status === 401) return $("#key").value ? "That key was refused." : "This server needs an API key.";
  if (error.code === "connection_lost") return "The connection to the server was lost before the reply ended.";
  if (error.code === "context_length_exceeded") {
    const remedies = ["Shorten the message", $("#limit").value && "lower Max tokens", hasHistory && "start a new chat"];
    return `This does not fit in the model's context. ${remedies.filter(Boolean).join(", or ")}.`;
  }
  if (error.images?.length) return explainImages(error);
  if (Object.hasOwn(LABELS, error.param)) return `The server does not take this ${LABELS[error.param]}. Change it in Settings.`;
  return BY_STATUS[error.status] ?? (reason(error) || `The server answered with error ${error.status}.`);
}

/** The server's message, without the name of the field at its start or of the option at its end. */
function reason({ message, param }) {
  const text = message.replace(`${param}: `, "").replace(/ \(\w+_\w+\)/, "");
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/** Whether smaller images might pass: the request, or an image in it, has too many bytes or pixels. */
export const isTooLarge = error => error.status === 413 || /image is larger than|\d pixels/.test(error.message);

const takesNoImages = error => /is not supported/.test(error.message);

/** The images that a refusal rules out, given the one that it names and all that were sent. */
export function imagesRefused(error, named, sent) {
  if (takesNoImages(error)) return sent;
  return /images at most/.test(error.message) ? sent.slice(sent.indexOf(named)) : [named];
}

function explainImages(error) {
  const what = takesNoImages(error) ? "This model does not read images." : `“${error.images[0].name}” was refused. ${reason(error)}`;
  return `${what} Send again to go on without ${error.images.length > 1 ? `${error.images.length} images` : "it"}.`;
}

/** Why a reply ended at a length. `limit` is the user's Max tokens, and `context` the model's, if they are known. */
export function explainCut({ completion_tokens: tokens, total_tokens: total }, limit, context) {
  if (context && total >= context) return `Cut off: the conversation has filled the model's context of ${context} tokens. Start a new chat.`;
  if (tokens === limit) return "Cut off at Max tokens.";
  return `Cut off at ${tokens} tokens, the longest reply that this server gives. You can ask it to go on.`;
}
