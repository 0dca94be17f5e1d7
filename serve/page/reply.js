// Asks the model for a turn's reply, and streams it into the turn.

import { Failure, call, eventsOf } from "./api.js";
import { explainCut, imagesRefused, isTooLarge } from "./errors.js";
import { dataUrl, refused, sendable } from "./images.js";
import { textOf } from "./store.js";

const IMAGE_SIDES = [2048, 1024, 512];  // tried in turn while the server, or a proxy, finds the request too large

export const describeModel = async () => (await (await call("v1/models")).json()).data[0];

/** Fills in the chat's last turn. `onUpdate` gets each batch of new [part, text, drafted]. */
export async function streamReply(chat, settings, signal, onUpdate) {
  const turn = chat.turns.at(-1), speed = speedometer();
  const response = await request(chat, settings, signal);
  let finish, usage;
  for await (const events of eventsOf(response)) {
    const choices = events.flatMap(event => event.choices ?? []), pieces = [];
    for (const { delta, drafted = false, finish_reason } of choices) {
      finish = finish_reason ?? finish;
      if (delta.reasoning) pieces.push(["thought", delta.reasoning, drafted]);
      if (delta.content) pieces.push(["answer", delta.content, drafted]);
    }
    for (const [part, text, drafted] of pieces) {
      const last = turn[part].at(-1);
      if (last?.[1] === drafted) last[0] += text;
      else turn[part].push([text, drafted]);
    }
    turn.speed = speed(choices.filter(choice => "drafted" in choice));  // that is on the one event of each token
    if (turn.speed) onUpdate(pieces);
    for (const event of events) {
      if (event.error) throw new Failure(response.status, event.error);
      usage = event.usage ?? usage;
    }
  }
  const model = finish === "length" && await describeModel().catch(() => ({}));
  const scaled = chat.imageSide && turn.images.length;
  turn.status = [
    scaled && `Images were sent at ${chat.imageSide} pixels at most, to fit this server's limit.`,
    /Left out/.test(response.headers.get("X-Jgdn-Warning")) && "The model was not shown some earlier images.",
    model && explainCut(usage, settings.limit, model.max_model_len),
  ].filter(Boolean).join(" ");
}

async function request(chat, { temperature, limit, thinking }, signal) {
  const images = chat.turns.map(turn => turn.images.filter(sendable));
  // A chat keeps the size that worked, so that its earlier images stay in the server's prefix cache.
  for (let side = chat.imageSide; ;) {
    const messages = [];
    for (const [index, turn] of chat.turns.entries()) {
      const parts = [];
      for (const image of images[index]) parts.push({ type: "image_url", image_url: { url: await dataUrl(image, side) } });
      messages.push(
        { role: "user", content: parts.length ? [...parts, { type: "text", text: turn.question }] : turn.question },
        { role: "assistant", content: textOf(turn.answer), reasoning: textOf(turn.thought) },
      );
    }
    const body = {
      messages: messages.slice(0, -1),
      stream: true,
      stream_options: { include_usage: true },
      temperature,
      max_completion_tokens: limit,
      chat_template_kwargs: { enable_thinking: thinking },
    };
    try {
      const response = await call("v1/chat/completions", body, signal);
      chat.imageSide = side;
      return response;
    } catch (error) {
      side = IMAGE_SIDES.find(smaller => smaller < (side ?? Infinity));
      if (isTooLarge(error) && side && images.flat().length) continue;
      const [, message, part] = /^messages\[(\d+)\]\.content\[(\d+)\]/.exec(error.param) ?? [];
      const named = images[message / 2]?.[part];
      if (named) error.images = imagesRefused(error, named, images.flat());
      for (const { id } of error.images ?? []) refused.add(id);
      throw error;
    }
  }
}

/** Returns a function that counts each batch of tokens as it arrives, and gives the line of figures so far. */
function speedometer() {
  const sent = performance.now();
  let first, tokens = 0, drafted = 0, line = "";
  return batch => {
    if (!batch.length) return line;
    const now = performance.now();
    tokens += batch.length;
    drafted += batch.filter(token => token.drafted).length;
    first ??= { at: now, tokens };
    const since = now > first.at ? first : { at: sent, tokens: 0 };  // a short reply can arrive in one batch
    return line = [
      `${tokens} tokens`,
      `${Math.round(1000 * (tokens - since.tokens) / (now - since.at))} tokens/s`,
      `${Math.round(100 * drafted / tokens)}% from drafts`,
      `first token in ${Math.round(first.at - sent)} ms`,
    ].join(" · ");
  };
}
