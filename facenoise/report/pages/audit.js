// This script shows the views of an audit, with their search, filters and paging. Only the current page is built.
// The URL holds the view, as #show=…&q=…&page=… or #identity=…, so that Back and reloading restore it.
//
// `start` takes a `source` of images. These functions of the source return promises:
//   face(id)           The URL of the image, or null.
//   sections(labels)   For each label, the cards of some accepted faces and of the first suspects.
//   images(asked)      { total, items }, where the items are `count` cards from `start`. The `list` is "borderline",
//                      "search", or "identity" with a `label`. An image matches a search if its path contains `text`,
//                      or if its label is one of `labels`.
//   copies(asked)      The same, where each item is a near-duplicate and its original.
// The source also has these members:
//   home               The view to open first.
//   limit(list)        A sentence for the reader if the source holds only a part of that list, and otherwise null.
//   shown()            A function that is called after each page has been built.

const IDENTITIES_A_PAGE = 20;
const PAIRS_A_PAGE = 10;
const IMAGES_A_PAGE = 60;

const identityFilters = {
  all: () => true,
  wrong: (label) => wrongCount(label) > 0,
  closed: (label) => closedCounts[label] > 0,
  open: (label) => openCounts[label] > 0,
  contested: (label) => audit.contested[label],
  second: (label) => audit.second[label],
  small: (label) => !audit.checked[label],
};
const searchableNames = audit.names.map((name) => words(name).join(""));
let latestRequest = 0;

// Searching

// Split a text into words, ignoring letter case, accents and punctuation.
function words(text) {
  return text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];
}

// Return a filter that accepts a label if its name contains every word of the query, in any order.
function nameMatcher(query) {
  const wanted = words(query);
  if (!wanted.length) return (label) => audit.names[label].includes(query);
  return (label) => wanted.every((word) => searchableNames[label].includes(word));
}

// Keep only the last folder and the file name, because a pasted path may start anywhere.
function pathText(query) {
  return query.replace(/^["']|["']$/g, "").split(/[\\/]/).slice(-2).join("/");
}

// A view consists of parts. Each of these functions returns a promise of { title, total, pages, content }.

function slice(items, page, size) {
  return items.slice(page * size, (page + 1) * size);
}

async function loadSections(labels) {
  const all = [...new Set(labels.flatMap((label) => [label, ...pairsOf(label).flatMap((pair) => [pair.lesser, pair.greater])]))];
  const found = await source.sections(all);
  return new Map(found.map(([accepted, suspects], place) => (
    [all[place], { accepted: accepted.map(readCard), suspects: suspects.map(readCard) }]
  )));
}

async function identitiesPart({ show, query, page }, title = "Identities") {
  const labels = audit.order.filter(identityFilters[show] ?? identityFilters.all).filter(nameMatcher(query));
  const shown = slice(labels, page, IDENTITIES_A_PAGE);
  const sections = await loadSections(shown);
  const content = shown.map((label) => identitySection(label, sections));
  return { title, total: labels.length, pages: labels.length / IDENTITIES_A_PAGE, content };
}

async function pairsPart({ query, page }) {
  const matches = nameMatcher(query);
  const found = pairs.filter((pair) => matches(pair.lesser) || matches(pair.greater));
  const shown = slice(found, page, PAIRS_A_PAGE);
  const sections = await loadSections(shown.map((pair) => pair.lesser));
  const content = shown.map((pair) => pairPanel(pair, sections));
  return { title: "Merges and near misses", total: found.length, pages: found.length / PAIRS_A_PAGE, content };
}

function asking({ query, page }, more) {
  const labels = query ? audit.order.filter(nameMatcher(query)) : [];
  return { text: pathText(query), labels, start: page * IMAGES_A_PAGE, count: IMAGES_A_PAGE, ...more };
}

function cardsPart(title, list, total, cards) {
  const limit = source.limit(list);
  return { title, total, pages: total / IMAGES_A_PAGE, content: cards.length ? [row(cards)] : [], limit };
}

async function imagesPart(view, list, title) {
  const { total, items } = await source.images(asking(view, { list }));
  return cardsPart(title, list, total, items.map(readCard).map(looseCard));
}

async function copiesPart(view) {
  const { total, items } = await source.copies(asking(view));
  return cardsPart("Near-duplicates", "copies", total, items.map((pair) => copiesCard(pair.map(readCard))));
}

async function oneIdentityPart(view, label) {
  const [sections, { total, items }] = await Promise.all([
    loadSections([label]),
    source.images(asking(view, { list: "identity", label })),
  ]);
  const images = items.map(readCard);
  const clean = images.filter((image) => isAccepted(image, label));
  const section = element("section", {}, ...identityHead(label, sections));
  section.append(...suspectGroups(label, images.filter((image) => !isAccepted(image, label))));
  if (clean.length) section.append(element("h4", {}, "Accepted, from the least typical on"), row(clean.map(memberCard)));
  return { ...cardsPart("", "identity", total, []), content: [section] };
}

function partsOf(view) {
  const label = audit.names.indexOf(view.identity);
  if (view.identity !== null) return label < 0 ? [] : [oneIdentityPart(view, label)];
  const searchesAll = view.query && ["all", "decide"].includes(view.show);
  if (searchesAll) return [identitiesPart(view), imagesPart(view, "search", "Images")];
  if (view.show === "decide") {
    const contested = identitiesPart({ ...view, show: "contested" }, "Contested folders");
    return [contested, pairsPart(view), imagesPart(view, "borderline", "Borderline images")];
  }
  if (view.show === "split") return [pairsPart(view)];
  if (view.show === "borderline") return [imagesPart(view, "borderline", "Borderline images")];
  if (view.show === "copies") return [copiesPart(view)];
  return [identitiesPart(view)];
}

// The address and the page

function currentView() {
  const address = new URLSearchParams(location.hash.slice(1));
  const isKnown = [...byId("filter").options].some((option) => option.value === address.get("show"));
  return {
    show: isKnown ? address.get("show") : source.home,
    query: address.get("q")?.trim() ?? "",
    page: Math.max((parseInt(address.get("page"), 10) || 1) - 1, 0),
    identity: address.get("identity"),
  };
}

function addressOf({ show, query, page, identity }) {
  const fields = identity === null ? { show, q: query } : { identity };
  const given = Object.entries({ ...fields, page: page && page + 1 }).filter(([, value]) => value);
  return `#${new URLSearchParams(given)}`;
}

function go(changes, { replace = false } = {}) {
  const address = addressOf({ ...currentView(), ...changes });
  if (replace) location.replace(address);
  else location.hash = address;
}

function nothingFound(view) {
  if (!view.query || ["all", "decide"].includes(view.show)) return [note("There is nothing to show here.")];
  const everywhere = element("a", { href: addressOf({ ...view, show: "all", page: 0 }) }, "Search everything");
  return [note("Nothing matches in this view. ", everywhere)];
}

async function render() {
  const view = currentView();
  const request = ++latestRequest;
  byId("filter").value = view.show;
  if (byId("search").value.trim() !== view.query) byId("search").value = view.query;
  byId("overview").hidden = Boolean(view.query) || view.identity !== null; // This makes room for results on a phone.
  byId("list").ariaBusy = true;

  const parts = await Promise.all(partsOf(view));
  if (request !== latestRequest) return;
  const filled = parts.filter((part) => part.content.length);
  const heading = (part) => (part.title ? [element("h2", {}, `${part.title}: ${part.total.toLocaleString("en")}`)] : []);
  byId("list").replaceChildren(
    ...(filled.length ? filled.flatMap((part) => [...heading(part), ...part.content]) : nothingFound(view)),
    ...parts.filter((part) => part.limit).map((part) => note(part.limit)),
  );

  const pages = Math.ceil(Math.max(filled.length && 1, ...parts.map((part) => part.pages)));
  byId("status").textContent = pages ? `Page ${view.page + 1} of ${pages.toLocaleString("en")}` : "Nothing matches";
  byId("back").disabled = view.page === 0;
  byId("next").disabled = view.page + 1 >= pages;
  await source.shown();
  byId("list").ariaBusy = false;
}

function start(chosenSource) {
  source = chosenSource;
  // Only the first letter of a search adds an entry to the browser's history.
  byId("search").oninput = (event) => (
    go({ query: event.target.value.trim(), page: 0, identity: null }, { replace: Boolean(currentView().query) })
  );
  byId("filter").onchange = (event) => go({ show: event.target.value, page: 0, identity: null });
  byId("back").onclick = () => go({ page: currentView().page - 1 });
  byId("next").onclick = () => go({ page: currentView().page + 1 });
  onhashchange = () => render().then(() => scrollTo(0, 0));
  render();
}
