// Calls to the HTTP API.
import { fromJson } from "./format.js";
import { t } from "./words.js";

export class ApiError extends Error {
  /** `status` is 0 if the server did not answer. */
  constructor(status, message, code) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

/** A template tag that escapes each value as one segment of a path. */
export function path(strings, ...values) {
  return String.raw(strings, ...values.map(encodeURIComponent));
}

/** Leaves out empty values. */
export function query(values) {
  const given = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

async function request(address, options) {
  let response, text;
  try {
    response = await fetch(`api${address}`, options);
    text = await response.text();
  } catch {
    throw new ApiError(0, t("server.gone"));
  }
  if (response.ok) return text;
  const { message, code } = JSON.parse(text).error;
  throw new ApiError(response.status, message, code);
}

export const getText = (address, signal) => request(address, { signal });
export const get = async (address, signal) => fromJson(await getText(address, signal));

export async function send(address, body = {}, method = "POST") {
  const headers = { "Content-Type": "application/json" };
  const text = await request(address, { method, headers, body: JSON.stringify(body) });
  return text ? fromJson(text) : null;
}

export const isAtWork = (run) => run.status === "running" || run.status === "queued";
export const isFinal = (run) => run.status === "completed" || run.status === "cancelled";
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
