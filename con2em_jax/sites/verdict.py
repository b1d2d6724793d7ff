"""Whether a model is fit for a new site, in the sentences and tables that the terminal and the report share."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from con2em_jax.base.text import counted, printable, some, table
from con2em_jax.sites.calibration import Answers
from con2em_jax.sites.catching import catch_in_words, trade_rows
from con2em_jax.sites.estimate import Evidence
from con2em_jax.sites.intervals import LEVEL
from con2em_jax.sites.rehearsal import SCORES, WORTH_IT

_GOOD = 0.9  # a balanced accuracy
_POOR_RECALL = 0.6
_TOO_WIDE = 0.4  # a range of accuracies
_MOST_ROWS = 20  # of a table in the terminal

Summary = Mapping[str, Any]


def verdict(evidence: Evidence, summary: Summary) -> dict[str, Any]:
    """Returns the verdict's keys of `summary.json`, given all the others."""
    sites, classes = _failing_sites(evidence), _failing_classes(evidence)
    fitness, opening = _fitness(summary, sites, classes)
    lines = [opening]
    if sites:
        lines.append(f"Sites where it fails, by balanced accuracy: {_scored(sites)}.")
    if classes:
        lines.append(f"Classes that it often gets wrong: {_scored(classes)}.")
    if evidence.sites:
        lines.append(_against_the_commonest_class(summary))
    if summary["tuning"]:
        lines.append(_tuning_in_words(summary["tuning"]))
    if summary["catch"]:
        lines += _caught(summary)
    best, *others = _remedies(evidence, summary, fitness, classes)
    lines += [f"What would help most: {best}.", *(f"Also: {other}." for other in others[:2])]
    if suspects := summary["probably_wrong_labels"]:  # last, since even a good model is at times the one that is wrong
        lines.append(f"Also: check {counted(suspects, 'label')} that may be wrong, in {summary['wrong_labels']}.")
    return {
        "verdict": "\n".join(lines),
        "fitness": fitness,
        "failing_sites": list(sites),
        "failing_classes": list(classes),
    }


def claims(summary: Summary) -> list[str]:
    """Returns what the model's card will say of the fit. It names no site."""
    found = [summary["verdict"].split("\n")[0], range_in_words(summary)[0]]
    return found + _caught(summary) if summary["catch"] else found


def _caught(summary: Summary) -> list[str]:
    where = "at the held-out sites" if summary["sites"] else "among unseen pictures of its own site"
    return [*catch_in_words(summary["catch"], where), "At a new site, only that site's labels can promise a recall."]


def _tuning_in_words(tuning: Summary) -> str:
    if tuning["tuned"] is None:
        return "No held-out site could show that fine-tuning helps, so the solved head stays."
    scores = (
        f"Fine-tuning scored {tuning['tuned']:.1%} at the held-out sites, and the solved head {tuning['solved']:.1%}"
    )
    if not tuning["won"]:
        return f"{scores}. That is no clear gain, so the solved head stays."
    return f"{scores}, so the model is the tuned one. The estimate makes this choice anew without each site."


def _is_too_wide(new_site: Summary) -> bool:
    return new_site["high"] - new_site["low"] > _TOO_WIDE


def _one_site_in_words(summary: Summary) -> str:
    return "sites that are copies of one" if summary["copies"] else "one site"


def _fitness(summary: Summary, sites: Mapping[str, float], classes: Mapping[str, float]) -> tuple[str, str]:
    if not (scores := list(summary["held_out_balanced_accuracy"].values())):
        lone = _one_site_in_words(summary)
        return "unknown", f"With {lone}, there is no telling whether this model is fit for a new one."
    measured = f"Its balanced accuracy at sites that it had not seen was {np.mean(scores):.1%} on average."
    if len(sites) >= len(scores) / 10:  # as many as the range allows for
        return "unfit", f"This model is not fit for a new site as it is. {measured}"
    if classes or np.mean(scores) < _GOOD:
        return "doubtful", f"This model is fit for a new site only if a person checks its answers. {measured}"
    if _is_too_wide(summary["new_site"]) or summary["cautions"]:
        return "doubtful", f"This model may be fit for a new site, but the evidence is weak. {measured}"
    return "fit", f"This model is fit for a new site like yours. {measured}"


def _failing_sites(evidence: Evidence) -> dict[str, float]:
    def fails(site: Answers) -> bool:
        counts = np.bincount(site.labels)
        chance = 1 / max(len(np.unique(site.labels)), 2)
        is_no_use = site.correct.sum() <= counts.max() and site.balanced_accuracy < _GOOD
        return is_no_use or site.balanced_accuracy < (1 + chance) / 2

    sites = evidence.sites.items()
    return _worst_first({name: site.answers.balanced_accuracy for name, site in sites if fails(site.answers)})


def _failing_classes(evidence: Evidence) -> dict[str, float]:
    if not evidence.sites:
        return {}
    recalls = Answers(*map(np.concatenate, zip(*evidence.answers, strict=True))).recalls
    by_class = zip(evidence.splits.classes, recalls, strict=True)
    return _worst_first({name: recall for name, recall in by_class if recall < _POOR_RECALL})


def _against_the_commonest_class(summary: Summary) -> str:
    accuracies = summary["held_out_accuracy"]
    baselines = {name: site["majority_baseline"] for name, site in summary["sites"].items()}
    beaten = [
        f"{name} ({accuracy:.0%} against {baselines[name]:.0%})"
        for name, accuracy in accuracies.items()
        if accuracy <= baselines[name]
    ]
    ours, theirs = np.mean(list(accuracies.values())), np.mean(list(baselines.values()))
    where = f"It is no better than that at {some(beaten)}." if beaten else "It beats that at every site."
    return f"It is right {ours:.1%} of the time. Always naming a site's commonest class gives {theirs:.1%}. {where}"


def _remedies(evidence: Evidence, summary: Summary, fitness: str, classes: Mapping[str, float]) -> Iterator[str]:
    """Yields what would help, the best first."""
    if rehearsed := summary["rehearsal"]:
        before, adapted, labelled = rehearsed["as_it_is"], rehearsed["adapted"], rehearsed["labelled"]
        if labelled - before >= WORTH_IT:
            yield (
                f"label the {rehearsed['labels']} pictures that `con2em adapt` picks at the new site. Rehearsed on"
                f" yours, that took balanced accuracy from {before:.0%} to {labelled:.0%}"
            )
        if adapted - before >= WORTH_IT:
            yield (
                "give `con2em adapt` the new site's class shares with `--shares`, if you know them. Rehearsed on yours,"
                f" that took balanced accuracy from {before:.0%} to {adapted:.0%}"
            )
    if not evidence.sites:
        yield "add a second site's pictures, and better several"
    elif _is_too_wide(summary["new_site"]):
        yield "add sites, which narrows the range"
    if classes:
        yield f"add pictures of {some(list(classes))} from more sites"
    elif fitness == "fit":
        yield "label the pictures that `con2em adapt` picks at the new site, to learn the accuracy there"
    elif evidence.sites:
        yield "add labelled pictures from sites like the next one"


def _worst_first(scores: Mapping[str, float]) -> dict[str, float]:
    return dict(sorted(scores.items(), key=lambda item: item[1]))


def _scored(scores: Mapping[str, float]) -> str:
    return some([f"{name} ({score:.0%})" for name, score in scores.items()])


def format_summary(summary: Summary) -> str:
    """Returns what `con2em fit` prints."""
    paragraphs = [summary["verdict"].split("\n"), range_in_words(summary)]
    blocks = ["\n".join(map(printable, lines)) for lines in paragraphs]
    if summary["sites"]:
        header, *rows = site_rows(summary)
        if len(rows) > _MOST_ROWS:
            rows = sorted(rows, key=lambda row: summary["held_out_balanced_accuracy"][row[0]])[:_MOST_ROWS]
            header[0] = f"the worst {_MOST_ROWS} sites"
        blocks.append(table([header, *rows]))
    if 0 < len(summary["per_group"]) <= _MOST_ROWS:
        blocks.append(table(group_rows(summary)))
    if trade := trade_rows(summary["catch"]):
        blocks.append(table(trade))
    if summary["rehearsal"]:
        header, *rows = rehearsal_rows(summary["rehearsal"])
        blocks.append(table([header, *(rows if len(rows) <= _MOST_ROWS else rows[-1:])]))
    model = printable(f"The model: {choice_in_words(summary['choice'])}, on {summary['choice']['encoder']}")
    blocks.append(f"{model}\nValidation accuracy, on sites that the model learned from: {summary['val_accuracy']:.1%}")
    return "\n\n".join(blocks)


def range_in_words(summary: Summary) -> list[str]:
    """Returns the range for a new site as a sentence, and then what it rests on."""
    if not (new_site := summary["new_site"]):
        return [
            f"With {_one_site_in_words(summary)}, there can be no estimate for a new site. Validation on the training"
            " site usually overstates it, and so do the probabilities.",
            *_copies_in_words(summary),
        ]
    count, span = len(summary["sites"]), f"{math.floor(100 * new_site['low'])}% to {math.ceil(100 * new_site['high'])}%"
    if _is_too_wide(new_site):
        cause = f"{count} sites tell too little" if count < 6 else "your sites differ too much"
        claim = f"The range for a new site's balanced accuracy, {span}, is too wide to mean anything: {cause}."
    else:
        claim = (
            f"Expect a balanced accuracy of {span} at a new site. This should hold for {new_site['level']:.0%} of"
            f" sites that differ from your {count} as these differ from each other."
        )
    return [claim, *_copies_in_words(summary), *summary["cautions"]]


def _copies_in_words(summary: Summary) -> list[str]:
    if not (copies := summary["copies"]):
        return []
    counts = some([f"{count:,} at {name}" for name, count in copies.items()])
    emptied = [name for name in copies if name not in summary["sites"]] if summary["sites"] else []
    rest = f" That leaves none to score at {some(emptied)}." if emptied else ""
    return [f"Pictures that another site has too are not scored: {counts}.{rest}"]


def choice_in_words(choice: Mapping[str, Any]) -> str:
    """Names a model's head."""
    names = f", plus the class names at weight {choice['weight_of_names']:g}" if choice["weight_of_names"] else ""
    return f"{choice['head']}{', with shaken views' if choice['shaken_views'] else ''}{names}"


def site_rows(summary: Summary) -> list[list[str]]:
    """Returns the table of the held-out sites, with its header."""
    interval_title = f"{LEVEL:.0%} interval"
    rows = [["held-out site", "balanced", interval_title, "accuracy", "majority baseline", "images", "groups"]]
    for name, site in summary["sites"].items():
        balanced, plain = [f"{summary[key][name]:.1%}" for key in ("held_out_balanced_accuracy", "held_out_accuracy")]
        interval, baseline = "{:.1%} to {:.1%}".format(*site["interval"]), f"{site['majority_baseline']:.1%}"
        rows.append([name, balanced, interval, plain, baseline, f"{site['images']:,}", f"{site['groups']:,}"])
    return rows


def group_rows(summary: Summary) -> list[list[str]]:
    """Returns the table of the answers for whole groups, with its header."""
    rows = [["one answer a group", "balanced", "accuracy", "groups"]]
    for name, site in summary["per_group"].items():
        rows.append([name, f"{site['balanced_accuracy']:.1%}", f"{site['accuracy']:.1%}", f"{site['groups']:,}"])
    return rows


def rehearsal_rows(rehearsed: Mapping[str, Any]) -> list[list[str]]:
    """Returns the table of what adapting brought, with its header."""
    rows = [["balanced accuracy", "as it is", "told the shares", f"with {rehearsed['labels']} labels"]]
    for name, scores in [*rehearsed["sites"].items(), ("mean", rehearsed)]:
        rows.append([name, *(f"{scores[key]:.1%}" for key in SCORES)])
    return rows
