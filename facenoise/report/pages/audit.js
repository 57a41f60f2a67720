// This script shows the views of an audit, with their search, filters and paging. Only the current page is built.
// The URL holds the view, as #show=…&q=…&page=… or #identity=…, so that Back and reloading restore it.
//
// `start` takes a `source` of images. These functions of the source return promises:
//   face(id)           The URL of the image, or null.
//   sections(labels)   For each label, the cards of some accepted faces and of the first suspects.
//   images(asked)      { total, items }, where the items are `count` cards from `start`. The `list` is one of
//                      `IMAGE_LISTS`, or "identity" with a `label`. An image matches a search if its path contains
//                      `text`, or if its label is one of `labels`.
//   copies(asked)      The same, where each item is a near-duplicate and its original.
// The source also has these members:
//   home                    The view to open first.
//   limit(list)             A sentence for the reader if the source holds only a part of that list, and otherwise null.
//   missing(id)             The few words to show in place of a face that could not be loaded.
//   enlarged(image, card)   A function that is called after an image has been enlarged.
//   shown()                 A function that is called after each page has been built.

const IMAGES_A_PAGE = 60;
const PAGE_SIZES = { identities: 20, pairs: 10 };
// Each list of images has a title, and a line for its cards.
const IMAGE_LISTS = {
  search: ["Images", probabilityLine],
  borderline: ["Borderline images", probabilityLine],
  unlabelled: ["Photos with no label", qualityLine],
  groups: ["Photos with several faces", qualityLine],
  smallest: ["Images, the smallest face first", qualityLine],
  blurriest: ["Images, the least sharp first", qualityLine],
  faintest: ["Images, the lowest detector score first", qualityLine],
};
// Each list of identities has a title, and a function that returns its labels.
const IDENTITY_LISTS = {
  all: ["Identities", () => everyLabel()],
  contested: ["Contested folders", () => audit.contested],
  proposed: ["New identities", () => audit.proposed],
  wrong: ["Identities with wrong labels", () => audit.order.filter((label) => wrongCount(label))],
  closed: ["Identities with closed-set labels", () => audit.order.filter((label) => closedCounts[label])],
  open: ["Identities with open-set labels", () => audit.order.filter((label) => openCounts[label])],
  second: ["Identities that hold a second person", () => audit.order.filter((label) => audit.second[label])],
  small: ["Identities with too few images to judge", () => audit.order.filter((label) => !audit.checked[label])],
};
const searchableNames = new Map();
let latestRequest = 0;

// The identities that a user created come first.
function everyLabel() {
  return [...[...names.keys()].slice(audit.foundIn.length), ...audit.order];
}

// Searching

// Return a text in lower case and in ASCII. `audit.letters` has the transliteration of each character that matters.
function plain(text) {
  return text.normalize("NFC").replace(/[^\0-\x7f]/gu, (letter) => audit.letters[letter] ?? letter).toLowerCase();
}

function words(text) {
  return plain(text).match(/[\p{L}\p{N}]+/gu) ?? [];
}

function searchableName(label) {
  if (!searchableNames.has(names[label])) searchableNames.set(names[label], words(names[label]).join(""));
  return searchableNames.get(names[label]);
}

// Return the labels whose name contains every word of the query, in any order.
function named(query, labels = everyLabel()) {
  const wanted = words(query);
  if (!wanted.length) return labels.filter((label) => names[label].includes(query));
  return labels.filter((label) => wanted.every((word) => searchableName(label).includes(word)));
}

// Return the `labels` that a query matches, and the `text` to look for in the images' paths.
// A pasted path may start anywhere, so only its last folder and its file name count.
function readQuery(query) {
  const parts = query.replace(/^["']|["']$/g, "").split(/[\\/]/);
  if (parts.length === 1) return { labels: named(parts[0]), text: parts[0] };
  const last = parts.findLast(Boolean) ?? "";
  const folders = everyLabel().filter((label) => plain(audit.names[label]) === plain(last));
  if (folders.length) return { labels: folders, text: `${last}/` };
  return { labels: named(query), text: parts.slice(-2).join("/") };
}

// A view consists of parts. Each of these functions returns a promise of { title, total, size, content, limit }.

// Record the place of each item in its list, so that the review can go to it.
function numbered(items, page, size) {
  items.forEach((item, place) => (item.dataset.place = page * size + place));
  return items;
}

async function loadSections(labels) {
  const all = [...new Set(labels.flatMap((label) => [label, ...pairsOf(label).flatMap((pair) => [pair.lesser, pair.greater])]))];
  const found = await source.sections(all);
  return new Map(found.map(([accepted, suspects], place) => (
    [all[place], { accepted: accepted.map(readCard), suspects: suspects.map(readCard) }]
  )));
}

function matcher(query) {
  const found = query && new Set(readQuery(query).labels);
  return (label) => !query || found.has(label);
}

async function identitiesPart({ show, query, page }) {
  const [title, list] = IDENTITY_LISTS[show];
  const size = PAGE_SIZES.identities;
  const labels = list().filter(matcher(query));
  const shown = labels.slice(page * size, (page + 1) * size);
  const sections = await loadSections(shown);
  return { title, total: labels.length, size, content: numbered(shown.map((label) => identitySection(label, sections)), page, size) };
}

async function pairsPart({ query, page }) {
  const matches = matcher(query);
  const size = PAGE_SIZES.pairs;
  const found = pairs.filter((pair) => matches(pair.lesser) || matches(pair.greater));
  const shown = found.slice(page * size, (page + 1) * size);
  const sections = await loadSections(shown.map((pair) => pair.lesser));
  const content = numbered(shown.map((pair) => pairPanel(pair, sections)), page, size);
  return { title: "Merges and near misses", total: found.length, size, content };
}

function asking({ query, page }, more) {
  return { ...(query ? readQuery(query) : { text: "", labels: [] }), start: page * IMAGES_A_PAGE, count: IMAGES_A_PAGE, ...more };
}

function cardsPart({ page }, title, list, total, cards) {
  const content = group("", numbered(cards, page, IMAGES_A_PAGE), "open-to-doubt");
  return { title, total, size: IMAGES_A_PAGE, content, limit: source.limit(list) };
}

async function imagesPart(view, list) {
  const [title, lineOf] = IMAGE_LISTS[list];
  const { total, items } = await source.images(asking(view, list === "search" ? { list, labels: [] } : { list }));
  return cardsPart(view, title, list, total, items.map(readCard).map((image) => looseCard(image, lineOf(image))));
}

async function copiesPart(view) {
  const { total, items } = await source.copies(asking(view));
  return cardsPart(view, "Near-duplicates", "copies", total, items.map((pair) => copiesCard(pair.map(readCard))));
}

async function oneIdentityPart(view, label) {
  const [sections, { total, items }] = await Promise.all([
    loadSections([label]),
    source.images(asking(view, { list: "identity", label })),
  ]);
  const content = [wholeIdentity(label, sections, items.map(readCard))];
  return { total, size: IMAGES_A_PAGE, content, limit: source.limit("identity") };
}

function partsOf(view) {
  const label = audit.names.indexOf(view.identity);
  if (view.identity !== null) return label < 0 ? [] : [oneIdentityPart(view, label)];
  if (view.show === "all" && view.query) return [identitiesPart(view), imagesPart(view, "search")];
  if (view.show === "split") return [pairsPart(view)];
  if (view.show === "copies") return [copiesPart(view)];
  return [view.show in IMAGE_LISTS ? imagesPart(view, view.show) : identitiesPart(view)];
}

// The address

function currentView() {
  const address = new URLSearchParams(location.hash.slice(1));
  const query = address.get("q")?.trim() ?? "";
  const isKnown = [...byId("filter").options].some((option) => option.value === address.get("show"));
  return {
    show: isKnown ? address.get("show") : query ? "all" : source.home,
    query,
    page: Math.max((parseInt(address.get("page"), 10) || 1) - 1, 0),
    identity: address.get("identity"),
  };
}

function addressOf({ show, query, page, identity }) {
  const fields = identity === null ? { show, q: query } : { identity };
  const given = Object.entries({ ...fields, page: page && page + 1 }).filter(([, value]) => value);
  return `#${new URLSearchParams(given)}`;
}

// Show the view at an address. Each entry of the browser's history records its scroll position, and how many steps
// back the last list of identities or images is.
async function visit(address, { replace = false } = {}) {
  const state = history.state ?? {};
  const stepsFromList = currentView().identity === null ? 1 : state.stepsFromList && state.stepsFromList + 1;
  rememberScroll();
  if (replace) history.replaceState({}, "", address);
  else history.pushState({ stepsFromList }, "", address);
  await render();
  scrollToList();
}

function go(changes, options) {
  return visit(addressOf({ ...currentView(), ...changes }), options);
}

function rememberScroll() {
  history.replaceState({ ...history.state, scroll: scrollY }, "");
}

function scrollToList() {
  byId("list-top").scrollIntoView();
}

async function restore() {
  await render();
  if (history.state?.scroll !== undefined) scrollTo(0, history.state.scroll);
  else if (location.hash) scrollToList();
}

// The page

function backLink() {
  const steps = history.state?.stepsFromList;
  const link = element("a", { id: "return", href: "#show=all" }, steps ? "← Back to the list" : "← All identities");
  if (steps) link.onclick = (event) => (event.preventDefault(), history.go(-steps));
  return link;
}

function nothingFound(view) {
  if (view.identity !== null) return note("No identity has this name.");
  if (!view.query) return note("The audit found nothing of this kind.");
  if (view.show === "all") return note("No name or path matches this search.");
  return note("Nothing matches in this view. ", element("a", { href: addressOf({ ...view, show: "all", page: 0 }) }, "Search everything"));
}

async function render() {
  const view = currentView();
  const request = ++latestRequest;
  byId("filter").value = view.identity === null ? view.show : "all";
  if (byId("search").value.trim() !== view.query) byId("search").value = view.query;
  byId("list").ariaBusy = true;

  const parts = await Promise.all(partsOf(view));
  if (request !== latestRequest) return;
  const filled = parts.filter((part) => part.content.length);
  const heading = (part) => (part.title ? [element("h2", {}, `${part.title}: ${number(part.total)}`)] : []);
  byId("list").replaceChildren(
    ...(view.identity === null ? [] : [backLink()]),
    ...(filled.length ? filled.flatMap((part) => [...heading(part), ...part.content]) : [nothingFound(view)]),
    ...parts.filter((part) => part.limit).map((part) => note(part.limit)),
  );

  const pages = Math.ceil(Math.max(1, ...parts.map((part) => part.total / part.size)));
  byId("status").textContent = `${number(view.page + 1)} of ${number(pages)}`;
  byId("back").disabled = view.page === 0;
  byId("next").disabled = view.page + 1 >= pages;
  await source.shown();
  if (request === latestRequest) byId("list").ariaBusy = false;
}

function start(chosenSource) {
  source = chosenSource;
  byId("search").oninput = (event) => {
    const { query, show, identity } = currentView();
    // A search starts in everything, unless the user has chosen a view. Only its first letter adds to the history.
    const changes = { query: event.target.value.trim(), show: location.hash && identity === null ? show : "all" };
    go({ ...changes, page: 0, identity: null }, { replace: Boolean(query) });
  };
  byId("filter").onchange = (event) => go({ show: event.target.value, page: 0, identity: null });
  byId("back").onclick = () => go({ page: currentView().page - 1 });
  byId("next").onclick = () => go({ page: currentView().page + 1 });
  byId("closer").onclick = (event) => event.target.closest(".photo") || byId("closer").close();
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#'][href*='=']");
    if (!link || event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    visit(link.hash);
  });
  history.scrollRestoration = "manual"; // The browser would restore the position before the page has been built.
  onscrollend = () => byId("list").ariaBusy === "true" || rememberScroll();
  onpopstate = restore;
  restore();
}
