// Labels, tags and file names are users' text: they enter the page only as text, never as markup.

const VIEWS = 10; // the paper's count; with fewer, the heat map would miss the photo's edges
const CASES = 6;
const LISTED = 8;
const RETRIES = 12; // a minute of warming up
const FILTERS = { label: "Diagnosis", confirmation: "Confirmed by", tags: "Tag", site: "Site", sex: "Sex", age: "Age" };
const PHOTO_TYPES = {
  dermoscopic: "This looks like a dermoscopic photo.",
  clinical: "This looks like a clinical photo.",
  other: "This does not look like a photo of a lesion.",
};

const $ = (id) => document.getElementById(id);
let model, file, analysis;
let target = "";
let changes = 0;
let isCurrent = false; // whether `analysis` is of this photo, patient and target

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const fullName = (label) => capital(Object.hasOwn(model.names, label) ? model.names[label] : label);
const listed = (names) => new Intl.ListFormat("en-GB").format(names);
// Rounding must not claim a certainty that no model has.
const percent = (share) => (share < 0.01 ? "<1%" : share > 0.99 ? ">99%" : `${Math.round(100 * share)}%`);

function report(problem = "") {
  $("problem").textContent = problem;
  $("problem").hidden = !problem;
  if (problem) $("problem").scrollIntoView({ block: "nearest" });
}

async function call(route, options = {}, retries = RETRIES) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`v1/${route}`, { ...options, headers }).catch(() => {
    throw new Error("The service cannot be reached.");
  });
  if (response.ok) return response.json();
  const seconds = Number(response.headers.get("Retry-After"));
  if (seconds && retries) {
    $("status").textContent = "Waiting for the service…";
    await new Promise((resume) => setTimeout(resume, 1000 * seconds));
    return call(route, options, retries - 1);
  }
  const { detail } = await response.json().catch(() => ({}));
  if (response.status === 401 && !detail?.includes("DERMRAY_TOKEN")) {
    $("sign-in").hidden = false;
    $("workspace").hidden = true;
    $("token").focus();
    throw new Error(token ? "That token is not accepted." : "");
  }
  throw new Error(detail ?? `The service answered ${response.status}.`);
}

async function start() {
  try {
    model = await call("model");
  } catch (error) {
    return report(error.message);
  }
  report();
  $("workspace").hidden = false;
  if (!$("sign-in").hidden) $("choose").focus();
  $("sign-in").hidden = true;
  describeModel();
  offerFilters();
  analyze();
}

function describeModel() {
  const { photos, classes, tags, fields, sites } = model;
  const knows = photos ? `This model knows only ${photos.replace(/\.$/, "")}.` : "";
  $("knows").textContent = knows || "This model does not say what kind of photo it knows.";
  // Beside the ranking too, as not every photo of another kind is found unfamiliar.
  for (const node of document.querySelectorAll(".knows")) node.textContent = knows;
  $("scope").textContent = classes.length
    ? `It ranks these ${classes.length} diagnoses, and no others:`
    : tags.length
      ? "It looks for these lesion tags:"
      : "This model gives no diagnosis. It only compares photos.";
  const known = (classes.length ? classes : tags).map(fullName).sort();
  $("known").replaceChildren(...known.map((name) => element("li", "", name)));
  $("target").replaceChildren(
    ...classes.map((label) => new Option(fullName(label), label)),
    ...tags.map((tag) => new Option(`Tag: ${tag}`, `tag_${tag}`)),
  );
  const { site } = $("patient").elements;
  site.replaceChildren(site.options[0], ...sites.toSorted().map((name) => new Option(capital(name), name)));
  for (const input of $("patient").elements) input.parentElement.hidden = !fields.includes(input.name);
  $("patient").hidden = !fields.length;
  $("version").textContent = `Model ${model.model} ·`;
  $("about").hidden = !model.card;
  $("card").replaceChildren(...model.card.split(/\n\n+/).map(cardBlock));
}

// As much of Markdown as a model card uses. Its title and its picture are left out.
function cardBlock(block) {
  const text = block.trim().replaceAll("`", "");
  if (/^(# |!\[|$)/.test(text)) return "";
  if (text.startsWith("#")) return element("h3", "", text.replace(/^#+ /, ""));
  if (!text.startsWith("|")) {
    return element("p", "", ...text.split("**").map((run, index) => (index % 2 ? element("b", "", run) : run)));
  }
  const [head, , ...body] = text.split("\n").map((line) => line.split("|").slice(1, -1));
  const row = (cells, tag) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  return element("table", "", row(head, "th"), ...body.map((cells) => row(cells, "td")));
}

function offerFilters() {
  const offered = model.index?.filters ?? {};
  const selects = Object.entries(FILTERS).map(([column, title]) => {
    if (!offered[column]) return "";
    const name = column === "label" ? fullName : capital;
    const byName = new Map(offered[column].map((value) => [name(value), `${column}=${value}`]));
    const options = [...byName].sort().map((entry) => new Option(...entry));
    const select = element("select", "", new Option("Any", ""), ...options);
    select.name = "where";
    return element("label", "", title, select);
  });
  $("filters").replaceChildren(...selects);
}

function choose(chosen) {
  if (!chosen || !model) return;
  if (file) $("patient").reset(); // they were the last photo's; before the first, they are this one's
  [file, target] = [chosen, ""];
  show(null); // the last photo's answer must never stand beside this one
  $("filters").reset(); // or its filter would pass for a finding about this one
  analyze();
}

function analyze() {
  isCurrent = false;
  refresh();
}

// One request at a time: arrow keys change a list at each step, and would fill the service's queue.
async function refresh() {
  changes += 1;
  if (!file || $("workspace").ariaBusy === "true") return;
  $("workspace").ariaBusy = "true";
  report();
  let asked, result, problem;
  do {
    asked = changes;
    $("status").textContent = "Looking…";
    [result, problem] = await request().then((reply) => [reply, ""], (error) => [null, error.message]);
  } while (asked !== changes);
  $("workspace").ariaBusy = "false";
  isCurrent = Boolean(result);
  report(problem && (analysis ? problem : `${file.name}: ${problem}`));
  // After a slip such as a mistyped age the photo stays, but none of the findings.
  show(result ? { ...analysis, ...result } : analysis && { photo: analysis.photo });
}

async function request() {
  const body = new FormData($("patient"));
  const given = [...body].filter(([, value]) => value.trim());
  for (const condition of new FormData($("filters")).values()) body.append("where", condition);
  for (const entry of Object.entries({ image: file, views: VIEWS, k: CASES, target })) body.set(...entry);
  if (isCurrent) {
    const { neighbors, vote, index } = await call("similar", { method: "POST", body }); // one view
    return { neighbors, vote, index };
  }
  const reply = await call("analyze", { method: "POST", body });
  const used = given.filter(([name]) => !reply.unused.includes(name));
  const about = used.map(([name, value]) => (name === "age" ? `age ${value}` : value)).join(", ");
  return { ...reply, about, unused: reply.unused.filter((name) => name in $("patient").elements) };
}

function show(result) {
  analysis = result;
  const isTrusted = result?.model && !result.unfamiliar;
  const hasOutline = isTrusted && result.outline?.length;
  const hadFocus = ["choose", "another"].includes(document.activeElement.id);
  for (const [id, isShown] of Object.entries({
    drop: !result,
    viewer: result,
    another: result,
    waiting: !result?.target,
    unfamiliar: result?.unfamiliar,
    problems: result?.problems?.length,
    unused: result?.unused?.length,
    diagnoses: isTrusted && result.label,
    malignancy: isTrusted && result.malignancy !== null,
    "photo-notes": result?.photo_type || hasOutline,
    outline: hasOutline,
    "outline-control": hasOutline,
    tagged: isTrusted && model.tags.length,
    heatmap: isTrusted && result.heatmap,
    "heat-controls": isTrusted && result.heatmap,
    similar: result?.index,
  })) {
    $(id).toggleAttribute("hidden", !isShown); // an SVG element has no such property
  }
  $("status").textContent = "";
  if (hadFocus) $(result ? "another" : "choose").focus({ preventScroll: true });
  if (!result) return;
  showPhoto();
  if (!result.model) return;
  showOutline();
  showFindings();
  showCases();
}

function showPhoto() {
  $("photo").src = analysis.photo;
  $("file-name").textContent = file.name;
  if (!analysis.heatmap) return;
  $("heatmap").src = analysis.heatmap;
  $("heatmap").alt = `Heat map of the evidence for ${fullName(analysis.target)}`;
  $("target").value = target || analysis.label || `tag_${analysis.target}`;
}

function showOutline() {
  const { outline, lesion_area, width, height } = analysis;
  if (!outline) return;
  $("outline").setAttribute("viewBox", `0 0 ${width} ${height}`);
  $("outline").firstChild.setAttribute("points", outline.map(([x, y]) => [x * width, y * height]).join(" "));
  $("area").textContent = `Outline: ${percent(lesion_area)} of the photo`;
}

function showFindings() {
  $("photo-type").textContent = PHOTO_TYPES[analysis.photo_type] ?? "";
  $("problems").textContent = `This photo is ${listed(analysis.problems)}, so the findings may be wrong. Use a better one if you can.`;
  $("unused").textContent = `The model could not use the ${listed(analysis.unused)} that you gave.`;
  $("malignancy").lastChild.textContent = percent(analysis.malignancy);
  if (analysis.target) $("status").textContent = analysis.about ? `Given ${analysis.about}` : "From the photo alone";
  const ranked = Object.entries(analysis.probabilities).sort((a, b) => b[1] - a[1]);
  const rows = ranked.map(([label, share]) => {
    const bar = element("div", "bar", element("div", ""));
    bar.firstChild.style.width = `${100 * share}%`;
    return element("li", "", element("span", "", fullName(label)), element("b", "", percent(share)), bar);
  });
  $("ranking").replaceChildren(...rows.slice(0, LISTED));
  $("rest").replaceChildren(...rows.slice(LISTED));
  $("more").hidden = rows.length <= LISTED;
  const tags = analysis.tags.map((tag) => `${tag} ${percent(analysis.tag_confidences[tag])}`);
  $("tags").replaceChildren(...(tags.length ? tags : ["None found"]).map((text) => element("li", "", text)));
}

function showCases() {
  const { neighbors, vote, unfamiliar } = analysis;
  const tally = Object.entries(vote?.counts ?? {}).sort((a, b) => b[1] - a[1]);
  const counts = tally.map(([label, count]) => `${fullName(label)} (${count})`).join(", ");
  $("vote").textContent = !neighbors.length
    ? "No case matches."
    : unfamiliar
      ? "These are the nearest cases, but they may look nothing like this image."
      : `Nearest first. ${counts ? `Recorded diagnoses: ${counts}.` : "None has a recorded diagnosis."}`;
  $("cases").replaceChildren(...neighbors.map(caseCard));
}

function caseCard({ image_id, name, confirmation, tags, age, sex, site, thumbnail }) {
  const picture = thumbnail && Object.assign(new Image(), { src: thumbnail, alt: `Case ${image_id}` });
  const about = [age !== null && `${Math.round(age)} y`, sex, site].filter(Boolean).join(", ");
  const notes = [confirmation && `By ${confirmation}`, about, tags?.join(", "), image_id].filter(Boolean);
  const title = element("b", "", capital(name ?? "no recorded diagnosis"));
  return element("li", "", picture, title, ...notes.map((note) => element("span", "soft", note)));
}

const on = (node, events, handler) => events.split(" ").forEach((name) => node.addEventListener(name, handler));

on(document, "submit dragover drop", (event) => event.preventDefault());
on(document, "dragover dragleave drop", ({ type }) => document.body.classList.toggle("dragging", type === "dragover"));
on(document, "drop", (event) => choose(event.dataTransfer.files[0]));
on(document, "paste", (event) => choose(event.clipboardData.files[0]));
on($("sign-in"), "submit", () => {
  sessionStorage.setItem("token", $("token").value.trim());
  start();
});
for (const id of ["choose", "another"]) on($(id), "click", () => $("file").click());
on($("file"), "change", () => {
  choose($("file").files[0]);
  $("file").value = ""; // so that the same file can be chosen again
});
on($("patient"), "change", analyze);
on($("filters"), "change", refresh);
on($("target"), "change", () => {
  target = $("target").value;
  analyze();
});
const fade = () => ($("heatmap").style.opacity = $("opacity").value / 100);
on($("opacity"), "input", fade);
fade();
start();
