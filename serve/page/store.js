// Keeps chats in the browser.
//
// IndexedDB has every chat and its images, for all tabs. A tab's sessionStorage has its fields, the key among them, and
// the text of its own chat: that write is synchronous, so it holds the last token before a reload.
//
// A chat is { id, turns, draft: { question, images }, imageSide }, and a turn is { id, question, images, attempt,
// thought, answer, speed, status, error }. A thought and an answer are lists of [text, drafted].

import { files, imagesOf, newId } from "./images.js";

const NAME = `jgdn ${location.pathname}`;  // servers under different prefixes share an origin

export const newChat = () => ({ id: newId(), turns: [], draft: { question: "", images: [] }, imageSide: null });
export const isEmpty = chat => !(chat.turns.length || chat.draft.question || chat.draft.images.length);
export const textOf = pieces => pieces.map(([text]) => text).join("");
export const hasReply = turn => turn.thought.length + turn.answer.length > 0;

const result = request => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

let database;

/** Runs `work` on the two stores in one transaction, and resolves once that is committed. */
async function transact(work) {
  database ??= result(Object.assign(indexedDB.open(NAME, 1), {
    onupgradeneeded: ({ target }) => ["chats", "images"].forEach(name => target.result.createObjectStore(name)),
  }));
  const transaction = (await database).transaction(["chats", "images"], "readwrite");
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  return (await Promise.all([work(transaction.objectStore("chats"), transaction.objectStore("images")), committed]))[0];
}

/** Whether `chat` has every reply that `stored` has. If not, another tab has taken the same chat elsewhere. */
function covers(chat, stored) {
  return stored.turns.every((old, index) => {
    const turn = chat.turns[index];
    if (!hasReply(old)) return true;
    if (turn?.id !== old.id) return false;
    return turn.attempt > old.attempt || ["thought", "answer"].every(part => textOf(turn[part]).startsWith(textOf(old[part])));
  });
}

/** Stores a chat and its images. Where it would overwrite another tab's replies, it becomes a chat of its own. */
export function saveChat(chat) {
  return transact(async (chats, images) => {
    const stored = await result(chats.get(chat.id));
    if (stored && !covers(chat, stored)) chat.id = newId();
    if (isEmpty(chat)) chats.delete(chat.id);
    else chats.put({ ...chat, savedAt: Date.now() }, chat.id);
    const ids = imagesOf(chat).map(({ id }) => id), known = new Set(await result(images.getAllKeys()));
    for (const id of ids) if (files.has(id) && !known.has(id)) images.put(files.get(id), id);
    if (stored && imagesOf(stored).some(({ id }) => !ids.includes(id))) await dropUnusedImages(chats, images);
  });
}

export function deleteChat(id) {
  return transact((chats, images) => {
    chats.delete(id);
    return dropUnusedImages(chats, images);
  });
}

async function dropUnusedImages(chats, images) {
  const used = new Set((await result(chats.getAll())).flatMap(imagesOf).map(({ id }) => id));
  for (const id of await result(images.getAllKeys())) if (!used.has(id)) images.delete(id);
}

/** All chats, the latest first. */
export const listChats = () => transact(async chats => (await result(chats.getAll())).sort((a, b) => b.savedAt - a.savedAt));

export function loadImages(chat) {
  return transact(async (_, images) => {
    for (const { id } of imagesOf(chat)) {
      const file = files.get(id) ?? await result(images.get(id));
      if (file) files.set(id, file);
    }
  });
}

export function saveTab(chat, fields) {
  for (const state of [{ chat, fields }, { chatId: chat.id, fields }]) {
    try {
      return sessionStorage.setItem(NAME, JSON.stringify(state));
    } catch { /* it is full, or off */ }
  }
}

/** What this tab had before a reload: { chat, fields }. */
export async function loadTab() {
  let state = {};
  try {
    state = JSON.parse(sessionStorage.getItem(NAME)) ?? {};
    if (state.chatId) state.chat = await transact(chats => result(chats.get(state.chatId)));
    if (state.chat) await loadImages(state.chat);
  } catch { /* storage is off, and the first save will say so */ }
  return { chat: state.chat ?? newChat(), fields: state.fields ?? {} };
}
