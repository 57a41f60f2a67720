// This script adds the review's controls to the cards, and turns their use into decisions.

const MOST_SUGGESTED_NAMES = 8;
let lastFocused = null; // A button in the bar takes the focus when it is clicked, but must continue from this element.

// Selecting

function selectedCards() {
  return onPage(".card:has(:checked)");
}

function select(cards, isSelected = true) {
  for (const box of cards.flatMap((card) => [...card.querySelectorAll("input")])) box.checked = isSelected;
  const count = selectedCards().length;
  byId("selection").hidden = !count;
  byId("selected").textContent = `${number(count)} selected`;
}

// Selecting a whole group never takes the original of a near-duplicate.
function selectableIn(...rows) {
  return rows.flatMap((row) => [...row.querySelectorAll(".card:not(.original)")]);
}

// Asking for a name

// Open a dialog with a field for a name. `choicesFor(text)` returns the choices for what has been typed, each as
// { text, act, label, isExact }. Enter takes a choice only if it `isExact`, so a name is never guessed.
function askForName(title, value, choicesFor) {
  const field = byId("target");
  const take = (choice) => (byId("chooser").close(), choice.act());
  let choices = [];
  field.oninput = () => {
    choices = field.value.trim() ? choicesFor(field.value.trim()) : [];
    byId("choices").replaceChildren(...choices.map((choice) => {
      const option = button(choice.text, () => take(choice));
      if (choice.label !== undefined) option.prepend(face(audit.portraits[choice.label], ""));
      return option;
    }));
  };
  field.form.onsubmit = (event) => {
    event.preventDefault();
    const exact = choices.filter((choice) => choice.isExact);
    if (exact.length === 1) take(exact[0]);
    else byId("choices").firstChild?.focus();
  };
  byId("chooser-title").textContent = title;
  field.value = value;
  field.oninput();
  byId("chooser").showModal();
  field.select();
}

function holderOf(text) {
  const folded = (name) => name.normalize("NFKC").toLowerCase();
  return names.includes(text) ? names.indexOf(text) : names.findIndex((name) => folded(name) === folded(text));
}

// Return a choice for each identity whose name matches `text`, other than `except`.
function identityChoices(text, verb, act, except = -1) {
  const holder = holderOf(text);
  const labels = [...new Set([holder, ...named(text)])].filter((label) => ![-1, except, audit.unlabelled].includes(label));
  return labels.slice(0, MOST_SUGGESTED_NAMES).map((label) => ({
    text: `${verb} ${names[label]}${state.dropped.includes(label) ? ", which is dropped" : ""}`,
    act: () => act(label),
    label,
    isExact: label === holder,
  }));
}

// Deciding on images

function describeCards(cards) {
  return cards.length === 1 ? cards[0].title : counted(cards.length, "image");
}

function keepDecision(card) {
  const [id, label, home] = ["image", "label", "home"].map((key) => Number(card.dataset[key]));
  return home === label ? ["image", id, "keep"] : ["image", id, "move", home];
}

function keepImages(cards) {
  const homeless = cards.filter((card) => card.dataset.home < 0);
  if (homeless.length) return (byId("message").textContent = `No identity was found for ${describeCards(homeless)}. Use Move.`);
  decide(cards.map(keepDecision), `keeping ${describeCards(cards)}`);
  select(cards, false);
}

function dropImages(cards) {
  decide(numbers(cards, "image").map((id) => ["image", id, "drop"]), `dropping ${describeCards(cards)}`);
  select(cards, false);
}

// Ask for an identity, old or new, and move the images to it. The step starts with the decisions in `before`.
function moveImages(cards, afterwards = () => {}, before = []) {
  const move = (label, ...creation) => {
    const moves = numbers(cards, "image").map((id) => ["image", id, "move", label]);
    decide([...before, ...creation, ...moves], `moving ${describeCards(cards)}`);
    select(cards, false);
    afterwards();
  };
  const nearest = Number(cards[0].dataset.nearest);
  askForName(`Move ${describeCards(cards)} to`, nearest === audit.unlabelled ? "" : names[nearest] ?? "", (text) => {
    const label = names.length;
    const create = { text: `Create a new identity, ${text}`, act: () => move(label, ["identity", label, "create", null, text]) };
    return [...(holderOf(text) < 0 ? [create] : []), ...identityChoices(text, "Move to", move)];
  });
}

// The audit's verdict was about another face, so the photo is also kept, unless the user has placed it already.
function chooseFace(image, card, faceNumber) {
  const choice = ["image", image.id, "face", faceNumber];
  const { decided, dropped } = state.images[image.id];
  const what = `choosing a face in ${image.path}`;
  if (decided && !dropped) decide([choice], what);
  else if (image.label === audit.unlabelled) moveImages([card], () => {}, [choice]);
  else decide([choice, keepDecision(card)], what);
}

// Deciding on identities

function decideIdentity(label, action, other = null, name = "") {
  decide([["identity", label, action, other, name]], `the decision on ${names[label]}`);
}

function mergeIdentity(label) {
  const merge = (other) => decideIdentity(label, "merge", other);
  askForName(`Merge ${names[label]} into`, "", (text) => identityChoices(text, "Merge into", merge, label));
}

function renameIdentity(label) {
  askForName(`Rename ${names[label]} to`, names[label], (text) => {
    const holder = holderOf(text);
    const rename = () => decideIdentity(label, "rename", null, text);
    if ([-1, label].includes(holder)) return [{ text: `Rename it to ${text}`, act: rename, isExact: true }];
    return [
      { text: `Merge into ${names[holder]}, who has this name`, act: () => decideIdentity(label, "merge", holder), label: holder },
      { text: "Take the name, and give its holder a number", act: rename },
    ];
  });
}

// The controls

function addControls(owner, ...controls) {
  owner.append(element("div", { className: "fate" }), element("div", { className: "controls" }, ...controls));
}

function addCardControls(card) {
  const byMouse = { tabIndex: -1 }; // Keyboard users act on the card, so Tab skips its buttons.
  const box = element("input", { type: "checkbox", ariaLabel: "Select", onchange: () => select([]), ...byMouse });
  card.append(element("label", { className: "tick" }, box));
  addControls(card,
    button("Keep", () => keepImages([card]), { disabled: card.dataset.home < 0, ...byMouse }),
    button("Drop", () => dropImages([card]), byMouse),
    button("Move", () => moveImages([card]), byMouse));
}

function addPairControls(panel) {
  const [lesser, greater] = [panel.dataset.lesser, panel.dataset.greater].map(Number);
  const isContest = panel.dataset.kind === "contest";
  const folder = audit.names[greater];
  for (const side of panel.querySelectorAll("[data-side]")) {
    const label = Number(side.dataset.side);
    const other = label === lesser ? greater : lesser;
    const forContest = [
      button(`This is ${folder}`, () => decideIdentity(label, "rename", null, folder)),
      button("Drop this person", () => decideIdentity(label, "drop")),
    ];
    addControls(side, ...(isContest ? forContest : [button(`Merge as ${names[label]}`, () => decideIdentity(other, "merge", label))]));
  }
  addControls(panel,
    button("Keep apart", () => decideIdentity(lesser, "separate", greater)),
    ...(isContest ? [button("Merge: they are one person", () => decideIdentity(lesser, "merge", greater))] : []));
}

function addAllControls() {
  onPage(".card").forEach(addCardControls);
  onPage("[data-lesser]").forEach(addPairControls);
  for (const figure of onPage("figure:not(.card)")) figure.append(element("div", { className: "fate" }));
  for (const header of onPage("[data-identity]")) {
    const label = Number(header.dataset.identity);
    addControls(header,
      button("Keep identity", () => decideIdentity(label, "keep")),
      button("Drop identity", () => decideIdentity(label, "drop")),
      button("Rename…", () => renameIdentity(label)),
      button("Merge…", () => mergeIdentity(label)));
  }
  for (const heading of onPage(".heading:has(+ .cards .card)")) {
    const row = heading.nextElementSibling;
    const isOfCopies = Boolean(row.querySelector(".copies"));
    heading.append(button(isOfCopies ? "Select these copies" : "Select these", () => select(selectableIn(row))));
    if (!isOfCopies) continue;
    heading.append(
      button("Drop all spare copies", () => decide([["set", 0, "drop_copies"]], "dropping all spare copies")),
      button("Keep all spare copies", () => decide([["set", 0, "keep_copies"]], "keeping all spare copies")),
      note("A copy is spare if its original stays under the same name. These two buttons cover the whole set, except the images that you decide on one by one."));
  }
  select([]);
}

byId("list").addEventListener("focusin", (event) => (lastFocused = event.target.closest("[tabindex='0']")));
byId("keep").onclick = () => keepImages(selectedCards());
byId("drop").onclick = () => dropImages(selectedCards());
byId("move").onclick = () => moveImages(selectedCards());
byId("clear").onclick = () => select(selectedCards(), false);
byId("undecided").onclick = goToUndecided;
byId("undo").onclick = undo;
byId("keys").onclick = () => byId("help").showModal();
byId("cancel").onclick = () => byId("chooser").close();
