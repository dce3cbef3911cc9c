// Live refresh, the theme switch and shortcuts. Every page works without this file.
"use strict";

const REFRESH_MS = 3000;
const root = document.documentElement;
if (localStorage.celerybusTheme) root.dataset.theme = localStorage.celerybusTheme;

// What a person is using stays as it is: a button must not come to stand for another row.
function isInUse(region) {
  const selection = getSelection();
  return (
    region.contains(document.activeElement) ||
    (!selection.isCollapsed && selection.containsNode(region, true)) ||
    region.querySelector("input:checked, button:hover") !== null
  );
}

// Changes only what differs, so scroll positions and opened tracebacks survive.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.nodeType !== Node.ELEMENT_NODE) return old.replaceWith(fresh);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open") continue;
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  const olds = [...old.childNodes];
  const freshes = [...fresh.childNodes];
  freshes.forEach((child, place) => (olds[place] ? morph(olds[place], child) : old.append(child)));
  olds.slice(freshes.length).forEach((child) => child.remove());
}

// Returns whether everything is up to date.
function update(page) {
  const main = document.querySelector("main");
  const freshMain = page.querySelector("main");
  const olds = [...main.children];
  const freshes = [...freshMain.children];
  const pairs = olds.length === freshes.length ? olds.map((old, place) => [old, freshes[place]]) : [[main, freshMain]];
  const free = pairs.filter(([old]) => !isInUse(old));
  free.forEach(([old, fresh]) => morph(old, fresh));
  document.title = page.title;
  return free.length === pairs.length;
}

async function refresh(button) {
  const show = (state) => (button.dataset.state = button.textContent = state);
  if (button.getAttribute("aria-pressed") === "false") return show("Paused");
  if (document.hidden) return;
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
    if (!response.ok) return show("Stale"); // the last good page is of more use than an error
    show(update(new DOMParser().parseFromString(await response.text(), "text/html")) ? "Live" : "Held");
  } catch {
    show("Stale");
  }
}

addEventListener("DOMContentLoaded", () => {
  document.querySelectorAll("[data-scripted]").forEach((element) => (element.hidden = false));

  document.getElementById("theme")?.addEventListener("click", () => {
    const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    localStorage.celerybusTheme = root.dataset.theme = dark ? "light" : "dark";
  });

  const live = document.getElementById("live");
  if (!live) return;
  live.addEventListener("click", () => {
    live.setAttribute("aria-pressed", live.getAttribute("aria-pressed") === "false");
    refresh(live);
  });
  const later = () => setTimeout(() => refresh(live).then(later), REFRESH_MS);
  later();
});

addEventListener("keydown", (event) => {
  const search = document.getElementById("search");
  if (search && event.key === "/" && !event.ctrlKey && !event.metaKey && !event.target.matches("input, select")) {
    event.preventDefault();
    search.focus();
    search.select();
  }
});
