// This script is the review's source of images, which asks review_server.py. It shows the state that the server sends.
// The server alone works out what a decision does, with the code that `pack` uses.
// A decision is [kind, subject, action, other, name], as in decisions.py.

const STOPPED = "The review cannot be reached. If it has stopped, start it again, and open the address that it prints.";
let requests = Promise.resolve(); // Requests that change or read the decisions are sent one after another.
let state; // This is the server's latest answer, which review_state.py describes.

async function post(route, asked) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(asked) };
  const response = await fetch(route, options).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (!response?.ok || !answer) throw new Error(answer?.error ?? STOPPED);
  return answer;
}

// Ask for something to show. If that fails, say so.
function ask(route, asked) {
  return post(route, asked).catch((error) => {
    byId("message").textContent = error.message;
    throw error;
  });
}

function onPage(selector) {
  return [...byId("list").querySelectorAll(selector)];
}

function numbers(elements, key) {
  return elements.map((each) => Number(each.dataset[key]));
}

function button(text, onclick, properties = {}) {
  // The second click of a double click may land on another button, if the first one changed the page.
  return element("button", { type: "button", onclick: (event) => event.detail > 1 || onclick(), ...properties }, text);
}

// Send "state", "decide" or "undo", and show what `pack` would now do. `what` describes a change, in case it fails.
function send(route, asked = {}, what = "") {
  const request = async () => {
    const ids = numbers(onPage("[data-image]"), "image");
    const labels = [...numbers(onPage("[data-identity]"), "identity"), ...numbers(onPage("[data-side]"), "side")];
    const shownPairs = onPage("[data-lesser]").map((panel) => [panel.dataset.lesser, panel.dataset.greater].map(Number));
    try {
      showState(await post(route, { ...asked, ids, labels, pairs: shownPairs }));
      return true;
    } catch (error) {
      byId("message").textContent = what ? "" : error.message;
      if (what) showFailure(`Not saved: ${what}. ${error.message}`, () => change(route, asked, what));
      return false;
    }
  };
  return (requests = requests.then(request));
}

// Send a change. If it may alter the names, the faces or the images that the view lists, build the view again.
async function change(route, asked, what) {
  const isLocal = asked.step?.every(([kind, , action]) => kind === "image" && action !== "face");
  if (!(await send(route, asked, what)) || isLocal) return;
  const focused = onPage("[tabindex='0']").indexOf(document.activeElement);
  const ticked = numbers(selectedCards(), "image");
  const scroll = scrollY;
  await render();
  scrollTo(0, scroll);
  onPage("[tabindex='0']")[focused]?.focus({ preventScroll: true });
  select(onPage(".card").filter((card) => ticked.includes(Number(card.dataset.image))));
}

function decide(step, what) {
  return change("decide", { step }, what);
}

function undo() {
  return change("undo", {}, "the undo");
}

// Showing the state

// A failure stays on the screen until the user deals with it.
function showFailure(text, retry) {
  const failure = element("p", { className: "notice" }, element("span", {}, text));
  failure.append(button("Try again", () => (failure.remove(), retry())), button("Dismiss", () => failure.remove()));
  byId("problems").append(failure);
}

function showFate(owner, fate) {
  if (!fate) return; // Another page is showing now, and it sends its own request.
  const line = owner.querySelector(":scope > .fate");
  if (line) line.textContent = `${fate.decided ? "✓ " : ""}${fate.text}`;
  owner.classList.toggle("decided", fate.decided);
  owner.classList.toggle("dropped", fate.dropped);
}

function showNames({ created, renamed, letters }) {
  const audited = audit.foundIn.length;
  audit.names.splice(audited, Infinity, ...created.map(([name]) => name));
  audit.portraits.splice(audited, Infinity, ...created.map(([, portrait]) => portrait));
  names = Object.assign([...audit.names], renamed);
  Object.assign(audit.letters, letters);
}

function showProgress() {
  for (const tile of document.querySelectorAll("[data-queue]")) {
    const { left, total } = state.queues[tile.dataset.queue];
    tile.querySelector("b").textContent = left ? `${number(left)} of ${number(total)} left` : `✓ All ${number(total)} done`;
  }
  const { show, identity } = currentView();
  const here = identity === null && state.queues[show];
  const left = Object.values(state.queues).reduce((sum, queue) => sum + queue.left, 0);
  byId("undecided").textContent = left ? `Next undecided (${number(here?.left || left)})` : "All decided";
  byId("undecided").disabled = !left;
}

function showState(answer) {
  state = answer;
  showNames(state);
  for (const figure of onPage("[data-image]")) showFate(figure, state.images[figure.dataset.image]);
  for (const header of onPage("[data-identity]")) showFate(header, state.identities[header.dataset.identity]);
  for (const side of onPage("[data-side]")) showFate(side, state.identities[side.dataset.side]);
  for (const panel of onPage("[data-lesser]")) showFate(panel, state.pairs[`${panel.dataset.lesser},${panel.dataset.greater}`]);
  for (const outcome of document.querySelectorAll(".outcome")) outcome.textContent = state.outcome;
  if (state.message) byId("message").textContent = state.message;
  byId("undo").disabled = !state.steps;
  showProgress();
}

// Go to the next item that needs a decision: further on in this queue, then from its start, and then in another queue.
async function goToUndecided() {
  const { show, query, identity } = currentView();
  const place = query || identity !== null ? undefined : lastFocused?.closest("#list [data-place]")?.dataset.place;
  await requests;
  const found = await ask("undecided", { queue: show, after: Number(place ?? -1) });
  if (!found.queue) return;
  const size = { split: PAGE_SIZES.pairs, contested: PAGE_SIZES.identities, proposed: PAGE_SIZES.identities }[found.queue];
  const view = { show: found.queue, query: "", identity: null, page: Math.floor(found.place / (size ?? IMAGES_A_PAGE)) };
  if (addressOf(view) !== addressOf(currentView())) await go(view);
  const [item] = onPage(`[data-place="${found.place}"]`);
  const stop = item.querySelector(found.queue === "contested" ? ".merge:not(.decided)" : "[tabindex='0']") ?? item;
  stop.focus({ preventScroll: true });
  stop.scrollIntoView({ block: "center" });
}

// The whole photo

async function showPhoto(image, card) {
  const closeUp = byId("closer").firstChild; // If another image is enlarged meanwhile, this leaves the page.
  const { url, faces, chosen } = await ask("photo", { id: image.id });
  if (!url) return;
  const percent = (share) => `${100 * share}%`;
  const marks = (faces ?? []).map(([left, top, right, bottom], faceNumber) => {
    const isChosen = faceNumber === chosen;
    const choose = () => (byId("closer").close(), chooseFace(image, card, faceNumber));
    const mark = button("", choose, { className: isChosen ? "chosen" : "", disabled: isChosen, ariaLabel: `Use face ${faceNumber + 1}` });
    Object.assign(mark.style, { left: percent(left), top: percent(top), width: percent(right - left), height: percent(bottom - top) });
    mark.style.zIndex = Math.round(100 * (1 - (right - left))); // A small face lies above a large one.
    return mark;
  });
  const advice = ["No face was found in this photo.", "The frame marks the face that was cropped."][marks.length]
    ?? "The solid frame marks the face that is packed. Click another face to keep the photo with that face.";
  const photo = element("div", { className: "photo" }, element("img", { src: url, alt: "The whole photo" }), ...marks);
  closeUp.before(photo, note(faces ? advice : "This older audit did not record where the faces are."));
}

function startReview(firstState) {
  state = firstState;
  showNames(state);
  start({
    home: Object.keys(state.queues).find((queue) => state.queues[queue].left) ?? "all",
    face: async (id) => (id < 0 ? null : `face/${id}?${state.faces[id] ?? ""}`), // A browser reuses the picture of a URL.
    sections: (labels) => ask("sections", { labels }),
    images: (asked) => ask("images", asked),
    copies: (asked) => ask("copies", asked),
    limit: () => null,
    missing: () => "unreadable, or changed since the audit",
    enlarged: showPhoto,
    shown() {
      addAllControls();
      return send("state");
    },
  });
}
