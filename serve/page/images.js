// Images: reading them, showing them, and encoding them for a request. A chat names each as { id, name }.

import { element } from "./dom.js";

const SHOWN_TYPES = /^image\/(png|jpeg|webp|gif|bmp)$/;  // not SVG, which would be a document of this origin

/** The images of the chats that this page has opened, by id: { type, bytes }. One may be missing from storage. */
export const files = new Map();
/** The ids of those that the server has refused. They are left out of later requests. */
export const refused = new Set();
const urls = new Map();

export const newId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");
export const imagesOf = chat => [...chat.turns, chat.draft].flatMap(message => message.images);
export const sendable = ({ id }) => files.has(id) && !refused.has(id);

/** Copies a file, which may be moved or changed afterwards. */
export async function readImage(file) {
  const id = newId(), type = SHOWN_TYPES.test(file.type) ? file.type : "application/octet-stream";
  files.set(id, { type, bytes: await file.arrayBuffer() });
  return { id, name: file.name };
}

function blobOf(id) {
  const { type, bytes } = files.get(id);
  return new Blob([bytes], { type });
}

export function thumbnail(image, remove) {
  const { id, name } = image;
  if (files.has(id) && !urls.has(id)) urls.set(id, URL.createObjectURL(blobOf(id)));
  const view = element("div", { className: "thumbnail", title: name });
  view.append(element("img", { alt: name, ...(urls.has(id) && { src: urls.get(id) }) }));
  if (!sendable(image)) view.append(element("small", {}, ["Left out"]));
  if (remove) view.append(element("button", { type: "button", ariaLabel: `Remove ${name}`, onclick: remove }, ["×"]));
  return view;
}

/** The image as a data URL. With `side`, it is a JPEG of at most so many pixels a side, if that is smaller. */
export async function dataUrl({ id }, side) {
  const original = blobOf(id), small = side && await scaled(original, side).catch(() => null);
  const reader = new FileReader();
  reader.readAsDataURL(small && small.size < original.size ? small : original);
  await new Promise(done => reader.onloadend = done);
  return reader.result;
}

async function scaled(blob, side) {
  const bitmap = await createImageBitmap(blob), scale = Math.min(1, side / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map(length => Math.max(1, Math.round(length * scale)));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);  // the server also puts white behind transparency
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return new Promise(done => canvas.toBlob(done, "image/jpeg", 0.9));
}
