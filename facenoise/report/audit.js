// The list of identities in an audit's report, with its search, filters and pages.
// Names and paths reach the page only as text nodes. Only one page of identities is ever built.
//
// audit_report.py defines `audit`. A face is a base64 JPEG, or "" if the image is bad.
//   names, sameAs, second, checked  By label: its name; the label of the same person, or -1; whether it holds a
//                                   second person; whether it has enough images to judge.
//   counts                          The numbers of clean, closed-set and open-set images, each by label.
//   order, shard                    The labels, worst first, and the shard that has the faces of each.
//   first                           Shard 0. The others are the files faces/NUMBER.js.
//   copies                          Pairs of a near-duplicate and its original, each as [path, label, face].
// A shard has `portraits`, a typical face by label, and `cards`, the suspects by label.

const PAGE_SIZE = 20;
const NO_SHARD = -1; // For identities that the report has no room to picture.

const [cleanCounts, closedCounts, openCounts] = audit.counts;
const searchableNames = audit.names.map(searchable);
const shardOfLabel = new Map(audit.order.map((label, place) => [label, audit.shard[place]]));

// By the value of each option in the menu, except "copies", which lists images.
const filters = {
  all: () => true,
  wrong: (label) => wrongCount(label) > 0,
  closed: (label) => closedCounts[label] > 0,
  open: (label) => openCounts[label] > 0,
  second: (label) => audit.second[label],
  split: (label) => audit.sameAs[label] >= 0,
  small: (label) => !audit.checked[label],
};

const shards = new Map([
  [0, Promise.resolve(audit.first)],
  [NO_SHARD, Promise.resolve(null)],
]);
const shardResolvers = new Map();
let currentPage = 0;

function searchable(text) {
  return text.toLowerCase().replaceAll("_", " ");
}

function wrongCount(label) {
  return closedCounts[label] + openCounts[label];
}

// A promise of the shard, or of null if its file is missing.
// A page opened from disk may not fetch files, but it may run scripts.
function loadShard(number) {
  if (!shards.has(number)) {
    shards.set(number, new Promise((resolve) => {
      shardResolvers.set(number, resolve);
      document.head.append(element("script", { src: `faces/${number}.js`, onerror: () => resolve(null) }));
    }));
  }
  return shards.get(number);
}

// Each shard's file calls this.
function receive(number, shard) {
  shardResolvers.get(number)(shard);
}

function byId(id) {
  return document.getElementById(id);
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function note(text) {
  return element("p", { className: "quiet" }, text);
}

function face(jpeg, title, className = "") {
  const picture = jpeg ? { src: `data:image/jpeg;base64,${jpeg}`, alt: title } : { alt: "unreadable" };
  return element("span", {}, element("img", { className, ...picture }), title);
}

// A row of faces, over lines of text.
function card(className, faces, ...lines) {
  const caption = element("figcaption", {}, ...lines.map((line) => element("div", {}, line)));
  return element("figure", { className }, element("div", {}, ...faces), caption);
}

// `suggested` is the label of the person whom a closed-set face shows, and -1 for an open-set face.
function suspectCard(label, portraits, [path, suggested, probability, jpeg]) {
  const faces = [face(jpeg, "suspect", "suspect"), face(portraits[label], "given")];
  const percent = `${Math.round(100 * probability)}%`;
  if (suggested < 0) {
    return card("open", faces, `Nobody listed (${percent})`, path);
  }
  faces.push(face(portraits[suggested], "suggested"));
  return card("closed", faces, `${audit.names[suggested]} (${percent})`, path);
}

// The person's other name, if they have one, and then the suspects. With neither, just the portrait.
function identityCards(label, { portraits, cards: suspects }) {
  const cards = suspects[label].map((suspect) => suspectCard(label, portraits, suspect));
  const given = face(portraits[label], "given");
  const sameAs = audit.sameAs[label];
  if (sameAs >= 0) {
    cards.unshift(card("", [given, face(portraits[sameAs], "same as")], audit.names[sameAs]));
  }
  return cards.length ? cards : [card("", [given])];
}

function identityFacts(label) {
  const wrong = wrongCount(label);
  const images = cleanCounts[label] + wrong;
  const sameAs = audit.sameAs[label];
  const facts = [
    images === 1 ? "1 image" : `${images} images`,
    audit.checked[label] ? `${Math.round(100 * wrong / images)}% wrong` : "too few images to judge",
  ];
  if (closedCounts[label]) facts.push(`${closedCounts[label]} closed-set`);
  if (openCounts[label]) facts.push(`${openCounts[label]} open-set`);
  if (audit.second[label]) facts.push("holds a second person");
  if (sameAs >= 0) facts.push(`same person as ${audit.names[sameAs]}`);
  return facts.join(" · ");
}

// Its faces are added once their shard has loaded.
function identitySection(label) {
  const heading = element("h3", {}, audit.names[label]);
  const gallery = element("div", { className: "gallery" });
  const section = element("section", {}, heading, note(identityFacts(label)), gallery);
  loadShard(shardOfLabel.get(label)).then((shard) => {
    let notPictured = wrongCount(label);
    if (shard) {
      gallery.append(...identityCards(label, shard));
      notPictured -= shard.cards[label].length;
    }
    if (notPictured) section.append(note(`Not pictured: ${notPictured}. See samples.csv.`));
  });
  return section;
}

function duplicateCard([copy, original]) {
  const [copyPath, , copyJpeg] = copy;
  const [originalPath, , originalJpeg] = original;
  return card("", [face(copyJpeg, "copy"), face(originalJpeg, "original")], copyPath, originalPath);
}

function onCurrentPage(items) {
  return items.slice(currentPage * PAGE_SIZE, (currentPage + 1) * PAGE_SIZE);
}

// This and `listDuplicates` fill the list with the current page, and return the number of matches on all pages.
function listIdentities(matches) {
  const labels = audit.order.filter(matches);
  byId("list").replaceChildren(...onCurrentPage(labels).map(identitySection));
  return labels.length;
}

function listDuplicates(matches) {
  const pairs = audit.copies.filter((pair) => pair.some(([, label]) => matches(label)));
  const gallery = element("div", { className: "gallery" }, ...onCurrentPage(pairs).map(duplicateCard));
  byId("list").replaceChildren(note("duplicates.csv has them all."), gallery);
  return pairs.length;
}

function updatePager(total) {
  const first = currentPage * PAGE_SIZE + 1;
  const last = Math.min((currentPage + 1) * PAGE_SIZE, total);
  byId("status").textContent = total ? `${first} to ${last} of ${total.toLocaleString("en")}` : "Nothing matches";
  byId("back").disabled = currentPage === 0;
  byId("next").disabled = last === total;
}

function showPage(page) {
  currentPage = page;
  const query = searchable(byId("search").value.trim());
  const matchesQuery = (label) => searchableNames[label].includes(query);
  const filter = byId("filter").value;
  const total = filter === "copies"
    ? listDuplicates(matchesQuery)
    : listIdentities((label) => filters[filter](label) && matchesQuery(label));
  updatePager(total);
  scrollTo(0, 0);
}

byId("search").oninput = () => showPage(0);
byId("filter").onchange = () => showPage(0);
byId("back").onclick = () => showPage(currentPage - 1);
byId("next").onclick = () => showPage(currentPage + 1);
showPage(0);
