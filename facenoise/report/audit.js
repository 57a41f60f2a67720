// Names and paths reach the page only as text nodes. Only one page of identities is ever built.
const PAGE = 20;
const [clean, closed, open_] = audit.counts;
const byId = (id) => document.getElementById(id);
const plain = (text) => text.toLowerCase().replaceAll("_", " ");
const searchable = audit.names.map(plain);
const shardOf = new Map(audit.order.map((label, place) => [label, audit.shard[place]]));
const filters = {
  all: () => true,
  wrong: (i) => closed[i] + open_[i],
  closed: (i) => closed[i],
  open: (i) => open_[i],
  second: (i) => audit.second[i],
  twin: (i) => audit.sameAs[i] >= 0,
  tiny: (i) => !audit.judged[i],
};
const shards = new Map([[0, Promise.resolve(audit.first)], [-1, Promise.resolve(null)]]);
const waiting = new Map();
let page = 0;

// A page opened from disk may not fetch files, but it may run scripts. Each shard calls this.
function receive(number, content) {
  waiting.get(number)(content);
}

function shard(number) {
  if (!shards.has(number)) {
    shards.set(number, new Promise((resolve) => {
      waiting.set(number, resolve);
      document.head.append(element("script", { src: `faces/${number}.js`, onerror: () => resolve(null) }));
    }));
  }
  return shards.get(number);
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function face(jpeg, title, className = "") {
  const picture = jpeg ? { src: `data:image/jpeg;base64,${jpeg}`, alt: title } : { alt: "unreadable" };
  return element("span", {}, element("img", { className, ...picture }), title);
}

function card(className, faces, ...lines) {
  const caption = element("figcaption", {}, ...lines.map((line) => element("div", {}, line)));
  return element("figure", { className }, element("div", {}, ...faces), caption);
}

function cards(label, content) {
  const given = () => face(content.portraits[label], "given");
  const made = content.cards[label].map(([path, rival, probability, jpeg]) => {
    const faces = [face(jpeg, "suspect", "suspect"), given()];
    const sure = `${Math.round(100 * probability)}%`;
    return rival < 0
      ? card("open", faces, `Nobody listed (${sure})`, path)
      : card("closed", [...faces, face(content.portraits[rival], "suggested")], `${audit.names[rival]} (${sure})`, path);
  });
  const twin = audit.sameAs[label];
  if (twin >= 0) made.unshift(card("", [given(), face(content.portraits[twin], "same as")], audit.names[twin]));
  return made.length ? made : [card("", [given()])];
}

function identity(label) {
  const wrong = closed[label] + open_[label], images = clean[label] + wrong, twin = audit.sameAs[label];
  const facts = [
    `${images} image${images === 1 ? "" : "s"}`,
    audit.judged[label] ? `${Math.round(100 * wrong / images)}% wrong` : "too few images to judge",
    closed[label] && `${closed[label]} closed-set`,
    open_[label] && `${open_[label]} open-set`,
    audit.second[label] && "holds a second person",
    twin >= 0 && `same person as ${audit.names[twin]}`,
  ];
  const gallery = element("div", { className: "gallery" });
  const note = (text) => element("p", { className: "quiet" }, text);
  const made = element("section", {}, element("h3", {}, audit.names[label]), note(facts.filter(Boolean).join(" · ")), gallery);
  shard(shardOf.get(label)).then((content) => {
    if (content) gallery.append(...cards(label, content));
    const hidden = wrong - (content ? content.cards[label].length : 0);
    if (hidden) made.append(note(`Not pictured: ${hidden}. See samples.csv.`));
  });
  return made;
}

function copy([[path, label, jpeg], [originalPath, originalLabel, originalJpeg]]) {
  return card("", [face(jpeg, "copy"), face(originalJpeg, "original")], path, originalPath);
}

function show(wanted) {
  const query = plain(byId("search").value.trim()), filter = byId("filter").value;
  const matches = (label) => searchable[label].includes(query);
  const found = filter === "copies"
    ? audit.copies.filter((pair) => pair.some(([, label]) => matches(label)))
    : audit.order.filter((label) => filters[filter](label) && matches(label));
  const part = found.slice(wanted * PAGE, (wanted + 1) * PAGE);
  page = wanted;
  byId("list").replaceChildren(...(filter === "copies"
    ? [element("p", { className: "quiet" }, "duplicates.csv has them all."), element("div", { className: "gallery" }, ...part.map(copy))]
    : part.map(identity)));
  byId("status").textContent = found.length
    ? `${page * PAGE + 1} to ${page * PAGE + part.length} of ${found.length.toLocaleString("en")}` : "Nothing matches";
  byId("back").disabled = page === 0;
  byId("next").disabled = (page + 1) * PAGE >= found.length;
  scrollTo(0, 0);
}

byId("search").oninput = byId("filter").onchange = () => show(0);
byId("back").onclick = () => show(page - 1);
byId("next").onclick = () => show(page + 1);
show(0);
