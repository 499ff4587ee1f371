// A question that a run has for a person, with the answers that it takes.
import { path, send } from "../lib/api.js";
import { asText, moment, spelt } from "../lib/format.js";
import { useAction } from "../lib/loading.js";
import { html, useState } from "../lib/preact.js";
import { parsed } from "../lib/schema.js";
import { useStudio } from "../lib/server.js";
import { named, t } from "../lib/words.js";
import { Field } from "./form.js";
import { Failure } from "./states.js";

const NEED_MORE = ["edit", "reject"]; // these open a form before anything is sent

export function Arguments({ values }) {
  const entries = Object.entries(values);
  if (!entries.length) return null;
  return html`<dl class="arguments">
    ${entries.map(([name, value]) => html`<dt>${spelt(name)}</dt><dd>${spelt(asText(value))}</dd>`)}
  </dl>`;
}

/** `run` is the id of the top-level run. */
export function Pause({ pause, run, onDecided, children }) {
  const { refresh } = useStudio();
  const [opened, setOpened] = useState(null);
  const [note, setNote] = useState("");
  const [answer, setAnswer] = useState("");
  const [edits, setEdits] = useState({});

  const deciding = useAction(async (choice) => {
    const decision = { choice };
    if (choice === "edit") decision.arguments = changed(pause.arguments, edits);
    if (choice === "reject") decision.note = note;
    if (choice === "answer" || (choice === "happened" && answer)) decision.result = answer;
    const isApproval = pause.kind === "approval" || pause.kind === "hold";
    const after = isApproval
      ? await send(path`/approvals/${pause.id}`, decision)
      : await send(path`/runs/${run}/resume`, { decision: { ...decision, pause: pause.id } });
    refresh();
    onDecided(after);
  });
  function button(text, act, isMain) {
    // The second half of a double click would land on the question that has moved up into this one's place.
    const onClick = (event) => event.detail < 2 && act();
    return html`<button key=${text} class=${isMain && "primary"} disabled=${deciding.isBusy} onClick=${onClick}>${text}</button>`;
  }
  const offer = (choice, place) =>
    button(t(pause.kind === "diverged" && choice === "happened" ? "choice.without" : `choice.${choice}`), () => (NEED_MORE.includes(choice) ? setOpened : deciding.start)(choice), !place);
  const editor = ([name, value], place) => html`<${Field}
    label=${spelt(name)}
    takesFocus=${!place}
    value=${edits[name] ?? asText(value)}
    onInput=${(text) => setEdits({ ...edits, [name]: text })}
  />`;
  const answerLabel = { input: t("pause.answer"), unknown_outcome: t("pause.result") }[pause.kind];

  return html`<section class="pause" aria-label="${named("pause", pause.kind)}: ${pause.name}">
    <header class="row">
      <span class="status warn">${named("pause", pause.kind)}</span>
      <h2 class="mono clip">${spelt(pause.name)}</h2>
      ${children}
    </header>
    <p class="prose">${spelt(pause.reason)}</p>
    ${opened === "edit" ? Object.entries(pause.arguments).map(editor) : html`<${Arguments} values=${pause.arguments} />`}
    ${pause.replacement &&
    html`<p>${t("pause.replacement", { name: spelt(pause.replacement.name) })}</p>
      <${Arguments} values=${pause.replacement.arguments} />`}
    <${Arguments} values=${pause.placeholders} />
    ${opened === "reject" && html`<${Field} label=${t("pause.note")} takesFocus value=${note} onInput=${setNote} />`}
    ${!opened && answerLabel && html`<${Field} label=${answerLabel} value=${answer} onInput=${setAnswer} />`}
    <${Failure} of=${deciding} />
    <div class="row">
      ${opened
        ? [button(t(`confirm.${opened}`), () => deciding.start(opened), true), button(t("cancel"), () => setOpened(null))]
        : pause.choices.map(offer)}
      ${pause.expires_at && html`<span class="muted push">${t("pause.until", { time: moment(pause.expires_at) })}</span>`}
    </div>
  </section>`;
}

function changed(given, edits) {
  const changes = Object.entries(edits).filter(([name, text]) => text !== asText(given[name]));
  if (!changes.length) throw new Error(t("pause.unchanged"));
  const valueOf = (name, text) => (typeof given[name] === "string" ? text : parsed(text, name));
  return Object.fromEntries(changes.map(([name, text]) => [name, valueOf(name, text)]));
}
