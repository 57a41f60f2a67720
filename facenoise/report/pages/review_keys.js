// This script handles the review's keyboard. review.html.jinja lists the keys for the user.

// Return the elements that the arrow keys stop at. A pair of identities is one stop, however many faces it shows.
function stops() {
  return onPage("[tabindex='0']").filter((stop) => !stop.parentNode.closest(".merge"));
}

function focusedStop() {
  const focused = document.activeElement.closest("#list [tabindex='0']");
  return focused?.closest(".merge") ?? focused;
}

function step(by) {
  const all = stops();
  all[Math.max(all.indexOf(focusedStop()) + by, 0)]?.focus();
}

// Go to the nearest stop in the row below, or in the row above if `direction` is -1.
function stepRow(direction) {
  const here = focusedStop()?.getBoundingClientRect();
  if (!here) return step(1);
  const offsets = stops().map((stop) => {
    const { top, left } = stop.getBoundingClientRect();
    return { stop, down: Math.round(direction * (top - here.top)), across: Math.abs(left - here.left) };
  });
  offsets.filter(({ down }) => down > 0).sort((a, b) => a.down - b.down || a.across - b.across)[0]?.stop.focus();
}

// Apply "keep", "drop" or "move" to the selected images, or else to whatever has the focus, and then advance the focus.
function act(action) {
  const { identity, lesser, greater } = document.activeElement.closest("#list [tabindex='0']")?.dataset ?? {};
  const hasSelection = selectedCards().length > 0;
  const goOn = () => hasSelection || step(1);
  if (!hasSelection && identity) {
    if (action === "move") return;
    decideIdentity(identity, action);
  } else if (!hasSelection && lesser) {
    if (action === "drop") return;
    decideIdentity(lesser, action === "move" ? "merge" : "separate", greater);
  } else if (action === "move") {
    return moveImages(chosenCards(), goOn);
  } else {
    decideImages(chosenCards(), action);
  }
  goOn();
}

function toggleSelection() {
  document.activeElement.closest("figure")?.querySelector("input").click();
}

const keyActions = {
  arrowright: () => step(1),
  arrowleft: () => step(-1),
  arrowdown: () => stepRow(1),
  arrowup: () => stepRow(-1),
  k: () => act("keep"),
  d: () => act("drop"),
  m: () => act("move"),
  x: toggleSelection,
  " ": toggleSelection,
  a: () => selectAll(),
  u: () => send("undo"),
  n: () => byId("next").click(),
  p: () => byId("back").click(),
  "/": () => byId("search").select(),
  "?": () => byId("help").showModal(),
};

document.onkeydown = (event) => {
  const key = event.key.toLowerCase();
  if (event.target === byId("search") && ["enter", "arrowdown"].includes(key)) {
    event.preventDefault();
    return step(1);
  }
  const isTyping = event.target.closest("input[type=search], select, dialog");
  const isOwnSpace = key === " " && !event.target.matches("figure");
  if (isTyping || isOwnSpace || event.ctrlKey || event.metaKey || event.altKey || !keyActions[key]) return;
  event.preventDefault();
  keyActions[key]();
};
