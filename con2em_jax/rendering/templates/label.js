"use strict";
const byId = (id) => document.getElementById(id);
const sheet = JSON.parse(byId("sheet").textContent);
const stage = byId("stage");
const pictures = [...stage.children];
const classButtons = [...byId("classes").children];
const KEYS = "1234567890abcdefghijklmnopqrtuvwxy"; // without S and Z
const ZOOMS = [1, 2.5, 6];

// Each picture's label: null until it is answered, and "" if the person can't tell.
let answers = pictures.map(() => null);
let isRemembered = true;
try {
  answers = JSON.parse(localStorage.getItem(sheet.key)) ?? answers;
} catch {
  isRemembered = false;
}
let current = Math.max(answers.indexOf(null), 0);
let zoomStep = 0;

function show(index) {
  current = Math.min(Math.max(index, 0), pictures.length - 1);
  pictures.forEach((picture, at) => (picture.hidden = at !== current));
  zoom(0);
  const given = answers[current];
  classButtons.forEach((button, at) => button.setAttribute("aria-pressed", given === sheet.classes[at]));
  byId("pass").setAttribute("aria-pressed", given === "");
  byId("typed").value = sheet.classes.includes(given) ? "" : (given ?? "");
  const done = answers.filter((each) => each !== null).length;
  byId("progress").value = done;
  byId("status").textContent =
    `Picture ${current + 1} of ${pictures.length}. ` +
    (done < pictures.length ? `${done} answered.` : "All are answered, so save the file.") +
    (isRemembered ? "" : " This browser keeps nothing, so save before you leave.");
}

// Enlarges the picture about the point that lies at these shares of the stage's width and height.
function zoom(step, across = 0.5, down = 0.5) {
  const picture = pictures[current];
  const x = (stage.scrollLeft + across * stage.clientWidth) / stage.scrollWidth;
  const y = (stage.scrollTop + down * stage.clientHeight) / stage.scrollHeight;
  zoomStep = step % ZOOMS.length;
  picture.style.width = picture.style.height = `${100 * ZOOMS[zoomStep]}%`;
  stage.scrollTo(x * stage.scrollWidth - across * stage.clientWidth, y * stage.scrollHeight - down * stage.clientHeight);
}

function answer(label) {
  answers[current] = label;
  try {
    localStorage.setItem(sheet.key, JSON.stringify(answers));
  } catch {
    isRemembered = false;
  }
  const later = answers.indexOf(null, current);
  const open = later >= 0 ? later : answers.indexOf(null);
  show(open >= 0 ? open : current);
}

// A picture that was not reached is left out, so that it is not taken for one that the person couldn't tell.
function save() {
  const [header, ...rows] = sheet.rows;
  const filled = rows.flatMap(([path, label, ...rest], at) =>
    answers[at] === null ? [] : [[path, answers[at] ?? label, ...rest]],
  );
  const lines = [header, ...filled].map((row) => row.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(","));
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff" + lines.join("\r\n") + "\r\n"], { type: "text/csv" }));
  link.download = sheet.file;
  link.click();
}

const actions = { "?": byId("pass"), arrowleft: byId("back"), arrowright: byId("next"), z: byId("zoom"), s: byId("save") };
classButtons.forEach((button, at) => {
  button.onclick = () => answer(sheet.classes[at]);
  button.firstChild.textContent = KEYS[at]?.toUpperCase() ?? "";
  if (KEYS[at]) actions[KEYS[at]] = button;
});
byId("pass").onclick = () => answer("");
byId("back").onclick = () => show(current - 1);
byId("next").onclick = () => show(current + 1);
byId("zoom").onclick = () => zoom(zoomStep + 1);
byId("save").onclick = save;
byId("other").onsubmit = (event) => {
  event.preventDefault();
  const typed = byId("typed").value.trim();
  byId("typed").blur();
  if (typed) answer(/^[=+@-]/.test(typed) ? `'${typed}` : typed); // a spreadsheet would run it
};
stage.onclick = (event) => {
  const box = stage.getBoundingClientRect();
  zoom(zoomStep + 1, (event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height);
};
document.onkeydown = (event) => {
  const isPanning = zoomStep > 0 && event.target === stage && event.key.startsWith("Arrow");
  if (event.target === byId("typed") || isPanning || event.ctrlKey || event.metaKey || event.altKey) return;
  const button = actions[event.key.toLowerCase()];
  if (button) event.preventDefault();
  if (!event.repeat) button?.click();
};
show(current);
