// The router: renders the view that the URL fragment selects.

import { hasToken, saveToken } from "./api.js";
import { h, setChildren, showToast } from "./dom.js";
import { renderEvaluation, renderEvaluationList } from "./evaluations.js";
import { renderForm } from "./form.js";
import { renderInbox } from "./inbox.js";
import { renderMachine, renderMachineList } from "./machines.js";
import { renderRun } from "./run.js";
import { renderRunList } from "./runs.js";

const VIEWS = {
  runs: renderRunList,
  run: renderRun,
  inbox: renderInbox,
  machines: renderMachineList,
  machine: renderMachine,
  evaluations: renderEvaluationList,
  evaluation: renderEvaluation,
};
const main = document.querySelector("main");
let viewController = new AbortController();

async function renderRoute() {
  if (location.hash.startsWith("#token=")) {
    saveToken(decodeURIComponent(location.hash.slice("#token=".length)));
    history.replaceState(null, "", "#/runs");
  }
  viewController.abort();
  viewController = new AbortController();
  const { signal } = viewController;
  const [path, query] = location.hash.slice("#/".length).split("?");
  const viewName = Object.hasOwn(VIEWS, path) ? path : "runs";
  for (const link of document.querySelectorAll("nav a"))
    link.classList.toggle("active", link.hash.startsWith(`#/${viewName}`));

  function abortView(error) {
    if (signal.aborted) return;
    setChildren(main, error.status === 401 ? renderSignIn() : h("p.notice.failed", error.message));
    viewController.abort();
  }

  function onPollingError(error) {
    if ([401, 404].includes(error.status)) abortView(error);
    else if (!signal.aborted) showToast(error.message);
  }

  setChildren(main, h("p.empty.delayed", "Loading…"));
  try {
    const view = await VIEWS[viewName](Object.fromEntries(new URLSearchParams(query)), signal, onPollingError);
    if (signal.aborted) return;
    setChildren(main, view);
    document.title = `${main.querySelector("h1").textContent} · engine`;
  } catch (error) {
    abortView(error);
  }
}

function renderSignIn() {
  const description = "Open the link that engine ui printed, or enter the value of ENGINE_TOKEN.";
  const field = { name: "Token", control: "password", required: true, description };
  async function submitToken({ Token: token }) {
    if (!/^[!-~]+$/.test(token.trim())) throw new Error("The token must be ASCII text without spaces.");
    saveToken(token.trim());
    await renderRoute();
  }
  return h(
    "section.panel.narrow",
    h("header", h("h2", "This page needs the server's token")),
    hasToken() && h("p.notice.failed", { role: "alert" }, "The server rejected the token. It may have restarted with a new one."),
    renderForm([field], "Open", submitToken),
  );
}

/** The second click of a double click may hit the button that replaced the first, such as the next request's. */
function ignoreRepeatedActivation(event) {
  const isRepeated = event.type === "click" ? event.detail > 1 : event.repeat && event.key === "Enter";
  if (!isRepeated || !event.target.closest("button:not(.small), input")) return;
  event.preventDefault();
  event.stopPropagation();
}

for (const type of ["click", "keydown"]) addEventListener(type, ignoreRepeatedActivation, { capture: true });
addEventListener("hashchange", renderRoute);
renderRoute();
