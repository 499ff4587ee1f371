// One run as a turn of a chat: its messages, its tool calls, and how it ended.
import { isAtWork, path, send } from "../lib/api.js";
import { count, duration, json, percent, spelt, tokensOf, usd } from "../lib/format.js";
import { useAction, useLoad } from "../lib/loading.js";
import { html, useEffect, useState } from "../lib/preact.js";
import { link } from "../lib/router.js";
import { useTurn } from "../lib/turns.js";
import { named, t } from "../lib/words.js";
import { Badge, Code, Status } from "./controls.js";
import { Icon } from "./icon.js";
import { Markdown } from "./markdown.js";
import { Arguments, Pause } from "./pause.js";
import { Empty, Failure, Loaded, Notice } from "./states.js";

const SHOWN_MESSAGES = 100;

/** `bare` leaves out what the run's own screen has already: its figures, its pauses and its failure. */
export function Turn({ first, isLast, isFollowed, onRun, bare }) {
  const { turn, drafts, progress, refresh } = useTurn(first, isLast || isFollowed);
  const { run, messages } = turn;
  const [shown, setShown] = useState(SHOWN_MESSAGES);
  useEffect(() => void onRun?.(run), [run.status]);
  const isWorking = isAtWork(run);
  const said = messages.findLast((message) => message.role === "assistant")?.text;
  const partial = !isWorking && !drafts.length && run.status !== "completed" && run.partial !== said && run.partial;
  const isBlank = !(isWorking || messages.length || partial || run.status === "completed");
  const message = (each) => html`<${Message} key=${each.seq ?? each.step} message=${each} run=${run} />`;

  return html`<article class="turn" aria-busy=${isWorking}>
    ${messages.length > shown &&
    html`<button onClick=${() => setShown(shown + SHOWN_MESSAGES)}>${t("show.earlier")}</button>`}
    ${[...messages.slice(-shown), ...drafts].map(message)} ${partial && html`<${Markdown} text=${partial} />`}
    ${run.status === "completed" && run.output !== said && html`<${Output} run=${run} />`}
    ${isWorking && html`<${Working} run=${run} progress=${progress} />`}
    ${bare && isBlank && html`<${Empty} icon="runs" title=${t("run.result.none")}>${t("run.result.none.hint")}<//>`}
    ${!bare && html`<${Outcome} run=${run} canGoOn=${isLast} onChange=${refresh} />`}
    ${!bare && !isWorking && html`<${Account} run=${run} model=${messages.findLast((each) => each.model)?.model} />`}
  </article>`;
}

function Message({ message, run }) {
  if (message.role === "notice") return html`<${Notice}>${message.text}<//>`;
  if (message.role === "user") {
    return html`<div class="said">
      ${message.images.map((source) => html`<img src=${source} alt=${t("image")} />`)}${message.text}
    </div>`;
  }
  if (!(message.text || message.reasoning || message.calls?.length)) return null;
  return html`<div class="reply">
    ${message.reasoning &&
    html`<details class="reasoning">
      <summary><${Icon} name="chevron" />${t("chat.reasoning")}</summary>
      <p class="prose">${message.reasoning}</p>
    </details>`}
    ${message.text && html`<${Markdown} text=${message.text} />`}
    ${message.calls?.map((call) => html`<${Call} key=${call.step} call=${call} run=${run} />`)}
  </div>`;
}

function Call({ call, run }) {
  const isOpen = call.status === "pending" || call.status === "running";
  const isWaiting = run.status === "paused";
  const status = !isOpen || isAtWork(run) ? call.status : isWaiting ? "waiting" : "unfinished";
  const gist = Object.values(call.arguments).map((value) => json(value).slice(0, 200)).join(", ");
  return html`<details class="call">
    <summary>
      <${Icon} name="chevron" />
      <b class="mono clip">${spelt(call.name)}</b>
      <span class="mono muted clip grow">${spelt(gist)}</span>
      ${call.decision && html`<${Badge} family="decided" value=${call.decision.choice} />`}
      <${Status} value=${status} />
    </summary>
    <div class="stack">
      <${Arguments} values=${{ ...call.arguments, ...call.decision?.arguments }} />
      ${call.result != null && html`<${Code} text=${call.result} />`}
      <a href=${link(["runs", run.id], { step: call.step })}>${t(call.is_cut ? "call.whole" : "call.open")}</a>
    </div>
  </details>`;
}

function Working({ run, progress }) {
  const share = progress?.total ? progress.done / progress.total : null;
  return html`<p class="working" role="status">
    <span class="dots"><i /><i /><i /></span>
    ${share == null
      ? named("status", run.status)
      : html`${named("progress", progress.what)} <progress value=${share} aria-label=${progress.what} /> ${percent(share)}`}
  </p>`;
}

function Output({ run }) {
  const isText = typeof run.output === "string";
  const report = useLoad(!isText && path`/studio/runs/${run.id}/report`);
  if (isText) return html`<${Markdown} text=${run.output} />`;
  return html`<${Loaded} from=${report}>
    ${({ markdown }) => (markdown ? html`<${Markdown} text=${markdown} />` : html`<${Code} text=${json(run.output)} />`)}
  <//>`;
}

/** What a run that has not completed needs from a person. */
export function Outcome({ run, canGoOn, onChange }) {
  const isAtLimit = run.status === "stopped" && ["steps", "tool_calls", "tokens", "usd", "seconds"].includes(run.cause);
  const resuming = useAction(async () => {
    await send(path`/runs/${run.id}/resume`, isAtLimit ? { budget: doubled(run.budget) } : {});
    onChange();
  });
  if (run.status === "paused" && run.parent) return null; // its top-level run asks for it
  if (run.status === "paused") {
    return run.pauses.map((pause) => html`<${Pause} key=${pause.id} pause=${pause} run=${run.id} onDecided=${onChange} />`);
  }
  if (run.status === "cancelled") {
    return run.pauses.map((pause) => html`<${Notice} tone="warn" title=${pause.name}>${pause.reason}<//>`);
  }
  if (run.status !== "failed" && run.status !== "stopped") return null;
  return html`
    <${Notice} tone=${run.status === "failed" ? "bad" : "warn"} title=${named("status", run.status)}>
      <p class="prose">${run.reason}</p>
      ${canGoOn && run.served &&
      html`<button disabled=${resuming.isBusy} onClick=${resuming.start}>${t(isAtLimit ? "run.raise" : "run.resume")}</button>`}
    <//>
    <${Failure} of=${resuming} />
  `;
}

function doubled(budget) {
  return Object.fromEntries(Object.entries(budget).map(([name, most]) => [name, most && most * 2]));
}

function Account({ run, model }) {
  return html`<footer class="account">
    ${run.status === "cancelled" && html`<${Status} value="cancelled" />`} ${model && html`<span>${model}</span>`}
    <span>${duration(run.usage.seconds)}</span>
    <span>${t("unit.tokens", { n: count(tokensOf(run.usage)) })}</span>
    <span>${usd(run.usage.usd)}</span>
    <a href=${link(["runs", run.id])}>${t("run.timeline")}</a>
    <a href=${link(["runs", run.id, "context"])}>${t("run.context")}</a>
  </footer>`;
}
