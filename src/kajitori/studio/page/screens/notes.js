// Working memory: each note, an editor for it, and who changed what.
import { path, query, send } from "../lib/api.js";
import { ago, asText, json } from "../lib/format.js";
import { useAction, useLoad } from "../lib/loading.js";
import { html, useState } from "../lib/preact.js";
import { link } from "../lib/router.js";
import { parsed } from "../lib/schema.js";
import { t } from "../lib/words.js";
import { Label } from "../parts/controls.js";
import { Field } from "../parts/form.js";
import { Icon } from "../parts/icon.js";
import { Markdown } from "../parts/markdown.js";
import { Empty, Failure, Loaded } from "../parts/states.js";

const SHOWN_UPDATES = 50;

export function Notes({ user }) {
  const notes = useLoad(`/memory/notes${query({ user })}`);
  const item = (note) => html`<${Note} key="${note.name} ${note.thread}" note=${note} user=${user} onChange=${notes.reload} />`;
  const none = html`<${Empty} icon="memory" title=${t("notes.none")} code="Agent(use=[WorkingMemory()])">
    ${t("notes.none.hint")}
  <//>`;
  return html`<${Loaded} from=${notes}>${(found) => (found.length ? found.map(item) : none)}<//>`;
}

function Note({ note, user, onChange }) {
  const [edited, setEdited] = useState(null); // the note as it was when the editor opened
  function close() {
    setEdited(null);
    onChange();
  }
  return html`<section class="card stack" aria-label=${note.name}>
    <div class="row">
      <h2>${note.name}</h2>
      <span class="muted clip">${note.thread} ${t("notes.version", { n: note.version })}</span>
      <${Label} label=${note.label} />
      ${!edited && html`<button class="push" onClick=${() => setEdited(note)}><${Icon} name="edit" />${t("choice.edit")}</button>`}
    </div>
    ${edited ? html`<${Editor} note=${edited} user=${user} onClose=${close} />` : html`<${Markdown} text=${note.text} />`}
    <details>
      <summary><${Icon} name="chevron" />${t("notes.history")}</summary>
      <ol class="rows">${note.updates.slice(-SHOWN_UPDATES).toReversed().map(updateOf)}</ol>
    </details>
  </section>`;
}

function updateOf({ version, time, run, changes }) {
  const change = ([how, where, value]) =>
    html`<p class="prose"><span class="badge">${t(`change.${how}`)}</span> ${where.map(asText).join(" › ")}${value == null ? "" : `: ${asText(value)}`}</p>`;
  return html`<li class="row top">
    <span class="muted">${version}</span>
    <div class="grow stack tight">${changes.map(change)}</div>
    ${run ? html`<a href=${link(["runs", run])}>${t("run.open")}</a>` : html`<span class="muted">${t("notes.by_hand")}</span>`}
    <span class="muted whole">${ago(time)}</span>
  </li>`;
}

function Editor({ note, user, onClose }) {
  const [text, setText] = useState(json(note.data));
  const saving = useAction(async () => {
    const wanted = parsed(text, note.name);
    if (!isObject(wanted)) throw new Error(t("notes.not_object"));
    const address = path`/memory/notes/${note.name}` + query({ user, thread: note.thread });
    await send(address, { data: wanted, version: note.version }, "PATCH");
    onClose();
  });
  return html`<form class="stack editor" onSubmit=${saving.start}>
    <${Field} label=${t("notes.data")} takesFocus rows=${6} value=${text} onInput=${setText} />
    <${Failure} of=${saving} />
    <div class="row">
      <button class="primary" disabled=${saving.isBusy}>${t("save")}</button>
      <button type="button" onClick=${onClose}>${t("cancel")}</button>
    </div>
  </form>`;
}

const isObject = (value) => value != null && Object.getPrototypeOf(value) === Object.prototype;
