"""The mathematics of the default `fit` and of `adapt`, on made-up features."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from con2em_jax.features import linear
from con2em_jax.inference.model import Outputs
from con2em_jax.sites import heads
from con2em_jax.sites.adaptation import Unadapted, adaptation, regressed_kernel
from con2em_jax.sites.asking import draw
from con2em_jax.sites.calibration import Answers, fit_temperature
from con2em_jax.sites.examples import Examples
from con2em_jax.sites.held_out import hold_out_sites
from con2em_jax.sites.rehearsal import rehearse
from con2em_jax.sites.solver import Candidate, Encoding, Solver
from con2em_jax.sites.suspects import probably_wrong

SITES, CLASSES, WIDTH = 6, 3, 12
ALL = np.ones(SITES * 60, bool)
CLASS_MEANS = 3 * np.eye(CLASSES, WIDTH, dtype=np.float32)
PLACES = [(site, row) for site in range(SITES) for row in range(60)]
EXAMPLES = Examples(PLACES, np.arange(len(ALL)) % CLASSES, np.arange(len(ALL)), CLASSES)
SITE_OF, LABELS = EXAMPLES.sites, EXAMPLES.labels


def made_up(site_spread=0.3):
    rng = np.random.default_rng(0)
    looks = rng.normal(0, site_spread, (SITES, WIDTH))
    return np.float32(CLASS_MEANS[LABELS] + looks[SITE_OF] + rng.normal(size=(len(ALL), WIDTH)))


def solver_of(features, examples=EXAMPLES, names=None):
    return Solver(examples, [Encoding("made up", features, 6, names)])


@pytest.mark.parametrize("name", heads.HEADS)
def test_each_head_learns_from_the_chosen_pictures_alone_and_never_gives_a_class_that_it_lacks(name):
    features, chosen = made_up(), (SITE_OF > 0) & (LABELS < 2)
    head = solver_of(features).head(Candidate(0, name), chosen)
    spoilt = solver_of(np.where(chosen[:, None], features, np.float32(5))).head(Candidate(0, name), chosen)
    np.testing.assert_allclose(head.kernel, spoilt.kernel, atol=1e-5)
    answers = head(features).argmax(axis=1)
    assert np.mean((answers == LABELS)[(SITE_OF == 0) & (LABELS < 2)]) > 0.9 and answers.max() == 1


def test_the_logistic_solver_finds_scikit_learns_optimum_or_warns(capsys):
    targets, centre = np.float32(np.eye(CLASSES)[LABELS] / len(ALL)), np.zeros(WIDTH, np.float32)
    for penalty, tolerance in [(0.05, 1e-4), (1e-4, 0.02)]:  # the second problem is ill-conditioned
        features = made_up() / 4
        ours = linear.solve_logistic(features, targets, centre, 1.0, penalty)
        with_constant = np.pad(features.astype(float), [(0, 0), (0, 1)], constant_values=0.4)
        theirs = LogisticRegression(C=1 / penalty / len(ALL), fit_intercept=False, tol=1e-10).fit(with_constant, LABELS)
        np.testing.assert_allclose(ours(features), theirs.decision_function(with_constant), atol=tolerance)
    assert not capsys.readouterr().err
    linear.solve_logistic(features * np.float32(1e6), targets, centre, 1.0, 1e-4)
    assert "did not converge" in capsys.readouterr().err


def test_a_class_that_few_sites_have_does_not_take_on_their_look():
    features, chosen = made_up(site_spread=2), (LABELS < 2) | (SITE_OF == 0)
    means = heads.moments_of(heads.LabelledFeatures.of(EXAMPLES, features, 6), chosen).means
    naive = [features[chosen & (label == LABELS)].mean(axis=0) for label in (0, 2)]
    true = CLASS_MEANS[2] - CLASS_MEANS[0]
    assert np.linalg.norm(means[2] - means[0] - true) < 1.5 and np.linalg.norm(naive[1] - naive[0] - true) > 4


@pytest.mark.parametrize("calibrates_itself", [True, False])
def test_nothing_of_a_held_out_site_steers_the_model_or_the_calibration_that_is_scored_on_it(calibrates_itself):
    folds = EXAMPLES.site_folds()
    assert [np.unique(SITE_OF[fold]).tolist() for fold in folds] == [[0, 5], [1], [2], [3], [4]]
    honest_solver = solver_of(made_up(), names=CLASS_MEANS)

    def second_site(labels):
        solver = solver_of(made_up(), dataclasses.replace(EXAMPLES, labels=labels), CLASS_MEANS)

        def hold_out(fold):
            if calibrates_itself:
                return solver.answer(solver.solve(~fold), fold)
            return honest_solver.answer(honest_solver.solve(~fold), fold)._replace(calibration=None)

        return hold_out_sites(SimpleNamespace(examples=solver.examples, folds=lambda: folds, hold_out=hold_out))[1]

    honest, misled = second_site(LABELS), second_site(np.where(SITE_OF == 1, (LABELS + 1) % CLASSES, LABELS))
    np.testing.assert_allclose(misled.answers.logits, honest.answers.logits, atol=1e-5)
    assert (misled.choice, misled.unknown_share) == (honest.choice, honest.unknown_share)
    assert misled.calibration == pytest.approx(honest.calibration, rel=1e-4)
    assert honest.answers.balanced_accuracy > 0.9 and misled.answers.balanced_accuracy < 0.1


def test_the_solver_holds_out_sites_without_scoring_their_copies():
    features, is_copy = made_up(), (SITE_OF < 2) & (np.arange(len(ALL)) % 60 < 30)
    features[is_copy] = np.tile(features[:30], (2, 1))
    marked = EXAMPLES.with_copies([[(0, row), (1, row)] for row in range(30)])
    assert np.array_equal(marked.groups[:30], marked.groups[60:90]) and len(np.unique(marked.groups)) == len(ALL) - 30

    solver = solver_of(features, marked)
    solution, held_out = solver.solve(ALL), []
    for fold in marked.site_folds():
        head = solver.head(solution.candidate, ~fold)
        scored = [(site == SITE_OF) & ~is_copy for site in np.unique(SITE_OF[fold])]
        held_out += [Answers(head(features[rows]), LABELS[rows]) for rows in scored]
    temperature = solution.calibration.temperature
    assert temperature == pytest.approx(fit_temperature(held_out), rel=1e-3)
    assert temperature != pytest.approx(solver_of(features).solve(ALL).calibration.temperature, rel=1e-2)


def test_names_and_encoders_are_chosen_only_where_they_help():
    good, rng = Encoding("good", made_up(), 6), np.random.default_rng(1)
    noise = Encoding("noise", np.float32(rng.normal(size=good.features.shape)), 6)

    def choice(*encodings):
        return Solver(EXAMPLES, encodings).solve(ALL).candidate

    assert choice(noise, good).encoding == 1
    assert choice(good._replace(names=np.roll(CLASS_MEANS, 1, axis=0))).weight_of_names == 0
    traps = rng.normal(0, 6, (SITES, CLASSES, 6))[SITE_OF, LABELS]  # telling, but otherwise at each site
    tricky = np.float32(np.hstack([good.features[:, :6], traps + rng.normal(size=traps.shape)]))
    assert choice(Encoding("tricky", tricky, WIDTH, CLASS_MEANS)).weight_of_names > 0


def test_shaken_views_are_encoded_only_for_a_weak_head_and_teach_it_to_ignore_a_shortcut():
    rng, asked = np.random.default_rng(1), []

    def solved(features):
        def shaken(rows):
            asked.append(rows)
            return np.float32(features[rows] + np.eye(WIDTH)[-1] * rng.normal(0, 30, (len(rows), 1)))

        return Solver(EXAMPLES, [Encoding("made up", features, WIDTH, shaken=shaken)]).solve(SITE_OF > 0)

    assert not solved(made_up()).candidate.is_shaken and not asked
    tricky = made_up()
    tricky[:, -1] += 8 * LABELS + rng.normal(0, 20, SITES)[SITE_OF]  # as exposure might, it differs by site too
    solution = solved(tricky)
    assert solution.candidate.is_shaken and len(asked) == 1
    assert accuracy(solution.head, tricky[SITE_OF == 0], LABELS[SITE_OF == 0]) > 0.9


def test_group_folds_keep_groups_whole_and_a_sample_keeps_every_cell():
    examples = dataclasses.replace(EXAMPLES, groups=np.arange(len(ALL)) // 4)
    folds = examples.group_folds()
    assert np.array_equal(np.sum(folds, axis=0), ALL)
    assert all(len(np.unique(examples.groups[fold])) * 4 == fold.sum() == 120 for fold in folds)
    assert np.bincount(examples.cells[examples.sample(90)]).tolist() == [5] * SITES * CLASSES


class Site:
    """A new site's features, before a solution's calibrated head."""

    def __init__(self, solution, features):
        temperature, limit = solution.calibration
        self.head = solution.head.scaled(1 / temperature)
        self.outputs = Outputs(self.head(features), features, np.asarray(solution.cells.distance(features)) / limit)
        self.unadapted = Unadapted(self.outputs, self.head.kernel, solution.cells, np.arange(len(features)))

    def adapted(self, labels=None, shares=None):
        correction = adaptation(self.unadapted, labels or {}, shares).correction
        return self.head.widened(len(correction.bias)).plus(correction)

    def asked_for(self):
        return draw(self.unadapted.points, self.unadapted.groups, self.unadapted.groups)

    def rehearsed(self, labels, groups):
        return rehearse(dataclasses.replace(self.unadapted, groups=groups), labels)


@pytest.fixture(scope="module")
def solution():
    return solver_of(made_up()).solve(ALL)


def new_site(counts, shift):
    labels = np.repeat(np.arange(CLASSES), counts)
    noise = np.random.default_rng(2).normal(size=(len(labels), WIDTH))
    return np.float32(CLASS_MEANS[labels] + noise + np.pad(shift, (0, WIDTH - len(shift)))), labels


def accuracy(head, features, labels):
    return Answers(head(features), labels).correct.mean()


@pytest.mark.parametrize("counts", [[100, 100, 100], [270, 15, 15]])
def test_shares_undo_a_sites_look_and_without_them_nothing_changes(counts, solution):
    features, labels = new_site(counts, [-1.2, 1.2])
    site = Site(solution, features)
    np.testing.assert_array_equal(site.adapted()(features), site.outputs.logits)
    told = site.adapted(shares=np.array(counts) / 300)
    assert accuracy(site.head, features, labels) + 0.04 < accuracy(told, features, labels)


def test_regression_finds_the_kernel_behind_a_predictor(solution):
    features, _ = new_site([100, 100, 100], [1])
    np.testing.assert_allclose(regressed_kernel(solution.head(features), features), solution.head.kernel, atol=5e-3)


def test_labels_mend_what_shares_cannot(solution):
    features, labels = new_site([100, 100, 100], [0])
    features[labels == 2] += np.roll(CLASS_MEANS[0], 3) + CLASS_MEANS[1] - CLASS_MEANS[2]  # it looks like class 1 here
    site = Site(solution, features)
    told = site.adapted(shares=np.ones(CLASSES) / CLASSES)
    taught = site.adapted({row: labels[row] for row in site.asked_for()})
    assert accuracy(told, features, labels) + 0.08 < accuracy(taught, features, labels)


def test_labels_bring_a_class_that_looks_like_a_known_one(solution):
    features, labels = new_site([100, 100, 100], [0])
    features[:50, 7], labels[:50] = features[:50, 7] + 4, CLASSES
    site = Site(solution, features)
    recalls = Answers(site.adapted({row: labels[row] for row in site.asked_for()})(features), labels).recalls
    assert len(recalls) == CLASSES + 1 and recalls.min() > 0.75


def test_labels_of_one_class_alone_help_it_and_leave_the_others_their_pictures(solution):
    features, labels = new_site([240, 30, 30], [-1.5, 1.5])
    taught = Site(solution, features).adapted(dict.fromkeys(range(20), 0))
    before, after = (Answers(head(features), labels).recalls for head in (solution.head, taught))
    assert before[0] < 0.7 and after.min() > 0.85


def test_a_new_site_is_known_and_foreign_pictures_are_not_and_have_no_say(solution):
    features, even = new_site([100, 100, 100], [0.5, -0.5])[0], np.ones(CLASSES) / CLASSES
    pure, mixed = Site(solution, features), Site(solution, np.vstack([features, features[:60] + 6]))
    assert np.mean(mixed.outputs.unknown[:300] > 1) < 0.1 and mixed.outputs.unknown[300:].min() > 1
    np.testing.assert_allclose(mixed.adapted(shares=even).bias, pure.adapted(shares=even).bias, atol=1e-5)


def test_the_rehearsal_gains_nothing_by_remembering_patients_and_skips_a_site_of_one_class(solution):
    patients = np.repeat(np.arange(9), 20)
    labels = patients % CLASSES  # of which the pictures show nothing: each patient has a feature to themselves
    noise = np.random.default_rng(0).normal(0, 0.1, (len(labels), WIDTH))
    site = Site(solution, np.float32(CLASS_MEANS.mean(axis=0) + 2 * np.eye(WIDTH)[CLASSES + patients] + noise))
    by_patient, by_picture = site.rehearsed(labels, patients), site.rehearsed(labels, np.arange(180))
    assert by_patient["as_it_is"] == by_picture["as_it_is"] == Answers(site.outputs.logits, labels).balanced_accuracy
    assert by_patient["labelled"] < 0.5 and by_picture["labelled"] > 7 / 9  # a random draw may miss a patient or two
    assert site.rehearsed(labels * 0, patients) is None and site.rehearsed(labels, patients * 0) is None


def doubted(counts, gap, hard=()):
    """The rows listed, where the classes lie `gap` deviations apart and the `hard` rows look like the other."""
    labels = np.repeat([0, 1], counts)
    looks_like = np.where(np.isin(np.arange(len(labels)), hard), 1 - labels, labels)
    leanings = gap * (np.random.default_rng(0).normal(size=len(labels)) + gap * (looks_like - 0.5))
    mask = probably_wrong(Answers(np.stack([np.zeros(len(labels)), leanings], axis=1), labels), sites=labels * 0)
    return np.flatnonzero(mask).tolist()


def test_a_label_is_doubted_only_by_a_model_that_is_good_enough_and_a_rare_class_is_spared():
    assert doubted([300, 300], 7, hard=[5, 400]) == [5, 400]
    assert len(doubted([300, 300], 2.5)) < 3  # though this model is 80% sure of about one mistake in 30 pictures
    assert doubted([300, 300], 7, hard=range(100)) == []
    assert doubted([560, 40], 7, hard=[5, 570, 580, 590]) == [5]
