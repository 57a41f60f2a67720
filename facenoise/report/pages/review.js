// This script is the review's source of images, which asks review_server.py. It also adds the controls to the cards.
// A decision is [kind, subject, action, other], as in decisions.py.

const MOST_SUGGESTED_NAMES = 30;
let queue = Promise.resolve(); // Requests that change or read the decisions are sent one after another.

async function ask(route, asked) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(asked) };
  let problem;
  try {
    const response = await fetch(route, options);
    if (response.ok) {
      byId("problem").hidden = true;
      return await response.json();
    }
    problem = (await response.json()).error;
  } catch {
    problem = "The review has stopped. Start it again, and open the address that it prints.";
  }
  const unsaved = route === "decide" || route === "undo" ? "That was not saved. " : "";
  Object.assign(byId("problem"), { textContent: unsaved + problem, hidden: false });
  throw new Error(problem);
}

function onPage(selector) {
  return [...byId("list").querySelectorAll(selector)];
}

function numbers(elements, ...keys) {
  return elements.flatMap((each) => keys.map((key) => Number(each.dataset[key])));
}

// Send "state", "decide" or "undo", and show what `pack` would now do.
function send(route, asked = {}) {
  const request = async () => {
    const ids = numbers(onPage("[data-image]"), "image");
    const labels = [...numbers(onPage("[data-identity]"), "identity"), ...numbers(onPage("[data-lesser]"), "lesser", "greater")];
    showState(await ask(route, { ...asked, ids, labels }));
  };
  queue = queue.then(request).catch(() => {}); // `ask` has shown the problem.
  return queue;
}

// Showing the state

function showFate(owner, text, isDecided) {
  const fate = owner.querySelector(":scope > .fate");
  if (!fate) return; // Another page is showing now, and it sends its own request.
  fate.textContent = text;
  fate.classList.toggle("decided", isDecided);
}

function showImageFate(card, { to, byHand }) {
  const isKept = to === audit.names[card.dataset.label];
  const isPlain = isKept && !byHand && card.dataset.verdict === "clean";
  showFate(card, isPlain ? "" : `${byHand ? "✓ " : ""}${to === null ? "Dropped" : isKept ? "Kept" : `To ${to}`}`, byHand);
}

function showState({ images, identities, decidedPairs, steps, counts, command }) {
  for (const card of onPage("[data-image]")) {
    if (images[card.dataset.image]) showImageFate(card, images[card.dataset.image]);
  }
  for (const header of onPage("[data-identity]")) {
    const isDropped = Boolean(identities[header.dataset.identity]?.dropped);
    showFate(header, isDropped ? "✓ Dropped, with all its images" : "", isDropped);
  }
  for (const panel of onPage("[data-lesser]")) {
    const labels = numbers([panel], "lesser", "greater");
    const [first, second] = labels.map((label) => identities[label]?.to);
    const isDecided = decidedPairs.some((pair) => pair.every((label) => labels.includes(label)));
    showFate(panel, `${isDecided ? "✓ " : ""}${first === second ? `Merged as ${first}` : "Kept apart"}`, isDecided);
  }
  const [dropped, relabelled, merged] = [counts.dropped, counts.relabelled, counts.merged].map((n) => n.toLocaleString("en"));
  byId("outcome").textContent = `pack would drop ${dropped}, move ${relabelled} and merge ${merged} images.`;
  byId("command").textContent = command;
  byId("undo").disabled = !steps;
}

// Deciding

let lastFocused = null; // A toolbar button takes the focus when clicked, but must act on this card.

function selectedCards() {
  return onPage("figure:has(:checked)");
}

// Return the cards that an action applies to: the selected ones, or else the one in focus.
function chosenCards() {
  const selected = selectedCards();
  return selected.length ? selected : [lastFocused].filter((card) => card?.isConnected && card.dataset.image);
}

function decideImages(cards, action, other = null) {
  if (!cards.length) return;
  send("decide", { step: numbers(cards, "image").map((id) => ["image", id, action, other]) });
  for (const card of cards) card.querySelector("input").checked = false;
}

function decideIdentity(label, action, other = null) {
  send("decide", { step: [["identity", Number(label), action, other === null ? null : Number(other)]] });
}

// Ask for the identity to move the images to. The audit's nearest other identity is the suggestion.
function moveImages(cards, afterwards = () => {}) {
  if (!cards.length) return;
  const target = byId("target");
  target.value = audit.names[cards[0].dataset.nearest];
  target.oninput = () => {
    const labels = audit.order.filter(nameMatcher(target.value)).slice(0, MOST_SUGGESTED_NAMES);
    byId("targets").replaceChildren(...labels.map((label) => element("option", { value: audit.names[label] })));
    target.setCustomValidity("");
  };
  target.form.onsubmit = (event) => {
    event.preventDefault();
    const exact = audit.names.indexOf(target.value);
    const labels = exact >= 0 ? [exact] : audit.order.filter(nameMatcher(target.value));
    target.setCustomValidity(labels.length === 1 ? "" : `${labels.length} identities match this. Choose one.`);
    if (!target.reportValidity()) return;
    byId("mover").close();
    decideImages(cards, "move", labels[0]);
    afterwards();
  };
  target.setCustomValidity("");
  byId("mover").showModal();
  target.select();
}

// Select every card except the rows of accepted faces. If any card is selected already, clear the selection.
function selectAll(cards = onPage(".cards:not(.accepted) figure")) {
  const boxes = cards.map((card) => card.querySelector("input"));
  const selects = !boxes.some((box) => box.checked);
  for (const box of boxes) box.checked = selects;
}

// The controls

function addControls(owner, ...controls) {
  owner.append(element("div", { className: "fate" }), element("div", { className: "controls" }, ...controls));
}

function button(text, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, text);
}

function addAllControls() {
  const byMouse = { tabIndex: -1 }; // Keyboard users act on the card, so Tab skips its buttons.
  for (const card of onPage("[data-image]")) {
    addControls(card,
      element("input", { type: "checkbox", ariaLabel: "Select", ...byMouse }),
      button("Keep", () => decideImages([card], "keep"), byMouse),
      button("Drop", () => decideImages([card], "drop"), byMouse),
      button("Move", () => moveImages([card]), byMouse));
  }
  for (const header of onPage("[data-identity]")) {
    const suspects = [...header.parentNode.querySelectorAll(":scope > .cards figure:not([data-verdict=clean])")];
    addControls(header,
      button("Drop identity", () => decideIdentity(header.dataset.identity, "drop")),
      button("Keep identity", () => decideIdentity(header.dataset.identity, "keep")),
      button("Select suspects", () => selectAll(suspects), { disabled: !suspects.length }));
  }
  for (const panel of onPage("[data-lesser]")) {
    const { lesser, greater } = panel.dataset;
    addControls(panel,
      button(`Merge as ${audit.names[greater]}`, () => decideIdentity(lesser, "merge", greater)),
      button(`Merge as ${audit.names[lesser]}`, () => decideIdentity(greater, "merge", lesser)),
      button("Keep apart", () => decideIdentity(lesser, "separate", greater)));
  }
}

byId("list").addEventListener("focusin", (event) => (lastFocused = event.target.closest("[tabindex='0']")));
byId("keep").onclick = () => decideImages(chosenCards(), "keep");
byId("drop").onclick = () => decideImages(chosenCards(), "drop");
byId("move").onclick = () => moveImages(chosenCards());
byId("select").onclick = () => selectAll();
byId("undo").onclick = () => send("undo");
byId("keys").onclick = () => byId("help").showModal();
byId("stay").onclick = () => byId("mover").close();

start({
  home: "decide",
  face: async (id) => `face/${id}`,
  sections: (labels) => ask("sections", { labels }),
  images: (asked) => ask("images", asked),
  copies: (asked) => ask("copies", asked),
  limit: () => null,
  shown() {
    addAllControls();
    return send("state");
  },
});
