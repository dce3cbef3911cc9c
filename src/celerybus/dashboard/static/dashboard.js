// Live refresh, the theme switch and shortcuts. Every page works without this file.
"use strict";

const REFRESH_MS = 3000;
const root = document.documentElement;
if (localStorage.celerybusTheme) root.dataset.theme = localStorage.celerybusTheme;

// The second click of a double click may come after the next page has loaded, and land on another button.
const DOUBLE_CLICK_MS = 800;
const DOUBLE_CLICK_PIXELS = 6;
const remembered = (name) => JSON.parse(sessionStorage.getItem(name));
const remember = (name, value) => sessionStorage.setItem(name, JSON.stringify(value));

let pointer = remembered("celerybusClick"); // until it moves, it is where it last clicked
addEventListener("pointermove", (event) => (pointer = event.pointerType === "touch" ? null : { x: event.clientX, y: event.clientY }));
root.addEventListener("pointerleave", () => (pointer = null));

addEventListener(
  "click",
  (event) => {
    if (!event.detail) return; // by the keyboard
    const click = { x: event.clientX, y: event.clientY, at: performance.timeOrigin + event.timeStamp };
    const last = remembered("celerybusClick");
    const near = last && Math.hypot(click.x - last.x, click.y - last.y) <= DOUBLE_CLICK_PIXELS;
    if (near && (click.at - last.at < DOUBLE_CLICK_MS || event.detail > 1)) event.preventDefault();
    else remember("celerybusClick", event.target.closest("form[method=post] button, a[href]") && click);
  },
  true,
);

// A change leads back to the page that it was made on, which then stands where it stood.
addEventListener("submit", (event) => {
  // A question is the answer to a POST, to which the browser could not go back.
  if (event.target.dataset.back) {
    event.target.setAttribute("action", location.href);
    history.replaceState(null, "", event.target.dataset.back);
    delete event.target.dataset.back;
  }
  if (event.target.dataset.key) remember("celerybusScroll", { address: location.href, y: scrollY });
});

function scrollBack() {
  const left = remembered("celerybusScroll");
  if (left?.address !== location.href) return;
  scrollTo(0, left.y);
  remember("celerybusScroll", null);
}

// What a person is typing in or has selected stays as it is.
function isInUse(region) {
  const selection = getSelection();
  const focused = document.activeElement;
  return (
    (region.contains(focused) && focused.matches(":focus-visible")) ||
    (!selection.isCollapsed && selection.containsNode(region, true))
  );
}

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

// Changes only what differs. An element stays with its data-key, so an open traceback stays its own subscriber's.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (keyOf(old) !== keyOf(fresh) || old.nodeType !== Node.ELEMENT_NODE) return old.replaceWith(fresh);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open") continue;
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  const olds = new Map();
  for (const child of old.childNodes) olds.set(keyOf(child), [...(olds.get(keyOf(child)) ?? []), child]);
  const pairs = [...fresh.childNodes].map((child) => [olds.get(keyOf(child))?.shift(), child]);
  [...olds.values()].flat().forEach((child) => child.remove());
  pairs.forEach(([kept, child], place) => {
    const node = kept ?? child;
    if (old.childNodes[place] !== node) old.insertBefore(node, old.childNodes[place] ?? null);
    if (kept) morph(kept, child);
  });
}

// What a click would do, or what is being read, where the pointer is.
function underPointer() {
  const control = pointer && document.elementFromPoint(pointer.x, pointer.y)?.closest("main :is(a, button, details)");
  const keys = [];
  for (let node = control; node; node = node.parentElement) keys.push(node.dataset.key, node.getAttribute("href"));
  return { control, meaning: keys.filter(Boolean).join(" ") };
}

// Returns whether everything is up to date.
function update(page) {
  const main = document.querySelector("main");
  const freshMain = page.querySelector("main");
  const olds = [...main.children];
  const freshes = [...freshMain.children];
  const pairs = olds.length === freshes.length ? olds.map((old, place) => [old, freshes[place]]) : [[main, freshMain]];
  const free = pairs.filter(([old]) => !isInUse(old));
  const [before, asItWas, scrolled] = [underPointer(), main.cloneNode(true), scrollY];
  const top = before.control?.getBoundingClientRect().top;
  free.forEach(([old, fresh]) => morph(old, fresh));
  if (before.control?.isConnected) scrollBy(0, before.control.getBoundingClientRect().top - top);
  const after = underPointer();
  // Nothing may slide from under the pointer, and no button may slide under it.
  if (after.meaning !== before.meaning && (before.control || after.control.matches("button"))) {
    morph(main, asItWas);
    scrollTo(scrollX, scrolled);
    return false;
  }
  document.title = page.title;
  return free.length === pairs.length;
}

let shownAt = new Date();

async function refresh(button) {
  const trouble = document.getElementById("trouble");
  const show = (state, why = "") => {
    button.dataset.state = button.textContent = state;
    trouble.hidden = !why;
    trouble.textContent = why && `${why} This page is as it was at ${shownAt.toISOString().slice(11, 19)} UTC.`;
  };
  if (button.getAttribute("aria-pressed") === "false") return show("Paused");
  if (document.hidden) return;
  try {
    const options = { headers: { "Celerybus-Refresh": "yes" }, redirect: "manual", signal: AbortSignal.timeout(20000) };
    const response = await fetch(location.href, options);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const admitted = page.querySelector("main[data-admitted]") !== null;
    // The session has ended. Loaded as a page, this address leads to wherever people sign in.
    if (!admitted && (response.status < 400 || [401, 403].includes(response.status))) return location.reload();
    if (!response.ok) {
      // The last good page is of more use than an error.
      const said = admitted && [...page.querySelectorAll(".dialog :is(h1, p)")].slice(0, 2).map((part) => part.textContent);
      return show("Stale", said ? `${said.join(". ").replace(/\.$/, "")}.` : `The server answered ${response.status}.`);
    }
    const whole = update(page);
    if (whole) shownAt = new Date();
    show(whole ? "Live" : "Held");
  } catch {
    show("Stale", "The dashboard does not answer.");
  }
}

addEventListener("DOMContentLoaded", () => {
  document.querySelectorAll("[data-scripted]").forEach((element) => (element.hidden = false));
  scrollBack();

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
