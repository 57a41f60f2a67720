// This script builds the elements that show an audit's images and identities.
// Names and paths come from the user's data, so they reach the page only as text nodes.
//
// audit_views.py defines `audit`. These of its lists have an entry for each of the audit's labels:
//   names, portraits       The identity's name, and the id of its most typical image.
//   counts                 Three lists: the numbers of clean, closed-set and open-set images.
//   second, checked        Whether the identity holds a second person, and whether it has enough images to judge.
//   foundIn                For a new identity, the label that it was found in. It is -1 for the others.
// These members describe the whole set:
//   order                  The labels, worst first.
//   contested, proposed    The labels of the contested folders, and of the other new identities.
//   contests               Each new identity that contests a folder, with that folder's label.
//   pairs                  Each merge and near miss: two labels, whether they are merged, and their similarity.
//   unlabelled             The label of the images that have none, or -1.
// A card is a list of facts about an image, in the order of `cardFields`.

const [cleanCounts, closedCounts, openCounts] = audit.counts;
const VERDICT_WORDS = { clean: "Clean", closed: "Closed-set", open: "Open-set" };
const FACES_IN_A_PAIR = 5;
let source; // The source supplies the images. audit.js describes it.
let names = audit.names; // These are the present names. A review changes them, and adds to them.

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

function number(count) {
  return count.toLocaleString("en");
}

function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

function wrongCount(label) {
  return (closedCounts[label] ?? 0) + (openCounts[label] ?? 0);
}

function imageCount(label) {
  return (cleanCounts[label] ?? 0) + wrongCount(label);
}

// An address uses the audit's own name, so it still works after the identity has been renamed.
function identityLink(label) {
  if (label === audit.unlabelled) return element("a", { href: "#show=unlabelled" }, "no label");
  return element("a", { href: `#${new URLSearchParams({ identity: audit.names[label] })}` }, names[label]);
}

function readCard(card) {
  const image = Object.fromEntries(audit.cardFields.map((field, place) => [field, card[place]]));
  return { ...image, verdict: audit.verdicts[image.verdict], reason: audit.reasons[image.reason] };
}

// Images

function face(id, title, className = "") {
  const picture = element("img", { alt: title || "face", loading: "lazy" });
  const missing = () => picture.replaceWith(element("i", {}, source.missing(id)));
  picture.onerror = missing;
  source.face(id).then((url) => (url ? (picture.src = url) : missing()));
  return element("span", { className: `face ${className}` }, picture, title);
}

// Return the faces to compare an image with: its folder's person and, if `withNearest`, the nearest other person.
function comparisons(image, withNearest) {
  const faces = image.label === audit.unlabelled ? [] : [face(audit.portraits[image.label], "given")];
  if (withNearest && ![image.label, audit.unlabelled].includes(image.nearest)) {
    faces.push(face(audit.portraits[image.nearest], image.verdict === "closed" ? "suggested" : "nearest"));
  }
  return faces;
}

function verdictLine(image) {
  const detail = image.verdict === "closed" ? identityLink(image.nearest) : image.reason;
  const unlabelledWord = image.verdict === "closed" ? "Matched" : "Not matched";
  const word = image.label === audit.unlabelled ? unlabelledWord : VERDICT_WORDS[image.verdict];
  return element("div", {}, element("b", { className: image.verdict }, word), ...(detail ? [": ", detail] : []));
}

function hasScores(image) {
  return image.own !== null && image.label !== audit.unlabelled;
}

function probabilityLine(image) {
  return hasScores(image) ? `${Math.round(100 * image.pClean)}% likely to be rightly labelled` : "";
}

function qualityLine({ faces, size, sharpness, score }) {
  const facts = [faces > 1 && `${faces} faces`, size !== null && `${size} pixels`];
  facts.push(sharpness !== null && `sharpness ${Math.round(sharpness)}`, score !== null && `detector score ${score.toFixed(2)}`);
  return facts.filter(Boolean).join(" · ");
}

function enlarge(image, card) {
  const cosines = `Cosine ${image.own} to ${names[image.label]}, and ${image.other} to ${names[image.nearest]}`;
  const lines = [image.path, verdictLine(image), probabilityLine(image), hasScores(image) ? cosines : "", qualityLine(image)];
  const closer = byId("closer");
  closer.replaceChildren(
    element("div", { className: "faces" }, face(image.id, "", "subject"), ...comparisons(image, true)),
    ...lines.map((line) => element("div", {}, line)),
    element("form", { method: "dialog" }, element("button", { autofocus: true }, "Close")),
  );
  closer.showModal();
  source.enlarged(image, card);
}

// Build the figure of an image. `beside` holds further faces to show next to it, and `lines` is the caption.
// `home` is the identity in which Keep would keep it, or -1.
function imageFigure(image, home, beside = [], lines = []) {
  const subject = face(image.id, "", "subject");
  const caption = element("figcaption", {}, ...lines.map((line) => element("div", {}, line)));
  const data = { image: image.id, verdict: image.verdict, label: image.label, nearest: image.nearest, home };
  const figure = element("figure", { data, title: image.path }, element("div", {}, subject, ...beside), caption);
  subject.onclick = () => enlarge(image, figure);
  return figure;
}

// Build a figure that can take the focus and be decided on.
function imageCard(image, home, beside, lines) {
  const card = Object.assign(imageFigure(image, home, beside, lines), { tabIndex: 0, className: "card" });
  card.onkeydown = (event) => {
    if (event.key !== "Enter" || event.target !== card) return;
    event.preventDefault();
    enlarge(image, card);
  };
  return card;
}

// Build a card that stands under the heading of the identity `label`.
function memberCard(image, label) {
  if (image.label !== label) return imageCard(image, label, [], [image.path]);
  const beside = image.verdict === "closed" ? [face(audit.portraits[image.nearest], "suggested")] : [];
  return imageCard(image, label, beside, [verdictLine(image), image.path]);
}

function homeOf(image) {
  if (image.label !== audit.unlabelled) return image.label;
  return image.verdict === "closed" ? image.nearest : -1;
}

// Build a card for a list that mixes the images of many identities. `line` is the fact that the list is about.
function looseCard(image, line) {
  const label = image.label === audit.unlabelled ? "" : element("span", {}, "Labelled ", identityLink(image.label));
  const beside = comparisons(image, image.verdict !== "clean" || image.borderline);
  const card = imageCard(image, homeOf(image), beside, [label, verdictLine(image), line, image.path]);
  card.classList.toggle("wide", beside.length > 1);
  return card;
}

function copiesCard(pair) {
  const cards = pair.map((image, place) => {
    const role = element("b", {}, place ? "Original" : "Copy");
    return imageCard(image, homeOf(image), [], [role, identityLink(image.label), qualityLine(image), image.path]);
  });
  cards[1].classList.add("original");
  return element("div", { className: "copies" }, ...cards);
}

// Return a heading and a row of cards. The `kind` is "accepted" or "open-to-doubt", and "few" makes the faces small.
function group(title, cards, kind) {
  const heading = element("div", { className: "heading" }, ...(title ? [element("h4", {}, title)] : []));
  return cards.length ? [heading, element("div", { className: `cards ${kind}` }, ...cards)] : [];
}

// Identities

const contests = audit.contests.map(([lesser, greater]) => ({ lesser, greater, kind: "contest" }));
const pairs = audit.pairs.map(([lesser, greater, isMerged, score]) => ({ lesser, greater, kind: isMerged ? "merged" : "alike", score }));

function pairsOf(label) {
  return [...contests, ...pairs].filter((pair) => pair.lesser === label || pair.greater === label);
}

// Show two identities side by side. `sections` holds the accepted faces and the suspects of each label.
function pairPanel({ lesser, greater, kind, score }, sections) {
  const side = (label) => {
    const { accepted, suspects } = sections.get(label);
    const images = (accepted.length ? accepted : suspects).slice(0, FACES_IN_A_PAIR);
    return element("div", { data: { side: label } },
      element("h4", {}, identityLink(label), ` · ${counted(cleanCounts[label], "accepted image")}`),
      element("div", { className: "cards few" }, ...images.map((image) => imageFigure(image, label))));
  };
  const finding = {
    contest: `Two people share the folder ${audit.names[greater]}, and the faces cannot say who owns the name.`,
    merged: `The audit found one person under two names, and chose the name ${audit.names[greater]}.`,
    alike: "These two are unusually alike, but the audit did not merge them.",
  }[kind];
  const scale = "which is about 1 for one person and about 0 for two";
  const scored = typeof score === "number" ? ` Their similarity is ${score.toFixed(2)}, ${scale}.` : "";
  return element("div", { className: "merge", tabIndex: 0, data: { lesser, greater, kind } },
    element("p", {}, element("b", {}, finding), scored),
    element("div", { className: "pair" }, side(greater), side(lesser)));
}

function identityFacts(label) {
  const images = imageCount(label);
  const foundIn = audit.foundIn[label];
  if (foundIn === undefined) return ["You created this identity."];
  if (foundIn >= 0) {
    const where = foundIn === audit.unlabelled ? ["among the photos with no label"] : ["in ", identityLink(foundIn)];
    return [`${counted(images, "image")} · a new identity, found `, ...where];
  }
  const facts = [
    counted(images, "image"),
    audit.checked[label] ? `${Math.round(100 * wrongCount(label) / images)}% wrong` : "too few images to judge",
    closedCounts[label] && `${closedCounts[label]} closed-set`,
    openCounts[label] && `${openCounts[label]} open-set`,
    audit.contested.includes(label) ? "contested" : audit.second[label] && "holds a second person",
  ];
  return [facts.filter(Boolean).join(" · ")];
}

// Suspects that show the same other person get a heading of their own. They arrive sorted by person.
function suspectGroups(label, suspects) {
  const people = Map.groupBy(suspects, (image) => (image.verdict === "closed" ? image.nearest : image.stranger ? "stranger" : null));
  const repeated = [...people].filter(([person, images]) => audit.second[label] && person !== null && images.length > 1);
  const others = suspects.filter((image) => !repeated.some(([, images]) => images.includes(image)));
  const titleOf = (person) => `A second person: ${person === "stranger" ? "somebody who is not listed" : names[person]}`;
  return [...repeated.map(([person, images]) => [titleOf(person), images]), ["Suspects", others]]
    .flatMap(([title, images]) => group(title, images.map((image) => memberCard(image, label)), "open-to-doubt"));
}

// Show an identity's name, its counts, any merge or contest, and a sample of its accepted faces.
function identityHead(label, sections) {
  const heading = element("h3", {}, identityLink(label));
  const sample = sections.get(label).accepted.map((image) => imageFigure(image, label));
  const panels = pairsOf(label).map((pair) => pairPanel(pair, sections));
  return [
    element("header", { tabIndex: 0, data: { identity: label } }, heading, note(...identityFacts(label))),
    ...(panels.length ? panels : group("A sample of the accepted faces, the most typical first", sample, "few")),
  ];
}

function identitySection(label, sections) {
  const { suspects } = sections.get(label);
  const section = element("section", {}, ...identityHead(label, sections), ...suspectGroups(label, suspects));
  const more = wrongCount(label) - suspects.length;
  if (more) section.append(note("See ", identityLink(label), ` for ${counted(more, "more suspect")}.`));
  return section;
}

// Show one page of all an identity's `images`: its suspects, those that come from elsewhere, and its accepted images.
function wholeIdentity(label, sections, images) {
  const isFound = (image) => audit.foundIn[label] >= 0 && image.verdict === "closed" && image.nearest === label;
  const roleOf = (image) => {
    if (image.label === label) return image.verdict === "clean" ? "accepted" : "suspects";
    return isFound(image) ? "accepted" : "incoming";
  };
  const { suspects = [], incoming = [], accepted = [] } = Object.groupBy(images, roleOf);
  const cards = (some) => some.map((image) => memberCard(image, label));
  return element("section", {},
    ...identityHead(label, sections),
    ...suspectGroups(label, suspects),
    ...group("Moved or merged into this identity", cards(incoming), "accepted"),
    ...group("Accepted, the least typical first", cards(accepted), "accepted"));
}
