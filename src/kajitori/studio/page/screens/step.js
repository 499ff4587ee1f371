// One step of the timeline: what went in and came out, the exact request, and a fork from just before it.
import { getText, path, send } from "../lib/api.js";
import { asText, count, duration, fromJson, json, tokensOf, usd } from "../lib/format.js";
import { useAction, useLoad } from "../lib/loading.js";
import { html, useState } from "../lib/preact.js";
import { go, link } from "../lib/router.js";
import { useStudio } from "../lib/server.js";
import { named, t } from "../lib/words.js";
import { Badge, Code, Figures, IconButton, Label, Status } from "../parts/controls.js";
import { Icon } from "../parts/icon.js";
import { Arguments } from "../parts/pause.js";
import { Failure, Loaded, Notice } from "../parts/states.js";
import { useModel } from "./chat.js";

/** If it `delegates`, the labels that count are its sub-agent's, so its own are not shown. */
export function Step({ run, span, delegates, onClose }) {
  const events = useLoad(path`/runs/${span.run}/step?key=${span.step}`, { version: span.status });
  const number = span.kind === "model" && span.step.match(/^m(\d+)$/)?.[1];
  const spent = [
    [t("tokens.in"), count(span.input_tokens)],
    [t("tokens.out"), count(span.output_tokens)],
    [t("cost"), usd(span.usd)],
  ];
  const show = (found) => html`
    ${found.map((event) => html`<${Happening} key=${event.seq} event=${event} delegates=${delegates} />`)}
    ${number && html`<${Folded} title=${t("step.request")}><${Request} run=${span.run} number=${number} /><//>`}
    <${Folded} title=${t("step.events")}><${Code} text=${json(found)} /><//>
  `;

  return html`<aside class="step" aria-label=${t("step")} onKeyDown=${(event) => event.key === "Escape" && onClose()}>
    <header class="row">
      <h2 class="clip">${span.name}</h2>
      <span class="badge">${named("kind", span.kind)}</span><${Status} value=${span.status} />
      <span class="push" /><${IconButton} icon="close" label=${t("close")} onClick=${onClose} />
    </header>
    <div class="scroll stack">
      <${Figures} figures=${[[t("time"), duration(span.seconds)], ...(tokensOf(span) ? spent : [])]} />
      <div class="row wrap">
        ${span.run === run.id && !run.parent && html`<${Fork} run=${run} span=${span} />`}
        ${number && html`<a class="button" href=${link(["runs", span.run, "context"], { call: number })}>${t("run.context")}</a>`}
        ${span.child && html`<a class="button" href=${link(["runs", span.child])}>${t("step.child")}</a>`}
      </div>
      <${Loaded} from=${events}>${show}<//>
    </div>
  </aside>`;
}

function Happening({ event: { kind, data }, delegates }) {
  const section = (title, content) => html`<section class="stack tight"><h3>${title}</h3>${content}</section>`;
  if (kind === "gate.decided") {
    return section(t("step.gate"), html`<p><${Badge} family="gate" value=${data.then} /> ${data.reason}</p>`);
  }
  if (kind === "pause.decided") {
    const { choice, note } = data.decision;
    return section(t("step.decision"), html`<p><${Badge} family="decided" value=${choice} /> ${note}</p>`);
  }
  if (kind.endsWith(".failed")) return html`<${Notice} tone="bad"><p class="prose">${asText(data.error)}</p><//>`;
  if (kind.endsWith(".started") && Object.keys(data.arguments ?? {}).length) {
    return section(t("step.arguments"), html`<${Arguments} values=${data.arguments} />`);
  }
  if (kind === "model.finished") return section(t("step.reply"), data.message.parts.map(partOf));
  if (kind === "tool.finished" || (kind === "step.finished" && "result" in data)) {
    const result = html`<${Code} text=${data.text ?? asText(data.result)} />`;
    return section(t("step.result"), [result, !delegates && labelsOf(data)]);
  }
  if (kind === "child.finished" && data.labels?.length) return section(t("step.labels"), labelsOf(data));
  return null;
}

function labelsOf({ labels }) {
  return labels && html`<div class="chips">${labels.map((label) => html`<${Label} label=${label} />`)}</div>`;
}

function partOf(part) {
  if (part.name) return html`<${Code} text="${part.name}(${json(part.arguments ?? {})})" />`;
  return part.text ? html`<${Code} text=${part.text} />` : null;
}

/** Its content is made, and so loaded, only once it is opened. */
function Folded({ title, children }) {
  const [isOpen, setOpen] = useState(false);
  return html`<details onToggle=${(event) => setOpen(event.target.open)}>
    <summary><${Icon} name="chevron" />${title}</summary>
    ${isOpen && children}
  </details>`;
}

function Request({ run, number }) {
  const body = useLoad(path`/runs/${run}/requests/${number}`, { read: getText });
  return html`<${Loaded} from=${body}>
    ${(text) => html`
      <p class="muted">${t("step.request.hint")}</p>
      <${Code} text=${json(fromJson(text))} exact=${text} />
    `}
  <//>`;
}

function Fork({ run, span }) {
  const [isAsking, setAsking] = useState(false);
  const [model, modelSwitch] = useModel(useStudio().agents.find((agent) => agent.name === run.name));
  const [wouldRepeat, setWouldRepeat] = useState(false);
  const forking = useAction(async () => {
    try {
      const fork = await send(path`/runs/${run.id}/fork`, { at: span.seq - 1, model, repeat_effects: wouldRepeat });
      go(link(["runs", fork.id]));
    } catch (error) {
      if (error.code === "would_repeat") setWouldRepeat(true);
      throw error;
    }
  });
  // The second half of a double click must not agree to what the first has only just brought up.
  const start = (event) => event.detail < 2 && forking.start();
  return html`
    <button aria-expanded=${isAsking} onClick=${() => setAsking(!isAsking)}><${Icon} name="fork" />${t("step.fork")}</button>
    ${isAsking &&
    html`<div class="card stack fork">
      <p>${t(run.served ? "step.fork.hint" : "step.fork.not_served")}</p>
      <${Failure} of=${forking} />
      ${run.served &&
      html`<div class="row wrap">
        <button class="primary" disabled=${forking.isBusy} onClick=${start}>${t(wouldRepeat ? "step.fork.repeat" : "step.fork.start")}</button>
        ${modelSwitch}
      </div>`}
    </div>`}
  `;
}
