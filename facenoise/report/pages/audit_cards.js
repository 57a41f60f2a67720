// This script builds the elements that show an audit's images and identities.
// Names and paths come from the user's data, so they reach the page only as text nodes.
//
// audit_views.py defines `audit`. These of its lists have an entry for each label:
//   names, portraits       The identity's name, and the id of its most typical image.
//   counts                 Three lists: the numbers of clean, closed-set and open-set images.
//   sameAs, nearMiss       The label that the identity is merged into, and a label that is unusually similar, or -1.
//   similarity             The similarity to that label.
//   second, checked        Whether the identity holds a second person, and whether it has enough images to judge.
//   contested              Whether a second unlisted person might own its name, and was made a new identity.
//   foundIn                For a new identity, the label that it was found in. It is -1 for the others.
// `order` lists the labels, worst first. A card is a list of facts about an image, in the order of `cardFields`.

const [cleanCounts, closedCounts, openCounts] = audit.counts;
const VERDICT_WORDS = { clean: "Clean", closed: "Closed-set", open: "Open-set" };
let source; // The source supplies the images. audit.js describes it.

function byId(id) {
  return document.getElementById(id);
}

function element(tag, { data, ...properties }, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.dataset, data);
  made.append(...children);
  return made;
}

function note(...content) {
  return element("p", { className: "quiet" }, ...content);
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function wrongCount(label) {
  return closedCounts[label] + openCounts[label];
}

function imageCount(label) {
  return cleanCounts[label] + wrongCount(label);
}

function identityLink(label) {
  return element("a", { href: `#${new URLSearchParams({ identity: audit.names[label] })}` }, audit.names[label]);
}

function readCard(card) {
  const image = Object.fromEntries(audit.cardFields.map((field, place) => [field, card[place]]));
  return { ...image, verdict: audit.verdicts[image.verdict], reason: audit.reasons[image.reason] };
}

// Images

function face(id, title, className = "") {
  const picture = element("img", { alt: title || "face", loading: "lazy" });
  const missing = (why) => picture.replaceWith(element("i", {}, why));
  picture.onerror = () => missing("cannot be shown");
  source.face(id).then((url) => (url ? (picture.src = url) : missing("not pictured")));
  return element("span", { className: `face ${className}` }, picture, title);
}

function verdictLine(image) {
  const detail = image.verdict === "closed" ? identityLink(image.nearest) : image.reason;
  const word = element("b", { className: image.verdict }, VERDICT_WORDS[image.verdict]);
  return element("div", {}, word, ...(detail ? [": ", detail] : []));
}

function evidence(image) {
  if (image.own === null) return [];
  return [
    `${Math.round(100 * image.pClean)}% likely to be rightly labelled`,
    `Cosine ${image.own} to ${audit.names[image.label]}, and ${image.other} to ${audit.names[image.nearest]}`,
  ];
}

function enlarge(image) {
  const faces = [face(image.id, "", "subject"), face(audit.portraits[image.label], "given")];
  if (image.nearest !== image.label) faces.push(face(audit.portraits[image.nearest], "nearest other"));
  const closer = byId("closer");
  closer.replaceChildren(
    element("div", { className: "cards" }, ...faces),
    element("p", {}, image.path),
    verdictLine(image),
    ...evidence(image).map((line) => element("div", {}, line)),
    element("form", { method: "dialog" }, element("button", { autofocus: true }, "Close")),
  );
  closer.onclick = () => closer.close();
  closer.showModal();
}

// Build the card of an image. `beside` holds further faces to show next to it, and `lines` is the caption.
function imageCard(image, beside, lines) {
  const subject = face(image.id, "", "subject");
  const data = { image: image.id, label: image.label, nearest: image.nearest, verdict: image.verdict };
  const caption = element("figcaption", {}, ...lines.map((line) => element("div", {}, line)));
  const card = element("figure", { data, tabIndex: 0, title: image.path }, element("div", {}, subject, ...beside), caption);
  subject.onclick = () => enlarge(image);
  card.onkeydown = (event) => {
    if (event.key !== "Enter" || event.target !== card) return;
    event.preventDefault();
    enlarge(image);
  };
  return card;
}

// Build a card that stands under its own identity's heading.
function memberCard(image) {
  const beside = image.verdict === "closed" ? [face(audit.portraits[image.nearest], "suggested")] : [];
  return imageCard(image, beside, [verdictLine(image), image.path]);
}

// Build a card for a list that mixes the images of many identities.
function looseCard(image) {
  const beside = [face(audit.portraits[image.label], "given")];
  if (image.verdict !== "clean" && image.nearest !== image.label) {
    beside.push(face(audit.portraits[image.nearest], image.verdict === "closed" ? "suggested" : "nearest"));
  }
  const label = element("span", {}, "Labelled ", identityLink(image.label));
  return imageCard(image, beside, [label, verdictLine(image), ...evidence(image).slice(0, 1), image.path]);
}

function copiesCard(pair) {
  const [copy, original] = pair.map(({ label }) => (audit.sameAs[label] >= 0 ? audit.sameAs[label] : label));
  const heading = copy === original ? note("Copy, and original") : element("p", { className: "notice" }, "Under two people's names");
  const cards = pair.map((image) => imageCard(image, [], [identityLink(image.label), verdictLine(image), image.path]));
  return element("div", { className: "copies" }, heading, ...cards);
}

function row(cards, className = "") {
  return element("div", { className: `cards ${className}` }, ...cards);
}

function acceptedRow(images) {
  return row(images.map((image) => imageCard(image, [], [])), "accepted");
}

// Identities

// In each contest, the new identity `lesser` was found in `greater`.
const contests = audit.foundIn.flatMap((greater, lesser) => (greater < 0 ? [] : [{ lesser, greater, isContest: true, score: null }]));

// In each pair, the audit merges `lesser` into `greater`, or nearly did.
const pairs = audit.order.flatMap((lesser) => {
  const isMerged = audit.sameAs[lesser] >= 0;
  const greater = isMerged ? audit.sameAs[lesser] : audit.nearMiss[lesser];
  const isListedByTheOther = !isMerged && audit.nearMiss[greater] === lesser
    && (imageCount(greater) - imageCount(lesser) || lesser - greater) < 0;
  return greater < 0 || isListedByTheOther ? [] : [{ lesser, greater, isMerged, score: audit.similarity[lesser] }];
}).sort((a, b) => b.isMerged - a.isMerged || b.score - a.score);

// Show two identities side by side. `sections` holds the accepted faces and the suspects of each label.
function pairPanel({ lesser, greater, isMerged, isContest, score }, sections) {
  const side = (label) => element("div", {},
    element("h4", {}, identityLink(label), ` · ${counted(imageCount(label), "image")}`),
    acceptedRow(sections.get(label).accepted.slice(0, 5)));
  let finding = "Unusually alike, but not merged.";
  if (isMerged) finding = `One person under two names. The name ${audit.names[greater]} stays.`;
  if (isContest) finding = `Two people share the folder ${audit.names[greater]}, and the faces cannot say who owns the name. Both are kept apart.`;
  const scored = score === null ? "" : ` Similarity ${score.toFixed(2)}, on a scale from about 0 for two people to about 1 for one person.`;
  return element("div", { className: "merge", tabIndex: 0, data: { lesser, greater } },
    element("p", {}, element("b", {}, finding), scored),
    element("div", { className: "pair" }, side(lesser), side(greater)));
}

function pairsOf(label) {
  return [...contests, ...pairs].filter((pair) => pair.lesser === label || pair.greater === label);
}

function identityFacts(label) {
  const images = imageCount(label);
  if (audit.foundIn[label] >= 0) return `${counted(images, "image")} · a new identity, found in ${audit.names[audit.foundIn[label]]}`;
  const facts = [
    counted(images, "image"),
    audit.checked[label] ? `${Math.round(100 * wrongCount(label) / images)}% wrong` : "too few images to judge",
  ];
  if (closedCounts[label]) facts.push(`${closedCounts[label]} closed-set`);
  if (openCounts[label]) facts.push(`${openCounts[label]} open-set`);
  if (audit.contested[label]) facts.push("contested");
  else if (audit.second[label]) facts.push("holds a second person");
  return facts.join(" · ");
}

// A new identity's images are suspects only in the folder that they came from.
function isAccepted(image, label) {
  return image.verdict === "clean" || image.label !== label;
}

// Suspects that show the same other person get a heading of their own. They arrive sorted by person.
function suspectGroups(label, suspects) {
  const personOf = (image) => (image.verdict === "closed" ? image.nearest : image.stranger ? "stranger" : null);
  const groups = new Map();
  for (const image of suspects) {
    const person = personOf(image);
    const isSecond = audit.second[label] && suspects.filter((other) => personOf(other) === person).length > 1;
    const key = isSecond ? person : null;
    groups.set(key, [...(groups.get(key) ?? []), image]);
  }
  return [...groups].flatMap(([person, images]) => {
    const who = person === "stranger" ? "somebody who is not listed" : audit.names[person];
    return [element("h4", {}, person === null ? "Suspects" : `A second person: ${who}`), row(images.map(memberCard))];
  });
}

// Show an identity's name, its counts, any merge or contest, and its accepted faces.
function identityHead(label, sections) {
  const { accepted } = sections.get(label);
  const heading = element("h3", {}, identityLink(label));
  return [
    element("header", { tabIndex: 0, data: { identity: label } }, heading, note(identityFacts(label))),
    ...pairsOf(label).map((pair) => pairPanel(pair, sections)),
    ...(accepted.length ? [element("h4", {}, "Accepted faces, from the most typical on"), acceptedRow(accepted)] : []),
  ];
}

function identitySection(label, sections) {
  const { suspects } = sections.get(label);
  const section = element("section", {}, ...identityHead(label, sections), ...suspectGroups(label, suspects));
  const more = wrongCount(label) - suspects.length;
  if (more) section.append(note(`${counted(more, "more suspect")}: see `, identityLink(label), "."));
  return section;
}
