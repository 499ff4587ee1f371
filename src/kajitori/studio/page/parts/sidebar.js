// The navigation, the switches for the theme and the language, and the keys that change the screen.
import { html, useEffect } from "../lib/preact.js";
import { prefer, preferences } from "../lib/preferences.js";
import { go, link } from "../lib/router.js";
import { useStudio } from "../lib/server.js";
import { t } from "../lib/words.js";
import { Icon } from "./icon.js";

// By group: each screen, and the key that opens it after G.
const GROUPS = {
  work: { chat: "c", runs: "r", approvals: "a" },
  inspect: { memory: "m", tools: "t", guards: "g" },
  measure: { evals: "e", cost: "o" },
};
const KEYS = Object.values(GROUPS).flatMap(Object.entries);
const LANGUAGES = { en: "English", ja: "日本語" };

export function Sidebar({ screen, onPreferences }) {
  const { file, approvals, isGone, problem } = useStudio();
  const item = ([name, key]) => html`
    <a href=${link([name])} aria-current=${name === screen && "page"} title="${t(`nav.${name}`)} (G ${key.toUpperCase()})">
      <${Icon} name=${name} />
      <span class="name">${t(`nav.${name}`)}</span>
      ${name === "approvals" && approvals > 0 && html`<span class="count">${approvals}</span>`}
    </a>
  `;
  function choice(name, value, label, face) {
    function choose() {
      prefer(name, value);
      onPreferences();
    }
    const isChosen = preferences[name] === value;
    return html`<button aria-pressed=${isChosen} aria-label=${label} title=${label} onClick=${choose}>${face}</button>`;
  }
  const theme = (name) => choice("theme", name, t(`theme.${name}`), html`<${Icon} name=${name} />`);
  const language = ([code, name]) => choice("language", code, name, code.toUpperCase());

  return html`<aside class="sidebar">
    <div class="brand"><img src="page/mark.svg" alt="" /><span class="name"><b>kajitori</b> studio</span></div>
    <nav aria-label=${t("nav")}>
      ${Object.entries(GROUPS).map(
        ([group, screens]) => html`<p class="group">${t(`nav.${group}`)}</p>${Object.entries(screens).map(item)}`,
      )}
    </nav>
    <p class="project status ${isGone ? "warn" : problem ? "bad" : "good"}">
      <span class="clip">${file ?? t("nav.built_in")}</span>
    </p>
    <div class="switches">
      <div class="segments" role="group" aria-label=${t("theme")}>${["system", "light", "dark"].map(theme)}</div>
      <div class="segments" role="group" aria-label=${t("language")}>${Object.entries(LANGUAGES).map(language)}</div>
    </div>
  </aside>`;
}

export function useShortcuts() {
  useEffect(() => {
    let isAfterG = false;
    function hear(event) {
      if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, textarea, select")) return;
      const found = isAfterG && KEYS.find(([, key]) => key === event.key);
      isAfterG = !found && event.key === "g";
      if (found) go(link([found[0]]));
    }
    addEventListener("keydown", hear);
    return () => removeEventListener("keydown", hear);
  }, []);
}
