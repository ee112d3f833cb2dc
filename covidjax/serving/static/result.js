// The result of the open case, and the explanation of what results mean.

import {
  createElement,
  createProbabilityBar,
  formatCount,
  formatProbability,
  getElement,
} from "./dom.js";

const listFormat = new Intl.ListFormat("en");
const formatPercent = (fraction) => `${Number((100 * fraction).toPrecision(3))}\u202f%`;

export function renderResult(model, row) {
  const verdict = row.prediction ?? (row.error ? "Not classified" : "Scoring…");
  const createCallout = (style, text) => createElement("p", `callout ${style}`, text);
  const comparison = { true: "Mistake: the", false: "Correct: the" }[row.mistake] ?? "The";
  const remark = model.classes.includes(row.label) ? "" : " The model has no class of that name.";
  const children = [
    createElement("h3", "", "Prediction"),
    createElement(
      "p",
      row.prediction && row.prediction === model.positive ? "verdict positive" : "verdict",
      verdict,
    ),
    row.error &&
      createCallout(
        "error",
        `${row.error[0].toUpperCase()}${row.error.slice(1).replace(/\.$/, "")}.`,
      ),
    row.unfamiliar &&
      createCallout(
        "warning",
        "Unfamiliar: this scan is unlike the training data. Do not rely on the result.",
      ),
    ...(row.probabilities
      ? model.classes.map((name) => createProbability(model, name, row.probabilities[name]))
      : []),
    row.label &&
      createCallout(row.mistake ? "error" : "", `${comparison} label is ${row.label}.${remark}`),
  ];
  getElement("result").replaceChildren(...children.filter(Boolean));
}

function createProbability(model, className, probability) {
  const isPositive = className === model.positive;
  const bar = createProbabilityBar(probability);
  if (isPositive && model.threshold !== null) {
    const mark = createElement("i");
    mark.title = `Threshold: ${formatPercent(model.threshold)}`;
    mark.style.left = `${100 * model.threshold}%`;
    bar.append(mark);
  }
  const caption = createElement(
    "p",
    "",
    createElement("span", "", className),
    createElement("b", "", formatProbability(probability)),
  );
  return createElement("div", isPositive ? "probability positive" : "probability", caption, bar);
}

export function renderExplanations(model) {
  const paragraphs = {
    "The probability": describeProbability(model),
    "The threshold": describeThreshold(model),
    "The training data": describeTraining(model),
    Unfamiliar:
      "This flag marks a scan that is unlike the training data, so its result is unreliable. A scan without the flag can still be misclassified.",
    "The layers": describeLayers(model),
    "Research only": "This is not a medical device. Do not use it to diagnose or treat anyone.",
  };
  for (const container of document.querySelectorAll(".explanation")) {
    const sections = Object.entries(paragraphs).map(([title, text]) =>
      createElement("section", "", createElement("h3", "", title), createElement("p", "", text)),
    );
    container.replaceChildren(...sections);
  }
}

function describeProbability({ positive, classes, calibrated_on: calibrationCount }) {
  const meaning = calibrationCount
    ? `Of scans like the training data that get 80\u202f% for ${positive ?? classes[0]}, about 80 in 100 should have that label.`
    : "It ranks scans, but it was not calibrated, so 80\u202f% need not mean 80 in 100.";
  return `${meaning} It is not a patient's risk: that depends on how common the disease is where you work.`;
}

function describeThreshold({ positive, classes, threshold, decision_rule: decisionRule }) {
  if (threshold === null) {
    const boundary = classes.length === 2 ? ", so the threshold is 50\u202f%" : "";
    return `The most probable class is predicted${boundary}.`;
  }
  const otherClass =
    classes.length === 2
      ? classes.find((name) => name !== positive)
      : "the most probable other class";
  return (
    `${positive} is predicted when its probability reaches ${formatPercent(threshold)} (the mark on its bar). ` +
    `Below that, ${otherClass} is predicted. This is ${decisionRule}.`
  );
}

function describeTraining({ method, training_samples: samples }) {
  const total = Object.values(samples).reduce((sum, count) => sum + count);
  const counts = Object.entries(samples).map(
    ([name, count]) => `${count.toLocaleString("en")} ${name}`,
  );
  return (
    `This model (${method}) was trained on ${formatCount(total, "scan")}: ${listFormat.format(counts)}. ` +
    "It knows no other class, so it gives one of these to any disease. It may fail on another kind of scan, or on scans from other hospitals or scanners. " +
    "Correct results on its own training scans say nothing about its accuracy."
  );
}

function describeLayers({ region }) {
  const outline =
    region === "lungs"
      ? "The model sees only what is inside the lung outline."
      : "The model sees the whole image; the lung outline is only a guide.";
  return `${outline} The heat map shows what raised a class's score, on a scale of its own for each image. It does not outline lesions.`;
}
