"""The mathematics of the default `fit` and of `adapt`, on made-up features."""

import dataclasses

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from con2em_jax.sites import heads
from con2em_jax.sites.adaptation import adaptation, representative_rows, worth_labelling
from con2em_jax.sites.answers import Answers
from con2em_jax.sites.calibration import fit_temperature
from con2em_jax.sites.choice import Candidate, Solver
from con2em_jax.sites.nested import held_out_sites
from con2em_jax.sites.rehearsal import rehearse
from con2em_jax.sites.suspects import probably_wrong
from con2em_jax.sites.table import Encoding, Table

SITES, CLASSES, WIDTH = 6, 3, 12
ALL = np.ones(SITES * 60, bool)
CLASS_MEANS = 3 * np.eye(CLASSES, WIDTH, dtype=np.float32)


def made_up(site_spread=0.3, names=None):
    rng = np.random.default_rng(0)
    sites, labels = np.repeat(np.arange(SITES), 60), np.tile(np.arange(CLASSES), SITES * 20)
    features = (
        CLASS_MEANS[labels] + rng.normal(0, site_spread, (SITES, WIDTH))[sites] + rng.normal(size=(len(ALL), WIDTH))
    )
    return Table([Encoding("made up", np.float32(features), 6, names)], labels, sites, np.arange(len(ALL)), CLASSES)


def features_of(table):
    return table.encodings[0].features


@pytest.mark.parametrize("name", heads.HEADS)
def test_each_head_learns_from_the_chosen_pictures_alone_and_never_gives_a_class_that_it_lacks(name):
    table = made_up()
    chosen = (table.sites > 0) & (table.labels < 2)
    spoilt = np.where(chosen[:, None], features_of(table), np.float32(5))
    head, other = (
        Solver(own).head(Candidate(0, name, 0), chosen)
        for own in (table, dataclasses.replace(table, encodings=[Encoding("", spoilt, 6)]))
    )
    np.testing.assert_allclose(head.kernel, other.kernel, atol=1e-5)
    answers = head(features_of(table)).argmax(axis=1)
    assert np.mean((answers == table.labels)[(table.sites == 0) & (table.labels < 2)]) > 0.9 and answers.max() == 1


def test_the_logistic_solver_finds_scikit_learns_optimum():
    table, penalty = made_up(), 0.05
    features, targets = features_of(table) / 4, np.eye(CLASSES)[table.labels] / len(ALL)
    ours = heads.descend([(features, targets, np.zeros(CLASSES))], np.zeros(WIDTH), 1.0, penalty)
    with_constant = np.pad(features, [(0, 0), (0, 1)], constant_values=0.4)
    theirs = LogisticRegression(C=1 / penalty / len(ALL), fit_intercept=False, tol=1e-8).fit(
        with_constant, table.labels
    )
    np.testing.assert_allclose(ours(features), theirs.decision_function(with_constant), atol=1e-4)


def test_a_class_that_few_sites_have_does_not_take_on_their_look():
    table = made_up(site_spread=2)
    chosen = (table.labels < 2) | (table.sites == 0)
    means = heads.moments_of(table.examples[0], chosen).means
    naive = [features_of(table)[chosen & (table.labels == label)].mean(axis=0) for label in (0, 2)]
    true = CLASS_MEANS[2] - CLASS_MEANS[0]
    assert np.linalg.norm(means[2] - means[0] - true) < 1.5 and np.linalg.norm(naive[1] - naive[0] - true) > 4


def test_nothing_of_a_held_out_site_steers_the_solution_that_is_scored_on_it():
    table = made_up(names=CLASS_MEANS)
    assert [np.unique(table.sites[fold]).tolist() for fold in table.site_folds(ALL)] == [[0, 5], [1], [2], [3], [4]]
    lied = dataclasses.replace(table, labels=np.where(table.sites == 1, (table.labels + 1) % CLASSES, table.labels))
    honest, misled = (held_out_sites(Solver(own))[1] for own in (table, lied))
    np.testing.assert_allclose(misled.answers.logits, honest.answers.logits, atol=1e-5)
    assert (misled.candidate, misled.unknown) == (honest.candidate, honest.unknown)
    assert misled.temperature == pytest.approx(honest.temperature, rel=1e-4)
    assert honest.answers.balanced_accuracy > 0.9 and misled.answers.balanced_accuracy < 0.1


def test_the_solver_holds_out_sites_without_scoring_their_copies():
    table = made_up()
    is_copy = (table.sites < 2) & (np.arange(len(ALL)) % 60 < 30)
    features = features_of(table).copy()
    features[is_copy] = np.tile(features[:30], (2, 1))
    copied = dataclasses.replace(table, encodings=[Encoding("", features, 6)])
    marked = copied.with_copies([[row, row + 60] for row in range(30)])
    assert np.array_equal(marked.groups[:30], marked.groups[60:90]) and len(np.unique(marked.groups)) == len(ALL) - 30

    solver = Solver(marked)
    solution, held_out = solver.solve(ALL), []
    for fold in marked.site_folds(ALL):
        head = solver.head(solution.candidate, ~fold)
        scored = [(marked.sites == site) & ~is_copy for site in np.unique(marked.sites[fold])]
        held_out += [Answers(head(features[rows]), marked.labels[rows]) for rows in scored]
    assert solution.temperature == pytest.approx(fit_temperature(held_out), rel=1e-3)
    assert solution.temperature != pytest.approx(Solver(copied).solve(ALL).temperature, rel=1e-2)


def test_names_and_encoders_are_chosen_only_where_they_help():
    table = made_up()
    good, rng = table.encodings[0], np.random.default_rng(1)
    noise = Encoding("noise", np.float32(rng.normal(size=good.features.shape)), 6)

    def choice(*encodings):
        return Solver(dataclasses.replace(table, encodings=encodings)).solve(ALL).candidate

    assert choice(noise, good).encoding == 1
    assert choice(good._replace(names=np.roll(CLASS_MEANS, 1, axis=0))).names == 0
    traps = rng.normal(0, 6, (SITES, CLASSES, 6))[table.sites, table.labels]  # telling, but otherwise at each site
    tricky = np.float32(np.hstack([good.features[:, :6], traps + rng.normal(size=traps.shape)]))
    assert choice(Encoding("tricky", tricky, WIDTH, CLASS_MEANS)).names > 0


def test_group_folds_keep_groups_whole_and_thinning_keeps_every_cell():
    table = dataclasses.replace(made_up(), groups=np.arange(len(ALL)) // 4)
    folds = table.group_folds(ALL)
    assert np.array_equal(np.sum(folds, axis=0), ALL)
    assert all(len(np.unique(table.groups[fold])) * 4 == fold.sum() == 120 for fold in folds)
    assert np.bincount(table.cells[table.thinned(90)]).tolist() == [5] * SITES * CLASSES


@pytest.fixture(scope="module")
def solution():
    return Solver(made_up()).solve(ALL)


def new_site(counts, shift):
    labels = np.repeat(np.arange(CLASSES), counts)
    noise = np.random.default_rng(2).normal(size=(len(labels), WIDTH))
    return np.float32(CLASS_MEANS[labels] + noise + np.pad(shift, (0, WIDTH - len(shift)))), labels


def unknown_scores(solution, features):
    return np.asarray(solution.cells.unknown(features))


def adapted(solution, features, labels=None, shares=None):
    unknown = unknown_scores(solution, features)
    return adaptation(solution.calibrated, solution.cells, features, unknown, labels or {}, shares)


def asked_for(solution, features):
    return worth_labelling(features, representative_rows(unknown_scores(solution, features)), np.empty(0, int))


@pytest.mark.parametrize("counts", [[100, 100, 100], [270, 15, 15]])
def test_shares_undo_a_sites_look_and_without_them_nothing_changes(counts, solution):
    features, labels = new_site(counts, [-1.2, 1.2])
    untold, told = adapted(solution, features), adapted(solution, features, shares=np.array(counts) / 300)
    assert np.array_equal(untold.after, untold.before)
    assert np.mean(told.before == labels) + 0.04 < np.mean(told.after == labels)


def test_labels_mend_what_shares_cannot(solution):
    features, labels = new_site([100, 100, 100], [0])
    features[labels == 2] += np.roll(CLASS_MEANS[0], 3) + CLASS_MEANS[1] - CLASS_MEANS[2]  # it looks like class 1 here
    told = adapted(solution, features, shares=np.ones(CLASSES) / CLASSES)
    taught = adapted(solution, features, {row: labels[row] for row in asked_for(solution, features)})
    assert np.mean(told.after == labels) + 0.08 < np.mean(taught.after == labels)


def test_labels_of_one_class_alone_help_it_and_leave_the_others_their_pictures(solution):
    features, labels = new_site([240, 30, 30], [-1.5, 1.5])
    result = adapted(solution, features, dict.fromkeys(range(20), 0))
    before, after = (Answers(head(features), labels).recalls for head in (solution.head, result.head))
    assert before[0] < 0.7 and after.min() > 0.85


def test_a_new_site_is_known_and_foreign_pictures_are_not_and_have_no_say(solution):
    features, even = new_site([100, 100, 100], [0.5, -0.5])[0], np.ones(CLASSES) / CLASSES
    mixed = adapted(solution, with_foreign := np.vstack([features, features[:60] + 6]), shares=even)
    assert np.mean(mixed.unknown[:300] > 1) < 0.1 and mixed.unknown[300:].min() > 1
    assert asked_for(solution, with_foreign).max() < 300
    np.testing.assert_allclose(mixed.head.bias, adapted(solution, features, shares=even).head.bias, atol=1e-5)


def test_the_rehearsal_gains_nothing_by_remembering_patients_and_skips_a_site_of_one_class(solution):
    patients = np.repeat(np.arange(9), 20)
    labels = patients % CLASSES  # of which the pictures show nothing: each patient has a feature to themselves
    noise = np.random.default_rng(0).normal(0, 0.1, (len(labels), WIDTH))
    features = np.float32(CLASS_MEANS.mean(axis=0) + 2 * np.eye(WIDTH)[CLASSES + patients] + noise)
    unknown = unknown_scores(solution, features)
    by_patient, by_picture = (
        rehearse(solution, features, unknown, labels, groups) for groups in (patients, np.arange(180))
    )
    assert (
        by_patient["as_it_is"] == by_picture["as_it_is"] == Answers(solution.head(features), labels).balanced_accuracy
    )
    assert by_patient["labelled"] < 0.5 and by_picture["labelled"] > 0.9
    assert rehearse(solution, features, unknown, labels * 0, patients) is None
    assert rehearse(solution, features, unknown, labels, patients * 0) is None


def doubted(counts, gap, hard=()):
    """The rows listed, where the classes lie `gap` deviations apart and the `hard` rows look like the other."""
    labels = np.repeat([0, 1], counts)
    looks_like = np.where(np.isin(np.arange(len(labels)), hard), 1 - labels, labels)
    leanings = gap * (np.random.default_rng(0).normal(size=len(labels)) + gap * (looks_like - 0.5))
    (mask,) = probably_wrong([Answers(np.stack([np.zeros(len(labels)), leanings], axis=1), labels)], [1.0])
    return np.flatnonzero(mask).tolist()


def test_a_label_is_doubted_only_by_a_model_that_is_good_enough_and_a_rare_class_is_spared():
    assert doubted([300, 300], 7, hard=[5, 400]) == [5, 400]
    assert len(doubted([300, 300], 2.5)) < 3  # though this model is 80% sure of about one mistake in 30 pictures
    assert doubted([300, 300], 7, hard=range(100)) == []
    assert doubted([560, 40], 7, hard=[5, 570, 580, 590]) == [5]
