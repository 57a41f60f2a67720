// This is the report's source of images, as audit.js describes it. It needs no server.
//
// audit_report.py defines `stored`:
//   cards                   The cards of every image or, in a large set, of the pictured images.
//   sections                For each label, the ids of its accepted faces and of its suspects.
//   lists                   The beginning of each list of images, as ids. In the list `copies`, each item is two ids.
//   totals                  The full length of each of those lists, and the number of `images`.
//   pictured                The ids whose faces are stored. A face is a base64 JPEG, or "" if the image is unreadable.
//   root                    The relative path from the page to the images' own files, or null. They show the other faces.
//   shardSize, firstShard   The faces are stored in the order of `pictured`, in shards of this size. The first shard is in
//                           the page, and the others are the files faces/NUMBER.js.

const cardOfId = new Map(stored.cards.map((card) => [card[0], card]));
const storedImages = stored.cards.map(readCard);
const imageOfId = new Map(storedImages.map((image) => [image.id, { ...image, text: plain(image.path) }]));
const placeOfId = new Map(stored.pictured.map((id, place) => [id, place]));
const shards = new Map([[0, Promise.resolve(stored.firstShard)]]);
const shardResolvers = new Map();
const lostShards = new Set();

// Return a promise of the shard, or of null if its file is missing.
// A page opened from disk may not fetch files, but it may run scripts.
function loadShard(number) {
  if (!shards.has(number)) {
    shards.set(number, new Promise((resolve) => {
      shardResolvers.set(number, resolve);
      const onerror = () => (lostShards.add(number), resolve(null));
      document.head.append(element("script", { src: `faces/${number}.js`, onerror }));
    }));
  }
  return shards.get(number);
}

// Each shard's file calls this.
function receive(number, shard) {
  shardResolvers.get(number)(shard);
}

function imageMatcher(text, labels) {
  const wanted = plain(text);
  const named = new Set(labels);
  return (id) => imageOfId.get(id).text.includes(wanted) || named.has(imageOfId.get(id).label);
}

function pageOf(items, { start, count }, toCards) {
  return { total: items.length, items: items.slice(start, start + count).map(toCards) };
}

// List an identity's suspects in their section's order, then the images that move into it, and then the rest.
function idsOfIdentity(label) {
  const suspects = stored.sections[label]?.[1] ?? [];
  const belongs = (image) => image.label === label || (image.verdict === "closed" && image.nearest === label);
  const rank = (image) => (image.verdict === "clean" ? 2 : Number(image.label !== label));
  const score = (image) => (image.label === label ? image.own : image.other);
  const others = storedImages.filter((image) => belongs(image) && !suspects.includes(image.id));
  return [...suspects, ...others.sort((a, b) => rank(a) - rank(b) || score(a) - score(b)).map((image) => image.id)];
}

start({
  home: "all",

  async face(id) {
    const place = placeOfId.get(id);
    const shard = place === undefined ? null : await loadShard(Math.floor(place / stored.shardSize));
    if (shard) return shard[place % stored.shardSize] && `data:image/jpeg;base64,${shard[place % stored.shardSize]}`;
    const path = imageOfId.get(id)?.path;
    return stored.root && path ? `${stored.root}/${path}`.split("/").map(encodeURIComponent).join("/") : null;
  },

  async sections(labels) {
    return labels.map((label) => (stored.sections[label] ?? [[], []]).map((ids) => ids.map((id) => cardOfId.get(id))));
  },

  async images({ list, label, text, labels, ...page }) {
    const ids = list === "identity" ? idsOfIdentity(label) : stored.lists[list] ?? [...cardOfId.keys()];
    return pageOf(ids.filter(imageMatcher(text, labels)), page, (id) => cardOfId.get(id));
  },

  async copies({ text, labels, ...page }) {
    const matches = imageMatcher(text, labels);
    return pageOf(stored.lists.copies.filter((pair) => pair.some(matches)), page, (pair) => pair.map((id) => cardOfId.get(id)));
  },

  limit(list) {
    const held = (stored.lists[list] ?? stored.cards).length;
    const total = stored.totals[list] ?? stored.totals.images;
    const what = list in stored.lists ? "images in this list" : "images of the set";
    return held < total ? `This report holds ${number(held)} of the ${number(total)} ${what}. The review shows them all.` : null;
  },

  missing(id) {
    const isStored = placeOfId.has(id);
    if (isStored && !lostShards.has(Math.floor(placeOfId.get(id) / stored.shardSize))) return "unreadable image";
    byId(isStored ? "no-faces" : "no-data").hidden = false;
    return isStored ? "faces/ is missing" : "not stored in the report";
  },

  enlarged() {},
  shown() {},
});
