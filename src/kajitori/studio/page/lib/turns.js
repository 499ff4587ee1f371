// Keeps one turn of a chat up to date: its messages from the journal, and the reply that is being written.
import { get, isFinal, path, sleep } from "./api.js";
import { useEffect, useState } from "./preact.js";
import { useStudio } from "./server.js";

const REST_MILLISECONDS = 1500;
const CHANGES = [
  "run.started",
  "message",
  "notice",
  "model.finished",
  "pause.decided",
  "tool.started",
  "tool.finished",
];

/**
 * Gives the `turn`, its `drafts`, the model's `progress`, and `refresh`. A draft is dropped when the journal
 * has its step, and is replaced whenever the stream is opened, so no text is shown twice.
 */
export function useTurn(first, isFollowed) {
  const { epoch } = useStudio();
  const [turn, setTurn] = useState(first);
  const [drafts, setDrafts] = useState({});
  const [progress, setProgress] = useState(null);
  const [attempt, setAttempt] = useState(0);

  useEffect(() => {
    if (isFinal(turn.run) || !(isFollowed || attempt)) return;
    const leaving = new AbortController();
    follow(turn.run.id, leaving.signal, { setTurn, setDrafts, setProgress });
    return () => leaving.abort();
  }, [isFollowed, attempt, epoch]);

  const written = new Set(turn.messages.map((message) => message.step));
  return {
    turn,
    drafts: Object.values(drafts).filter((draft) => !written.has(draft.step)),
    progress,
    refresh: () => setAttempt((count) => count + 1),
  };
}

async function follow(id, signal, view) {
  const read = inOrder(async () => {
    const turn = await get(path`/runs/${id}/messages`, signal);
    if (!signal.aborted) view.setTurn(turn);
    return turn;
  });
  while (!signal.aborted) {
    try {
      const hasEnded = await listen(id, (await read()).seq, signal, view, () => read().catch(() => null));
      if (hasEnded) {
        const { run } = await read();
        view.setDrafts({});
        view.setProgress(null);
        if (isFinal(run)) return;
      }
    } catch (error) {
      if (error.status !== 0) return; // the run has been deleted; a server that is away is tried again
    }
    await sleep(REST_MILLISECONDS); // a pause may be answered elsewhere
  }
}

/** Calls of the result never overlap, and those made during one share the next. */
function inOrder(work) {
  let last = Promise.resolve();
  let next = null;
  return () => {
    next ??= last = last
      .catch(() => null)
      .then(() => {
        next = null;
        return work();
      });
    return next;
  };
}

/** True once the run has come to rest, and false if the stream broke first. */
function listen(id, after, signal, view, onChange) {
  return new Promise((resolve) => {
    if (signal.aborted) return resolve(false);
    const source = new EventSource(path`api/runs/${id}/stream?after=${after}`);
    const on = (kind, hear) => source.addEventListener(kind, (event) => hear(JSON.parse(event.data)));
    const stop = () => close(false);
    const drafts = {};
    let frame = 0;
    function close(hasEnded) {
      source.close();
      cancelAnimationFrame(frame);
      signal.removeEventListener("abort", stop);
      resolve(hasEnded);
    }
    // Each drawing parses the whole reply, so deltas that come faster than frames share one.
    function write(draft) {
      drafts[draft.step] = draft;
      frame ||= requestAnimationFrame(() => {
        frame = 0;
        view.setDrafts((old) => ({ ...old, ...drafts }));
      });
    }
    const append = (field) => (delta) => {
      const draft = drafts[delta.step] ?? { step: delta.step, text: "", reasoning: "" };
      view.setProgress(null);
      write({ ...draft, [field]: draft[field] + delta.text });
    };
    on("reply", write);
    on("text.delta", append("text"));
    on("reasoning.delta", append("reasoning"));
    on("progress", view.setProgress);
    on("model.finished", () => view.setProgress(null));
    for (const kind of CHANGES) on(kind, onChange);
    on("end", () => close(true));
    source.addEventListener("error", stop);
    signal.addEventListener("abort", stop);
  });
}
