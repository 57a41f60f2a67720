// This script handles the review's keyboard. review.html.jinja lists the keys for the user.

function stops() {
  return onPage("[tabindex='0']");
}

function focusedStop() {
  return document.activeElement.closest("#list [tabindex='0']");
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

// Go to the next card in the same group. The focus stays on the last one, so a key too many reaches nothing else.
function stepInGroup(card) {
  const cards = selectableIn(card.closest(".cards"));
  cards.find((other) => card.compareDocumentPosition(other) & Node.DOCUMENT_POSITION_FOLLOWING)?.focus();
}

function isInSight(stop) {
  const { top, bottom } = stop.getBoundingClientRect();
  return bottom > byId("toolbar").getBoundingClientRect().bottom && bottom > 0 && top < byId("bar").getBoundingClientRect().top;
}

// Apply "keep", "drop" or "move". It goes to the selection, unless a part of that is out of sight while the user is
// working on something else. It then goes to whatever has the focus.
function act(action) {
  const onCards = { keep: keepImages, drop: dropImages, move: moveImages }[action];
  const selected = selectedCards();
  const stop = focusedStop();
  if (selected.length && (!stop || selected.includes(stop) || selected.every(isInSight))) return onCards(selected);
  if (!stop) return;
  if (!isInSight(stop)) return stop.scrollIntoView({ block: "center" });

  const { identity, lesser, greater } = stop.dataset;
  if (identity) {
    if (action === "move") mergeIdentity(Number(identity));
    else decideIdentity(Number(identity), action);
  } else if (lesser) {
    if (action !== "drop") decideIdentity(Number(lesser), action === "move" ? "merge" : "separate", Number(greater));
  } else if (action === "move") {
    moveImages([stop], () => stepInGroup(stop));
  } else {
    onCards([stop]);
    stepInGroup(stop);
  }
}

function toggleSelection() {
  focusedStop()?.querySelector(":scope > .tick input")?.click();
}

// Select every card that is open to doubt. If any card is selected already, clear the selection.
function toggleAll() {
  if (selectedCards().length) return select(selectedCards(), false);
  const cards = selectableIn(...onPage(".open-to-doubt"));
  select(cards);
  if (!cards.length) byId("message").textContent = "This page has no suspects to select.";
  if (!cards.includes(focusedStop())) document.activeElement.blur(); // The next key then acts on the selection alone.
}

const keyActions = {
  arrowright: () => step(1),
  arrowleft: () => step(-1),
  arrowdown: () => stepRow(1),
  arrowup: () => stepRow(-1),
  k: () => act("keep"),
  d: () => act("drop"),
  m: () => act("move"),
  r: () => focusedStop()?.dataset.identity && renameIdentity(Number(focusedStop().dataset.identity)),
  x: toggleSelection,
  " ": toggleSelection,
  a: toggleAll,
  j: goToUndecided,
  u: undo,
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
  const isTyping = event.target.closest("input[type=search], select") || document.querySelector("dialog[open]");
  const isOwnSpace = key === " " && !event.target.matches("figure");
  if (isTyping || isOwnSpace || event.ctrlKey || event.metaKey || event.altKey || !keyActions[key]) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) keyActions[key](); // A key that is held down decides only once.
};
