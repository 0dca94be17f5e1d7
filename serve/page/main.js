// The page's state, which is the open chat and the reply under way, and what each control does to it.

import { Composer } from "./composer.js";
import { $, element, followEnd } from "./dom.js";
import { explain } from "./errors.js";
import { newId, refused, sendable } from "./images.js";
import { describeModel, streamReply } from "./reply.js";
import * as store from "./store.js";
import { TurnView } from "./turn.js";

const FIELDS = { temperature: "value", limit: "value", key: "value", thinking: "checked", tint: "checked" };
const SAVE_MS = 1000;  // between saves, while text streams or is typed
const NO_REPLY = { speed: "", error: "", status: "Stopped before the end." };  // what a reload in mid-reply finds

let chat;
let views = [];  // of its turns, and after them of a message that failed
let running = null;  // { controller, ended }
let saveTimer = null;
let warnedOfStorage = false;

const composer = new Composer({ onSend: send, onChange: save, onProblem: notify });
const scrollToEnd = followEnd($("main"), $("#turns"));

function notify(text, undo) {
  $("#notice").hidden = !text;
  $("#notice span").textContent = text;
  $("#undo").hidden = !undo;
  $("#undo").onclick = () => {
    notify("");
    undo();
  };
}

// Saving

function saveTab() {
  store.saveTab(chat, Object.fromEntries(Object.entries(FIELDS).map(([id, property]) => [id, $(`#${id}`)[property]])));
}

async function save({ now = false } = {}) {
  if (!now) return void (saveTimer ??= setTimeout(save, SAVE_MS, { now: true }));
  clearTimeout(saveTimer);
  saveTimer = null;
  saveTab();
  try {
    await store.saveChat(chat);
  } catch {
    if (!warnedOfStorage) notify("This browser's storage is full or off. Images and earlier chats may not survive a reload.");
    warnedOfStorage = true;
  }
}

// Sending

/** The settings for a request, or null after pointing at one that is not valid. */
function readSettings() {
  const invalid = $("#settings :invalid");
  if (invalid) {
    $("#settings").showPopover();
    invalid.reportValidity();
    return null;
  }
  const number = id => $(id).value === "" ? null : Number($(id).value);
  return { temperature: number("#temperature"), limit: number("#limit"), thinking: $("#thinking").checked };
}

function send() {
  const { question } = chat.draft, images = chat.draft.images.filter(sendable);
  const settings = !running && (question.trim() || images.length) && readSettings();
  if (!settings) return;
  composer.show(chat.draft = { question: "", images: [] });
  start({ id: newId(), question, images, attempt: 0 }, settings);
}

/** Asks again for the last reply. A message that got none is back in the box, and is sent from there. */
function retry() {
  composer.focus();
  if (views.length > chat.turns.length) return send();
  const settings = !running && readSettings();
  if (!settings) return;
  const replaced = chat.turns.pop();
  start({ ...replaced, attempt: replaced.attempt + 1 }, settings, replaced);
}

function start(message, settings, replaced) {
  const turn = { ...message, ...NO_REPLY, thought: [], answer: [] }, controller = new AbortController();
  for (const view of views.splice(chat.turns.length)) view.root.remove();
  chat.turns.push(turn);
  views.push(new TurnView(turn, retry));
  notify("");
  scrollToEnd();
  save({ now: true });
  setRunning({ controller, ended: receive(views.at(-1), settings, controller.signal, replaced) });
}

/** Streams the last turn's reply into its view. Whatever arrives is kept, however the stream ends. */
async function receive(view, settings, signal, replaced) {
  const { turn } = view;
  view.root.ariaBusy = true;
  view.showNotes("Waiting for the model…");
  try {
    await streamReply(chat, settings, signal, pieces => {
      for (const piece of pieces) view.append(...piece);
      view.showNotes("");
      save();
    });
  } catch (error) {
    if (!signal.aborted) {
      Object.assign(turn, { status: "", error: explain(error, chat.turns.length > 1) });
      if (!store.hasReply(turn) && !replaced) returnToBox(chat.turns.pop());
      if (error.images) views.forEach(each => each.showImages());
      if (error.status === 401) askForKey(error);
    }
  }
  if (replaced && !store.hasReply(turn)) {  // a second try that gave nothing leaves the first reply in place
    chat.turns[chat.turns.length - 1] = { ...replaced, attempt: turn.attempt, error: turn.error };
    view.root.remove();
    view = views[views.length - 1] = new TurnView(chat.turns.at(-1), retry);
  }
  view.showNotes();
  save({ now: true });
  setRunning(null);
  view.answer.finish().then(() => view.root.ariaBusy = false);
  if (!$("#model").textContent && !turn.error) connect();
}

function returnToBox({ question, images }) {
  const { draft } = chat;
  chat.draft = { question: [question, draft.question].filter(Boolean).join("\n"), images: [...images, ...draft.images] };
  composer.show(chat.draft);
}

function setRunning(reply) {
  running = reply;
  // Stop appears beside Send, so the second click of a double click cannot land on it.
  $("#send").disabled = Boolean(running);
  $("#stop").hidden = !running;
}

async function stop() {
  running?.controller.abort();
  await running?.ended;
}

// Chats

function show(next) {
  chat = next;
  refused.clear();  // one too many for a chat may fit in another
  $("#turns").replaceChildren();
  views = chat.turns.map(turn => new TurnView(turn, retry));
  for (const view of views) view.answer.finish();
  composer.show(chat.draft);
  scrollToEnd();
}

/** Leaves the open chat, which is saved, for another. With `withDraft`, what is in the box comes along. */
async function open(next, { withDraft = false } = {}) {
  await stop();
  const left = chat, unsaved = saveTimer || withDraft;
  if (withDraft) [left.draft, next.draft] = [next.draft, left.draft];
  if (unsaved) save({ now: true });
  show(next);
  composer.focus();
  if (withDraft) save({ now: true });
  else saveTab();
}

async function startNewChat() {
  const left = chat;
  await open(store.newChat(), { withDraft: true });
  if (left.turns.length) notify("Started a new chat.", () => open(left, { withDraft: !chat.turns.length }));
}

async function listChats() {
  if (saveTimer) await save({ now: true });
  const chats = await store.listChats().catch(() => []);
  $("#chats ul").replaceChildren(...chats.map(stored => {
    const first = stored.turns[0] ?? stored.draft, title = (first.question.trim() || first.images[0]?.name || "…").slice(0, 100);
    return element("li", { ariaCurrent: stored.id === chat.id }, [
      element("button", { className: "quiet open", onclick: () => choose(stored) }, [title]),
      element("button", { className: "quiet", ariaLabel: `Delete ${title}`, onclick: () => remove(stored) }, ["Delete"]),
    ]);
  }));
}

async function choose(stored) {
  $("#chats").hidePopover();
  if (stored.id === chat.id) return;
  notify("");
  await store.loadImages(stored);
  await open(stored);
}

async function remove(stored) {
  const wasOpen = stored.id === chat.id, removed = wasOpen ? chat : stored;
  if (wasOpen) await open(store.newChat());
  await store.loadImages(removed);  // for Undo
  await store.deleteChat(removed.id);
  notify("Deleted the chat.", () => store.saveChat(removed).then(() => wasOpen && open(removed)));
  await listChats();
}

// The server

function askForKey(error) {
  $("#login").hidden = false;
  $("#refusal").textContent = explain(error);
  $("#key").focus();
}

async function connect() {
  try {
    $("#model").textContent = $("#model").title = (await describeModel()).id;
  } catch (error) {
    return error.status === 401 || !$("#login").hidden ? askForKey(error) : notify(explain(error));
  }
  if (!$("#login").hidden) composer.focus();
  $("#login").hidden = true;
  if (!running) for (const view of views) view.answer.finish();  // those that waited for the key
}

const restored = await store.loadTab();
for (const [id, value] of Object.entries(restored.fields)) if (id in FIELDS) $(`#${id}`)[FIELDS[id]] = value;
restored.chat.draft.question ||= $("#message").value;  // typed while the page loaded
show(restored.chat);
setRunning(null);
connect();

$("#stop").onclick = () => {
  stop();
  composer.focus();
};
$("#clear").onclick = startNewChat;
$("#dismiss").onclick = () => notify("");
$("#chats").ontoggle = ({ newState }) => newState === "open" && listChats();
$("#login").onsubmit = event => {
  event.preventDefault();
  $("#refusal").textContent = "";
  connect();
};
addEventListener("beforeunload", stop);  // or leaving would look like a failure
// A phone may discard a hidden tab with no further event.
for (const type of ["pagehide", "visibilitychange"]) addEventListener(type, () => saveTimer ? save({ now: true }) : saveTab());
