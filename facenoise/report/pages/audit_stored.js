// This is the report's source of images, as audit.js describes it. It needs no server.
//
// audit_report.py defines `stored`:
//   cards                   The cards of every image or, in a large set, of the pictured images.
//   sections                For each label, the ids of its accepted faces and of its suspects.
//   borderline, copies      The beginning of each of these lists, as ids and as pairs of ids.
//   totals                  The audit's numbers of `images`, `borderline` images and `duplicates`.
//   pictured                The ids whose faces are stored. A face is a base64 JPEG, or "" if the image is unreadable.
//   root                    The relative path from the page to the images' own files, or null. They show the other faces.
//   shardSize, firstShard   The faces are stored in the order of `pictured`, in shards of this size. The first shard is in
//                           the page, and the others are the files faces/NUMBER.js.

const SEE_THE_REST = "The tables have them all, and `facenoise review` shows them.";
const cardOfId = new Map(stored.cards.map((card) => [card[0], card]));
const storedImages = stored.cards.map(readCard);
const imageOfId = new Map(storedImages.map((image) => [image.id, { ...image, text: foldedPath(image.path) }]));
const placeOfId = new Map(stored.pictured.map((id, place) => [id, place]));
const shards = new Map([[0, Promise.resolve(stored.firstShard)]]);
const shardResolvers = new Map();

function foldedPath(path) {
  return path.normalize("NFKC").toLowerCase();
}

// Return a promise of the shard, or of null if its file is missing.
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

function imageMatcher(text, labels) {
  const wanted = foldedPath(text);
  const named = new Set(labels);
  return (id) => imageOfId.get(id).text.includes(wanted) || named.has(imageOfId.get(id).label);
}

function pageOf(items, { start, count }, toCards) {
  return { total: items.length, items: items.slice(start, start + count).map(toCards) };
}

// List an identity's suspects in their section's order, and then its other images, the least typical first.
function idsOfIdentity(label) {
  const suspects = stored.sections[label]?.[1] ?? [];
  const isNew = audit.foundIn[label] >= 0;
  const belongs = (image) => (isNew ? image.verdict === "closed" && image.nearest === label : image.label === label);
  const others = storedImages.filter((image) => belongs(image) && !suspects.includes(image.id));
  others.sort((a, b) => (a.verdict === "clean") - (b.verdict === "clean") || a.own - b.own);
  return [...suspects, ...others.map((image) => image.id)];
}

start({
  home: "all",

  async face(id) {
    const place = placeOfId.get(id);
    const shard = place === undefined ? null : await loadShard(Math.floor(place / stored.shardSize));
    if (shard) return `data:image/jpeg;base64,${shard[place % stored.shardSize]}`;
    const path = imageOfId.get(id)?.path;
    return stored.root && path ? `${stored.root}/${path}`.split("/").map(encodeURIComponent).join("/") : null;
  },

  async sections(labels) {
    return labels.map((label) => (stored.sections[label] ?? [[], []]).map((ids) => ids.map((id) => cardOfId.get(id))));
  },

  async images(asked) {
    const lists = {
      identity: () => idsOfIdentity(asked.label),
      borderline: () => stored.borderline.filter(imageMatcher(asked.text, asked.labels)),
      search: () => [...cardOfId.keys()].filter(imageMatcher(asked.text, [])),
    };
    return pageOf(lists[asked.list](), asked, (id) => cardOfId.get(id));
  },

  async copies(asked) {
    const matches = imageMatcher(asked.text, asked.labels);
    return pageOf(stored.copies.filter((pair) => pair.some(matches)), asked, (pair) => pair.map((id) => cardOfId.get(id)));
  },

  limit(list) {
    const { held, total, what } = {
      borderline: { held: stored.borderline.length, total: stored.totals.borderline, what: "borderline images" },
      copies: { held: stored.copies.length, total: stored.totals.duplicates, what: "near-duplicates" },
    }[list] ?? { held: stored.cards.length, total: stored.totals.images, what: "images" };
    const share = `${held.toLocaleString("en")} of the ${total.toLocaleString("en")}`;
    return held < total ? `This report holds ${share} ${what}. ${SEE_THE_REST}` : null;
  },

  shown() {},
});
